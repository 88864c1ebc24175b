"""Embed scikit-learn's handwritten digits 0 to 4, and impute masked pixels of new images."""

import numpy as np
from sklearn.datasets import load_digits

import bayesmanifold as bm

X, digits = load_digits(n_class=5, return_X_y=True)
X, digits, X_new = X[:400], digits[:400], X[400:500]
is_masked = np.random.default_rng(0).random(X_new.shape) < 0.3

for fit in (bm.PPCA(n_components=2).fit(X), bm.GPLVM(n_components=2).fit(X)):
    imputed, sd = fit.impute(np.where(is_masked, np.nan, X_new), return_std=True)
    errors = np.abs(imputed - X_new)[is_masked]
    print(
        f"{type(fit).__name__:>5}: mean absolute error of {errors.mean():.2f} gray levels; "
        f"{np.mean(errors < 1.645 * sd[is_masked]):.0%} of masked pixels lie in their 90% intervals"
    )

bm.plot_latent(fit, color=digits).figure.savefig("quickstart.png", dpi=150)
print("Saved quickstart.png")
