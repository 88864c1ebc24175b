"""Data that would give a misleading fit is reported or rejected."""

import numpy as np
import pandas as pd
import pytest

import bayesmanifold as bm


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.GPLVM])
@pytest.mark.parametrize("rows", [[17], list(range(17, 60, 5))])
def test_gross_values_are_reported_by_row_and_feature(estimator, rows):
    frame = pd.DataFrame(bm.datasets.make_manifold(60, 4, random_state=0)[0], columns=list("abcd"))
    frame.loc[rows, "c"], frame.loc[:5, "c"] = -9999, np.nan
    message = rf"'c' has {len(rows)} gross value\(s\), such as -9999, in rows \[17"
    with pytest.warns(bm.DiagnosticWarning, match=message):
        assert not estimator(random_state=0).fit(frame).diagnose(held_out=False).ok


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_and_sparse_counts_are_not_gross(seed):
    rng = np.random.default_rng(seed)
    counts = rng.negative_binomial(0.1, 0.01, (300, 10))
    X = np.hstack([rng.lognormal(0, 2, (300, 10)), rng.standard_t(2, (300, 10)), counts])
    assert bm.PPCA().fit(X).diagnose(held_out=False).ok


def test_views_must_be_connected_by_common_rows():
    (first, second), _ = bm.datasets.make_views(60, random_state=0)
    whole = first.copy()
    first[30:], second[:30] = np.nan, np.nan
    estimator = bm.MultiViewGPLVM(2, n_inducing=8)
    with pytest.raises(ValueError, match=r"\['b'\] share no row with \['a'\]"):
        estimator.fit({"a": first, "b": second})
    assert estimator.fit({"a": first, "b": second, "c": whole}).views_ == ["a", "b", "c"]
