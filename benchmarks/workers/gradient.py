"""Time one value and gradient of a GPLVM in one library: `gradient.py LIBRARY KIND ROWS`."""

import json
import os
import sys
import time
import tracemalloc
from contextlib import nullcontext

import numpy as np

INDUCING_COUNT = 50


def build_bayesmanifold_step(X, Z):
    import bayesmanifold as bm
    from bayesmanifold.backend.density import LogDensity
    from bayesmanifold.backend.linalg import use_block_threads

    point = {"latent": Z, "noise_sd": 0.3, "amplitude": 1.0, "lengthscale": 1.0}
    if kind != "exact":
        point |= {"lengthscale": np.full(10, 3.0), "inducing": Z[:INDUCING_COUNT]}
        point["latent_sd"] = np.full(Z.shape, 0.3)
    point = {name: np.asarray(value) for name, value in point.items()}
    model = {
        "exact": lambda: bm.models.build_gplvm(X, n_inducing=None, flat=True),
        "sparse": lambda: bm.models.build_gplvm(
            X, 10, ard=True, n_inducing=INDUCING_COUNT, flat=True
        ),
        "bayesian": lambda: bm.models.build_bayesian_gplvm(X, 10, n_inducing=INDUCING_COUNT),
    }[kind]()
    density = LogDensity(model, point, jacobian=False)
    vector = density.to_vector(point)

    def evaluate():
        with nullcontext() if kind == "exact" else use_block_threads():
            density(vector)

    return evaluate


def build_gpy_step(X, Z):
    import GPy

    if kind == "exact":
        model = GPy.models.GPLVM(X, 2, X=Z, kernel=GPy.kern.RBF(2))
    else:
        build = GPy.models.SparseGPLVM if kind == "sparse" else GPy.models.BayesianGPLVM
        kernel = GPy.kern.RBF(10, lengthscale=np.full(10, 3.0), ARD=True)
        model = build(X, 10, X=Z, kernel=kernel, num_inducing=INDUCING_COUNT)
    model.likelihood.variance = 0.09
    vector = model.optimizer_array.copy()
    return lambda: model._objective_grads(vector)


def build_gpflow_step(X, Z):
    import gpflow
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(int(os.environ["OMP_NUM_THREADS"]))
    kernel, points = gpflow.kernels.RBF(lengthscales=np.full(10, 3.0)), Z[:INDUCING_COUNT]
    if kind == "exact":
        model = gpflow.models.GPLVM(X, 2, X_data_mean=Z)
    elif kind == "sparse":
        model = gpflow.models.SGPR((Z, X), kernel, points)
        model.data = gpflow.Parameter(Z), model.data[1]
    else:
        model = gpflow.models.BayesianGPLVM(X, Z, 0 * Z + 0.09, kernel, inducing_variable=points)
    model.likelihood.variance.assign(0.09)

    @tf.function
    def evaluate():
        with tf.GradientTape() as tape:
            loss = model.training_loss()
        return loss, tape.gradient(loss, model.trainable_variables)

    return evaluate


def build_gpytorch_step(X, Z):
    import gpytorch
    import torch

    latent, values = torch.tensor(Z, requires_grad=True), torch.tensor(X.T)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()).double()
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = 0.09

    def evaluate():
        # One Cholesky factor for all columns; GPyTorch's own log_prob makes one for each.
        prior = gpytorch.distributions.MultivariateNormal(0 * values[0], kernel(latent))
        with gpytorch.settings.fast_computations(False, False, False):
            covariance = likelihood(prior).lazy_covariance_matrix
            quadratic, log_det = covariance.inv_quad_logdet(values.T, logdet=True)
        (quadratic + len(values) * log_det).backward()

    return evaluate


library, kind, row_count = sys.argv[1], sys.argv[2], int(sys.argv[3])
rank, feature_count = (2, 12) if kind == "exact" else (10, 50)
rng = np.random.default_rng(0)
Z = rng.normal(size=(row_count, rank))
evaluate = globals()[f"build_{library}_step"](np.sin(Z @ rng.normal(size=(rank, feature_count))), Z)
times = []
for _ in range(16 if row_count <= 1000 else 6):
    start = time.perf_counter()
    evaluate()
    times.append(time.perf_counter() - start)
peak = None
if library == "bayesmanifold":
    tracemalloc.start()
    evaluate()
    peak = tracemalloc.get_traced_memory()[1] / (8 * row_count**2)
print(json.dumps({"seconds": np.median(times[1:]), "square_arrays": peak}))
