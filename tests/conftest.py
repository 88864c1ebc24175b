import gc

import matplotlib
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import bayesmanifold as bm

matplotlib.use("agg")
# The tests run in parallel, so multiple BLAS threads would oversubscribe the cores.
threadpool_limits(1)


def pytest_collection_modifyitems(items):
    # The longest test starts first, so that no worker runs it alone at the end.
    items.sort(key=lambda item: item.name != "test_default_nuts_converges_on_the_saddle")


def pytest_collection_finish():
    # Graph building triggers many GC passes, each of which would scan every imported library.
    gc.freeze()


@pytest.fixture(params=[bm.PPCA, bm.DualPPCA, bm.GPLVM], scope="session")
def estimator(request):
    return request.param


@pytest.fixture(scope="session")
def X_complete():
    X = bm.datasets.make_manifold(50, 6, random_state=0)[0]
    X.setflags(write=False)
    return X


@pytest.fixture(scope="session")
def X_missing(X_complete):
    X = np.where(np.random.default_rng(0).random(X_complete.shape) < 0.15, np.nan, X_complete)
    X.setflags(write=False)
    return X


@pytest.fixture(scope="session")
def fit(estimator, X_complete):
    return estimator(random_state=0).fit(X_complete)
