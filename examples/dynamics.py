"""Interpolate and forecast an irregularly sampled series, with 90% intervals."""

import matplotlib.pyplot as plt
import numpy as np

import bayesmanifold as bm

X, times = bm.datasets.make_motion(140, random_state=1)
observed = (np.arange(140) % 40 < 32) & (np.arange(140) < 125)
fit = bm.GPLVM().fit(X[observed], times=times[observed])
errors = fit.forecast(times[~observed]) - X[~observed]
print(f"Standard deviation of the held-out errors: {np.std(errors):.2f} (noise 0.10)")

figure, (left, right) = plt.subplots(1, 2, figsize=(14, 5), layout="constrained")
grid = np.linspace(times[0], times[-1], 400)
mean, sd = (column[:, 0] for column in fit.forecast(grid, return_std=True))
left.fill_between(grid, mean - 1.645 * sd, mean + 1.645 * sd, color="#C6E2F5", label="90% interval")
left.plot(grid, mean, color="#0072B2", label="prediction")
left.plot(times[observed], X[observed, 0], ".", color="black", label="observed")
left.plot(times[~observed], X[~observed, 0], "x", color="#D55E00", label="held out")
left.set(xlabel="time", ylabel="first column")
left.legend()
bm.plot_latent(fit, ax=right)
figure.savefig("dynamics.png", dpi=120)
