"""Import one library and fit the saddle: `first_fit.py LIBRARY`."""

import sys

import numpy as np

rng = np.random.default_rng(0)
latent = rng.uniform(-1, 1, (200, 2))
X = rng.normal(np.column_stack([latent, latent**2 @ [1, -1]]), 0.05)
if sys.argv[1] == "gpy":
    import GPy

    model = GPy.models.GPLVM(X - X.mean(axis=0), 2)
    model.optimize()
    print(float(model.log_likelihood()))
else:
    import bayesmanifold as bm

    print(bm.GPLVM().fit(X).log_likelihood_)
