"""Infer a manifold's dimension with the Bayesian GPLVM, with a fifth of the entries missing."""

import matplotlib.pyplot as plt
import numpy as np

import bayesmanifold as bm

X, truth = bm.datasets.make_manifold(300, 12, lengthscale=2, random_state=0)
is_masked = np.random.default_rng(0).random(X.shape) < 0.2
fit = bm.BayesianGPLVM(n_components=6).fit(X_missing := np.where(is_masked, np.nan, X))
print("Relevance:", fit.relevance_.round(3))
errors = (fit.impute(X_missing) - X)[is_masked]
print(f"Standard deviation of the imputation errors: {np.std(errors):.2f} (noise 0.10)")

figure, (left, right) = plt.subplots(1, 2, figsize=(13, 5), layout="constrained")
bm.plot_relevance(fit, ax=left)
bm.plot_latent(fit, color=truth[:, 0], ax=right)
figure.savefig("relevance.png", dpi=120)
