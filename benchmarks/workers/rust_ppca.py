"""Run ppca-rs on a saved data matrix until it reaches a target log-likelihood or a timeout."""

import json
import sys
import time

import numpy as np
from ppca_rs import Dataset, PPCAModel

path, n_components, target, timeout = sys.argv[1], int(sys.argv[2]), *map(float, sys.argv[3:])
dataset = Dataset(np.load(path))
model, seconds, iterations = PPCAModel.init(n_components, dataset), 0.0, 0
while (log_likelihood := model.llk(dataset)) < target and seconds < timeout:
    start = time.perf_counter()
    model = model.iterate(dataset)
    seconds, iterations = seconds + time.perf_counter() - start, iterations + 1
print(json.dumps({"seconds": seconds, "iterations": iterations, "log_likelihood": log_likelihood}))
