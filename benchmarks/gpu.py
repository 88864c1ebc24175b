"""The JAX back end on a GPU, beside GPyTorch on the same card, in double precision."""

import os
import warnings
from functools import partial

import gpytorch
import jax
import numpy as np
import torch
from common import index_cases, parse_arguments, print_metrics, time_call, time_median
from pooling import report_run
from workers.sparse_peer import compute_nearest_row_error

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity

FEATURE_COUNT, SCORED_ROWS, STEPS_PER_CHECK = 12, 5000, 10
OPTIONS = {"backend": "jax", "random_state": 0, "progressbar": False}
# JAX would otherwise leave PyTorch no memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def measure_agreement(_):
    """The largest difference between the back ends' gradients, relative to the largest entry."""
    X, truth = bm.datasets.make_manifold(200, 8, random_state=0)
    X[np.random.default_rng(0).random(X.shape) < [0] * 6 + [0.2] * 2] = np.nan
    estimators = {
        "ppca": bm.PPCA(),
        "exact": bm.GPLVM(kernel="rbf+matern32+linear", ard=True),
        "sparse": bm.GPLVM(n_inducing=15),
        "times": bm.GPLVM(),
        "bayesian": bm.BayesianGPLVM(3, n_inducing=15),
        "supervised": bm.SupervisedGPLVM(cv=None),
        "multi-kernel": bm.MultiKernelGPLVM(cv=None),
    }
    for name, estimator in estimators.items():
        side_inputs = {"times": np.arange(len(X))} if name == "times" else {}
        fit = estimator.set_params(max_iter=3).fit(X, truth[:, 0] > 0, **side_inputs)
        point = fit._fit.point
        host, device = (
            LogDensity(fit.model_, point, jacobian=False, backend=b) for b in ("numpy", "jax")
        )
        vector = host.to_vector(point)
        expected, actual = host(vector)[1], device(vector)[1]
        print_metrics(
            name, gradient_error=float(np.abs(actual - expected).max() / np.abs(expected).max())
        )


def measure_matrix_rate():
    """Return the floating-point operations a second of a large product in double precision."""
    square = jax.numpy.ones((8192, 8192), float)
    return 2 * 8192**3 / time_median(lambda: (square @ square).block_until_ready())


class TorchGPLVM:
    """GPyTorch's likelihood with one Cholesky factor for all columns, or its collapsed bound."""

    def __init__(self, X, inducing_count=None):
        self.mean = X.mean(axis=0)
        self.values = torch.tensor(X - self.mean, device="cuda")
        scores = torch.pca_lowrank(self.values, 2, niter=8)[0] * len(X) ** 0.5
        self.latent = scores.clone().requires_grad_()
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood().double().cuda()
        self.base = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()).double().cuda()
        self.kernel = self.base
        if inducing_count:
            points = scores[:inducing_count].clone()
            self.kernel = gpytorch.kernels.InducingPointKernel(self.base, points, self.likelihood)
        modules = torch.nn.ModuleList([self.kernel, self.likelihood])
        self.optimizer = torch.optim.Adam([self.latent, *modules.parameters()], lr=0.05)

    def _compute_covariances(self):
        if self.kernel is self.base:
            signal = self.base(self.latent).evaluate_kernel()
        else:
            signal = self.kernel._get_covariance(self.latent, self.latent)
        return signal, signal.add_diagonal(self.likelihood.noise)

    def compute_gradient(self):
        self.optimizer.zero_grad()
        with gpytorch.settings.fast_computations(False, False, False):
            signal, covariance = self._compute_covariances()
            quadratic, log_det = covariance.inv_quad_logdet(self.values, logdet=True)
        if self.kernel is not self.base:
            unexplained = (self.base(self.latent, diag=True) - signal.diagonal()).sum()
            log_det = log_det + unexplained / self.likelihood.noise
        (quadratic + self.values.shape[1] * log_det + self.latent.square().sum()).backward()
        torch.cuda.synchronize()

    @torch.no_grad()
    def compute_fitted_rows(self):
        with gpytorch.settings.fast_computations(False, False, False):
            weights = self._compute_covariances()[1].solve(self.values)
        return (self.values - self.likelihood.noise * weights)[
            :SCORED_ROWS
        ].cpu().numpy() + self.mean


def measure_gradient(_):
    X, latent = bm.datasets.make_manifold(10_000, FEATURE_COUNT, random_state=0)
    point = {"latent": latent, "noise_sd": 0.3, "amplitude": 1.0, "lengthscale": 1.0}
    point = {name: np.asarray(value) for name, value in point.items()}
    model = bm.models.build_gplvm(X, n_inducing=None, flat=True)
    density = LogDensity(model, point, jacobian=False, backend="jax")
    vector = jax.device_put(density.to_vector(point))
    print_metrics(
        "value and gradient, 10,000 rows",
        ours=time_median(lambda: jax.block_until_ready(density(vector))),
        gpytorch=time_median(TorchGPLVM(X).compute_gradient),
        arithmetic=len(X) ** 3 / measure_matrix_rate(),
    )


def compare_fits(row_count, feature_count, n_inducing):
    """GPyTorch has ten times our seconds to reach our held-out error, with as many points."""
    held_out, X = np.split(
        bm.datasets.make_manifold(row_count + 500, feature_count, random_state=0)[0], [500]
    )
    seconds, fit = time_call(partial(bm.GPLVM(n_inducing=n_inducing, **OPTIONS).fit, X))
    target = compute_nearest_row_error(
        fit.inverse_transform(fit.embedding_[:SCORED_ROWS]), held_out
    )
    print_metrics(f"{row_count} rows, ours", seconds=seconds, error=target)
    peer, elapsed, error = TorchGPLVM(X, fit._fit.model.inducing_count), 0.0, np.inf
    while error > target and elapsed < 10 * seconds:
        for _ in range(STEPS_PER_CHECK):
            elapsed += time_call(lambda: (peer.compute_gradient(), peer.optimizer.step()))[0]
        error = compute_nearest_row_error(peer.compute_fitted_rows(), held_out)
    print_metrics(f"{row_count} rows, GPyTorch", seconds=elapsed, error=error)


def measure_exact_fit(_):
    compare_fits(20_000, FEATURE_COUNT, None)


def measure_sparse_fit(_):
    compare_fits(1_000_000, 50, "auto")


def measure_nuts(data_directory):
    """`pooling.py --only seeds --sets guo` gives the time on the host."""
    X = np.load(data_directory / "guo.npz")["X"]
    report_run("NUTS on guo", bm.GPLVM(inference="nuts", **OPTIONS), X)


if __name__ == "__main__":
    warnings.simplefilter("ignore", bm.DiagnosticWarning)
    cases = index_cases(
        measure_agreement, measure_gradient, measure_exact_fit, measure_sparse_fit, measure_nuts
    )
    arguments = parse_arguments(__doc__, cases)
    print_metrics("device", kind=jax.devices()[0].device_kind)
    for name in arguments.only:
        cases[name](arguments.data)
