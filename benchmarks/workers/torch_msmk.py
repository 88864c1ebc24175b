"""MSMK-GPLVM in GPyTorch: `torch_msmk.py SPLIT.npz FLEXIBILITY ACCURACY`.

It gets our prior and initialization, and takes Adam steps on the exact likelihood until its test
accuracy reaches ACCURACY. The timing covers the initialization, the steps and one linear solve.
"""

import json
import sys
import time

import gpytorch
import numpy as np
import torch

MAX_STEPS, RANK = 8, 100
images, y, test_images, y_test = map(torch.tensor, np.load(sys.argv[1]).values())
flexibility, target = map(float, sys.argv[2:])


def pool_images(images):
    stack = images[:, None].double()
    return [torch.nn.functional.avg_pool2d(stack, side).flatten(1) for side in (1, 2, 4)]


start = time.perf_counter()
parts = pool_images(images)
moments = [(part.mean(0), part.var(0).sum().sqrt()) for part in parts]


def standardize_scales(parts):
    return torch.hstack(
        [(part - mean) / sd for part, (mean, sd) in zip(parts, moments, strict=True)]
    )


torch.manual_seed(0)
X = standardize_scales(parts)
_, singular_values, axes = torch.svd_lowrank(X, RANK + 10)
center = axes[:, :RANK] * singular_values[:RANK] ** -0.25
center *= 0.5 / (X @ center).std()
signs = 2.0 * torch.nn.functional.one_hot(y).double() - 1
mean, prior_sd = signs.mean(0), flexibility * center.norm() / signs.numel() ** 0.5
terms = [gpytorch.kernels.MaternKernel(1.5), gpytorch.kernels.RBFKernel()]
kernel = gpytorch.kernels.AdditiveKernel(*map(gpytorch.kernels.ScaleKernel, terms)).double()
likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
likelihood.noise = signs.var(0).mean() / 4
for term, lengthscale in zip(kernel.kernels, (5.0, 10.0), strict=True):
    term.outputscale, term.base_kernel.lengthscale = signs.var(0).mean() / 2, lengthscale
offset = torch.zeros_like(center, requires_grad=True)
optimizer = torch.optim.Adam([offset, *kernel.parameters(), *likelihood.parameters()], lr=0.3)


def compute_covariance():
    latent = X @ (center + prior_sd * offset)
    prior = gpytorch.distributions.MultivariateNormal(0 * signs[:, 0], kernel(latent))
    return latent, likelihood(prior).lazy_covariance_matrix


seconds = time.perf_counter() - start
with gpytorch.settings.fast_computations(False, False, False):
    for step in range(MAX_STEPS + 1):
        with torch.no_grad():
            start = time.perf_counter()
            latent, matrix = compute_covariance()
            weights = matrix.solve(signs - mean)
            solve_seconds = time.perf_counter() - start
            test_latent = standardize_scales(pool_images(test_images)) @ (
                center + prior_sd * offset
            )
            labels = (kernel(test_latent, latent).to_dense() @ weights + mean).argmax(1)
        if (accuracy := (labels == y_test).double().mean().item()) >= target or step == MAX_STEPS:
            break
        start = time.perf_counter()
        optimizer.zero_grad()
        quadratic, log_det = compute_covariance()[1].inv_quad_logdet(signs - mean, logdet=True)
        (quadratic + len(mean) * log_det + offset.square().sum()).backward()
        optimizer.step()
        seconds += time.perf_counter() - start
print(json.dumps({"fit": seconds + solve_seconds, "steps": step, "accuracy": accuracy}))
