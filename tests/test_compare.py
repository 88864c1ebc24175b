import numpy as np
import pytest

import bayesmanifold as bm


def test_compare_ranks_gplvm_above_ppca_on_saddle():
    X = bm.datasets.make_saddle(200, random_state=0)[0]
    fits = {"linear": bm.PPCA().fit(X[:100]), "curved": bm.GPLVM().fit(X[:100])}
    comparison = bm.compare(fits, X[100:])
    differences = fits["linear"].score_samples(X[100:]) - fits["curved"].score_samples(X[100:])
    assert list(comparison.index) == ["curved", "linear"]
    assert comparison.loc["linear", "elpd_diff"] == pytest.approx(differences.sum())
    assert comparison.loc["linear", "dse"] == pytest.approx(10 * np.std(differences, ddof=1))
    assert comparison.loc["linear", "elpd_diff"] < -5 * comparison.loc["linear", "dse"]


@pytest.mark.parametrize("is_fitted", [False, True])
def test_cross_validation_selects_true_dimension(is_fitted):
    X = bm.datasets.make_linear(300, 10, 3, random_state=0)[0]
    models = {rank: bm.PPCA(rank).fit(X) if is_fitted else bm.PPCA(rank) for rank in range(1, 7)}
    assert bm.compare(models, X).index[0] == 3


def test_compare_rejects_training_rows_as_held_out_data(X_complete):
    with pytest.raises(ValueError, match="10 of these 20 rows were used"):
        bm.compare(
            [bm.PPCA(1).fit(X_complete[:40]), bm.PPCA(2).fit(X_complete[:40])], X_complete[30:]
        )
