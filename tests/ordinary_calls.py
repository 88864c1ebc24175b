"""Run by test_isolation.py in a new process, with no earlier imports or warnings."""

import logging
import multiprocessing
import random
import threading
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytensor
from threadpoolctl import threadpool_info

import bayesmanifold as bm
from bayesmanifold.inference import scheduler


def get_global_state():
    loggers = map(logging.getLogger, (None, "pymc", "pytensor", "matplotlib"))
    return {
        "random": (random.getstate(), repr(np.random.get_state()[1:])),  # noqa: NPY002
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
        "threads": (threading.enumerate(), sorted(map(str, threadpool_info()))),
        "processes": multiprocessing.active_children(),
        "plotting": (dict(plt.rcParams), plt.get_fignums()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "pytensor": (pytensor.config.mode, pytensor.config.floatX),
        "warnings": warnings.showwarning,
    }


if __name__ == "__main__":
    scheduler._MIN_MEASURED_SECONDS = scheduler._MIN_REMAINING_SECONDS = 0  # always start workers
    X, truth = bm.datasets.make_manifold(40, 5, random_state=0)
    models = (
        bm.PPCA(inference="nuts", cores=2),
        bm.DualPPCA(),
        bm.GPLVM(),
        bm.PrincipalCurve(),
    )
    classifier, initial_state = bm.LatentLinearGPLVM(cv=2), get_global_state()
    for model in (*models, classifier):
        model.set_params(progressbar=False, random_state=0).fit(X, truth[:, 0] > 0).save("fit.nc")
        bm.load("fit.nc").transform(X[:3], return_std=True)
    plt.close(bm.plot_latent(models[2]).figure)
    bm.GPLVM(init="random", progressbar=False).fit(X).sample(2)
    print(
        "changed:",
        [name for name, value in get_global_state().items() if value != initial_state[name]],
    )
