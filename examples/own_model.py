"""A latent coordinate that explains a data matrix and predicts an outcome, in plain PyMC."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import bayesmanifold as bm

if __name__ == "__main__":
    X, truth = bm.datasets.make_manifold(40, 8, 1, noise=0.15, random_state=1)
    outcome = np.random.default_rng(1).normal(1 + 2 * truth[:, 0], 0.4)

    # Randomly initialized chains converge to different modes, so initialize from a MAP fit.
    latent_prior = "Normal", {"mu": (outcome - outcome.mean()) / outcome.std(), "sigma": 0.3}
    initial_latent = bm.GPLVM(n_components=1, priors={"latent": latent_prior}).fit(X).embedding_

    with pm.Model():
        latent = pm.Normal("latent", shape=(40, 1))
        bm.models.gp_likelihood(
            "X",
            latent=latent,
            lengthscale=pm.LogNormal("lengthscale", 0, 0.5),
            amplitude=pm.LogNormal("amplitude", 0, 0.5),
            noise_sd=pm.HalfNormal("noise_sd", 0.3),
            observed=X,
        )
        # A positive slope identifies the sign of the latent axis.
        mean = pm.Normal("intercept", 0, 3) + pm.HalfNormal("slope", 3) * latent[:, 0]
        pm.Normal("outcome", mean, pm.HalfNormal("outcome_sd", 1), observed=outcome)
        posterior = pm.sample(
            500,
            chains=2,
            initvals={"latent": initial_latent},
            compile_kwargs={"jitter_rvs": set()},
            random_seed=0,
            progressbar=False,
        )["posterior"]

    slope = posterior["slope"]
    print(f"slope {slope.mean():.2f} ± {slope.std():.2f}; the true one is 2")
    draws = posterior["latent"][..., 0]
    latent_mean, latent_sd = draws.mean(["chain", "draw"]), draws.std(["chain", "draw"])
    figure, ax = plt.subplots(layout="constrained")
    ax.errorbar(latent_mean, outcome, xerr=latent_sd, fmt="o", color="#0072B2")
    ax.set(xlabel="latent coordinate (mean and standard deviation)", ylabel="outcome")
    figure.savefig("own_model.png", dpi=120)
