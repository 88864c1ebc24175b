"""Refine a noisy latent coordinate, such as a cell's capture time, by using it as a row prior."""

import matplotlib.pyplot as plt
import numpy as np

import bayesmanifold as bm

X, truth = bm.datasets.make_manifold(150, 12, random_state=0)
hours = 48 + 12 * truth[:, 0]
capture_time = np.random.default_rng(0).normal(hours, 8)

# The first component is in hours. The second is left standard normal.
prior = "Normal", {"mu": np.column_stack([capture_time, np.zeros(150)]), "sigma": [8, 1]}
fit = bm.GPLVM(ard=True, priors={"latent": prior}).fit(X)

figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), sharey=True, layout="constrained")
estimates = {"capture time": capture_time, "the fit's first component": fit.embedding_[:, 0]}
for ax, (name, estimate) in zip(axes, estimates.items(), strict=True):
    print(f"{name} has an error standard deviation of {np.std(estimate - hours):.1f} hours")
    ax.axline((48, 48), slope=1, color="0.6")
    ax.scatter(hours, estimate, s=14, color="#0072B2")
    ax.set(xlabel="true stage (hours)", ylabel=f"{name} (hours)")
figure.savefig("row_prior.png", dpi=120)
