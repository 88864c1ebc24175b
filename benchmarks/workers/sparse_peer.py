"""A sparse GPLVM, until it reaches an error: `sparse_peer.py PEER SPLIT.npz TARGET TIMEOUT`."""

import json
import sys
import time

import numpy as np

INDUCING_COUNT, CHECK_COUNT = 500, 6


def compute_nearest_row_error(fitted, held_out):
    """Mask 30% of held-out entries, and impute them from the nearest fitted row."""
    observed_mask = np.random.default_rng(0).random(held_out.shape) >= 0.3
    distances = observed_mask @ (fitted**2).T - 2 * (held_out * observed_mask) @ fitted.T
    nearest = distances.argmin(axis=1)
    return float(np.sqrt(np.mean((fitted[nearest] - held_out)[~observed_mask] ** 2)))


def fit_gpy(X, should_stop):
    import GPy
    from scipy.optimize import minimize

    model = GPy.models.SparseGPLVM(X, 2, num_inducing=INDUCING_COUNT)

    def check(intermediate_result):
        if should_stop(lambda: model.predict(np.asarray(model.X))[0]):
            raise StopIteration

    # This is what `optimize` runs, but it takes no callback.
    minimize(
        model._objective_grads, model.optimizer_array, jac=True, method="L-BFGS-B", callback=check
    )


def fit_gpytorch(X, should_stop):
    """The collapsed bound through GPyTorch's inducing point kernel, by Adam."""
    import gpytorch
    import torch

    values = torch.tensor(X)
    scores = torch.pca_lowrank(values, 2, niter=8)[0] * len(X) ** 0.5
    latent = scores.clone().requires_grad_()
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    base = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()).double()
    kernel = gpytorch.kernels.InducingPointKernel(base, scores[:INDUCING_COUNT].clone(), likelihood)
    optimizer = torch.optim.Adam([latent, *kernel.parameters()], lr=0.05)
    while True:
        optimizer.zero_grad()
        explained = kernel._get_covariance(latent, latent)
        covariance = explained.add_diagonal(likelihood.noise)
        quadratic, log_det = covariance.inv_quad_logdet(values, logdet=True)
        trace_term = (base(latent, diag=True) - explained.diagonal()).sum() / likelihood.noise
        (quadratic + X.shape[1] * (log_det + trace_term) + latent.square().sum()).backward()
        with torch.no_grad():
            if should_stop(
                lambda c=covariance: (values - likelihood.noise * c.solve(values)).numpy()
            ):
                return
        optimizer.step()


if __name__ == "__main__":
    X, held_out = np.load(sys.argv[2]).values()
    target, timeout = map(float, sys.argv[3:])
    mean, scale = X.mean(axis=0), np.sqrt(X.var(axis=0).mean())
    start, trajectory = time.perf_counter(), []

    def should_stop(fitted):
        """Measure the error at intervals, outside the timing, and return whether to stop."""
        global start
        if (seconds := time.perf_counter() - start) < (len(trajectory) + 1) * timeout / CHECK_COUNT:
            return False
        trajectory.append(
            (round(seconds), compute_nearest_row_error(fitted() * scale + mean, held_out))
        )
        start = time.perf_counter() - seconds
        return trajectory[-1][1] <= target or seconds >= timeout

    globals()[f"fit_{sys.argv[1]}"]((X - mean) / scale, should_stop)
    print(json.dumps({"seconds_and_errors": trajectory}))
