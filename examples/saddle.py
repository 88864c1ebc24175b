"""Unfold a saddle from a random initialization, and plot the GP posterior mean with the data."""

import matplotlib.pyplot as plt
import pandas as pd

import bayesmanifold as bm

X, truth = bm.datasets.make_saddle(200, noise=0.05, random_state=0)
color = pd.Series(truth[:, 0], name="true first coordinate")
fit = bm.GPLVM(init="random", keep_history=True, random_state=0).fit(X)
print(f"Converged after {fit.n_iter_} iterations, at log-likelihood {fit.log_likelihood_:.0f}")

figure = plt.figure(figsize=(16, 5), layout="constrained")
bm.plot_surface(fit, color, ax=figure.add_subplot(131, projection="3d"))
bm.plot_latent(fit, color, ax=figure.add_subplot(132))
bm.plot_history(fit, ax=figure.add_subplot(133))
figure.savefig("saddle.png", dpi=120)

bm.animate_history(fit, color).save("saddle.gif", writer="pillow", dpi=60)
