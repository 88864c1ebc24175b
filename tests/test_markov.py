"""The banded temporal density against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesmanifold.backend.ops import FusedDensity
from bayesmanifold.latent.markov import TemporalDensity


@pytest.mark.parametrize("row_count", [1, 2, 40])
@pytest.mark.parametrize(("timescale", "scatter"), [(2.0, 0.3), (0.01, 1.5), (20.0, 0.1)])
def test_variance_term_and_gradients_match_dense_algebra(row_count, timescale, scatter):
    rng = np.random.default_rng(0)
    times, sequences = rng.integers(40, size=50) / 4, rng.integers(3, size=50)  # with ties
    rows, variances = rng.permutation(50)[:row_count], rng.random((50, 2))
    density = TemporalDensity.from_keys(sequences + 1j * times, rows)
    value, *gradients = density.compute_variance_term(variances, timescale, scatter)

    steps = np.sqrt(3) * np.abs(times[rows] - times[rows, None]) / timescale
    decay = np.exp(-steps) * (sequences[rows] == sequences[rows, None])
    precision = np.linalg.inv((1 + steps) * decay + scatter**2 * np.eye(row_count))
    variance_gradient = np.zeros_like(variances)
    variance_gradient[rows] = -precision.diagonal()[:, None] / 2
    covariance_gradient = precision * variances[rows].sum(axis=1) @ precision / 2
    expected = [
        np.vdot(variances, variance_gradient),
        variance_gradient,
        np.vdot(covariance_gradient, steps**2 * decay) / timescale,
        2 * scatter * covariance_gradient.trace(),
    ]
    for actual, reference in zip([value, *gradients], expected, strict=True):
        assert_allclose(actual, reference, rtol=1e-4, atol=1e-5)


def test_variance_term_has_zero_density_at_zero_scatter():
    density = TemporalDensity.from_keys(1j * np.arange(5), np.arange(5))
    op = FusedDensity(density.compute_variance_term)
    assert op.evaluate(np.ones((5, 2)), np.array(1.0), np.array(0.0))[0] == -np.inf
