"""Sample one model in a new process: `sample.py ours|textbook ppca|gplvm X.npy COMPONENTS`.

Both sides get the same priors, alignment and summary. Only `pm.sample` or `fit` is timed.
"""

import json
import sys
import time
import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayesmanifold as bm
from bayesmanifold.data import read_dataset
from bayesmanifold.models.base import build_problem
from bayesmanifold.results.alignment import align_draws


def declare_textbook_ppca(X, rank):
    max_sd, scale = X.std(axis=0).max(), np.sqrt(X.var(axis=0).mean())
    latent = pm.Normal("latent", shape=(len(X), rank))
    loadings = pm.Normal("loadings", 0, max_sd, shape=(X.shape[1], rank))
    mu = pm.Normal("mu", X.mean(axis=0), 10 * max_sd)
    pm.Normal("X", latent @ loadings.T + mu, pm.HalfNormal("noise_sd", scale), observed=X)


def declare_textbook_gplvm(X, rank):
    scale = np.sqrt(X.var(axis=0).mean())
    latent = pm.Normal("latent", shape=(len(X), rank))
    amplitude = pm.LogNormal("amplitude", np.log(scale), 1.5)
    kernel = amplitude**2 * pm.gp.cov.ExpQuad(rank, pm.LogNormal("lengthscale", 0, 1))
    covariance = kernel(latent) + pm.HalfNormal("noise_sd", scale) ** 2 * pt.eye(len(X))
    pm.MvNormal("X", np.zeros(len(X)), covariance, observed=(X - X.mean(axis=0)).T)


warnings.simplefilter("ignore")
side, family, X, rank = sys.argv[1], sys.argv[2], np.load(sys.argv[3]), int(sys.argv[4])
estimator = {"ppca": bm.PPCA, "gplvm": bm.GPLVM}[family](rank, inference="nuts", random_state=0)
problem = build_problem(estimator._build_model(read_dataset(X), *[rank] * (family == "ppca")))
start = time.perf_counter()
if side == "ours":
    estimator.fit(X)
    seconds = time.perf_counter() - start
    tree = estimator.idata_
else:
    # The textbook GPLVM takes so long for each draw that it gets short chains.
    lengths = {"draws": 100, "tune": 100, "chains": 2} if family == "gplvm" else {"chains": 4}
    with pm.Model():
        {"ppca": declare_textbook_ppca, "gplvm": declare_textbook_gplvm}[family](X, rank)
        tree = pm.sample(**lengths, cores=2, random_seed=0, progressbar=False)
    seconds = time.perf_counter() - start

draws = align_draws(problem, {name: tree["posterior"][name].to_numpy() for name in problem.dims})
posterior = az.from_dict({"posterior": draws})
rhat, ess = az.rhat(posterior), az.ess(posterior)
global_names = [name for name in problem.dims if name != "latent"]
metrics = {
    "seconds": seconds,
    "draws": tree["posterior"].sizes["draw"],
    "r_hat": max(float(rhat[name].max()) for name in global_names),
    "ess": min(float(ess[name].min()) for name in global_names),
    "divergences": int(tree["sample_stats"]["diverging"].sum()),
}
if side == "ours" and family == "gplvm":
    # ArviZ's defaults assume long chains, and overstate the effective size of pooled ones.
    diagnosis = estimator.diagnose(held_out=False)
    summary = diagnosis.summary.loc[global_names]
    metrics |= {"chains": tree["posterior"].sizes["chain"], "ok": bool(diagnosis.ok)}
    metrics["dominant_weight"] = diagnosis.embeddings["weight"][0]
    metrics |= {"r_hat": summary["r_hat"].max(), "ess": summary["ess_bulk"].min()}
# Sampling time includes tuning, but not building or compiling.
metrics["ess_per_second"] = metrics["ess"] / tree["posterior"].attrs["sampling_time"]
print(json.dumps(metrics))
