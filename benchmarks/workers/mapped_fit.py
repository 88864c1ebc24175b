"""Fit a GPLVM to a memory-mapped data matrix: `mapped_fit.py X.npy TRUTH.npy`."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from scipy.spatial import procrustes
from sklearn.neighbors import KNeighborsRegressor

import bayesmanifold as bm

start = time.perf_counter()
fit = bm.GPLVM(progressbar=False).fit(np.load(sys.argv[1], mmap_mode="r"))
seconds = time.perf_counter() - start
# Unlike getrusage's, this peak is not inherited from the parent process.
peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6
embedding, truth = fit.embedding_, np.load(sys.argv[2])
regressor = KNeighborsRegressor().fit(embedding[10_000:], truth[10_000:])
metrics = {
    "disparity": procrustes(truth, embedding)[2],
    "nearest_neighbor_r2": regressor.score(embedding[:10_000], truth[:10_000]),
    "noise_sd": fit.noise_variance_**0.5,
}
print(json.dumps({"seconds": seconds, "peak_gb": peak, **metrics}))
