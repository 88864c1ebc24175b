"""Row and cluster moves leave the exact posterior invariant."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.gp.moves import LatentMoves
from bayesmanifold.gp.row_moves import OutputGP

NAN = np.nan
# Rows 0 and 1 form a cluster.
COMPLETE = np.array([[1.0, 1.2], [1.1, 1.0], [-1.4, 0.2], [0.1, -1.7]])
INCOMPLETE = np.array([[1.0, NAN], [1.1, 1.0], [-1.4, NAN], [-0.5, -1.7]])
SECOND_OUTPUT = np.array([[NAN], [NAN], [1.5], [-1.5]])
LENGTHSCALES, NOISE_SDS = (0.9, 1.5), (np.array(0.3), np.array(0.5))


def compute_normal_log_prior(rows, candidates):
    return -np.sum(candidates**2, axis=(1, 2)) / 2


def compute_exponential_log_prior(rows, candidates):
    """Row n has the rate 1 + n / 4."""
    log_densities = -(1 + rows[:, None] / 4) * candidates
    return np.where(candidates > 0, log_densities, -np.inf).sum(axis=(1, 2))


def sample_prior(name, rng, shape):
    if name == "normal":
        return rng.normal(size=shape)
    return rng.exponential(size=shape) / (1 + np.arange(shape[1])[:, None] / 4)


def build_kernels(outputs):
    spec = KernelSpec(("rbf",), False)
    scales = LENGTHSCALES[: len(outputs)]
    return [KernelSum(spec, {"amplitude": 1.0, "lengthscale": scale}) for scale in scales]


def compute_log_likelihood(outputs, latent):
    """Return the density of each column's observed entries, for (draw, N, Q) coordinates."""
    squares, total = np.sum((latent[:, :, None] - latent[:, None]) ** 2, axis=3), 0
    for values, lengthscale, noise_sd in zip(outputs, LENGTHSCALES, NOISE_SDS, strict=False):
        covariance = np.exp(-squares / lengthscale**2 / 2) + noise_sd**2 * np.eye(len(values))
        for column in values.T:
            observed = ~np.isnan(column)
            block, entries = covariance[:, observed][:, :, observed], column[observed]
            total -= (np.linalg.solve(block, entries) @ entries + np.linalg.slogdet(block)[1]) / 2
    return total


def compute_statistics(latent):
    """Return the first component of each row, and the distance between each pair of rows."""
    first, second = np.triu_indices(latent.shape[1], 1)
    return np.hstack([latent[..., 0], np.linalg.norm(latent[:, first] - latent[:, second], axis=2)])


def assert_posterior_is_invariant(outputs, prior, rank, moves, draw_count):
    """Apply `moves` to independent posterior draws, and test the mean change of each statistic."""
    rng, sampler = np.random.default_rng(0), pickle.loads(pickle.dumps(LatentMoves(outputs)))
    proposals = sample_prior(prior, rng, (100 * draw_count, len(outputs[0]), rank))
    weights = softmax(compute_log_likelihood(outputs, proposals))
    before = rng.choice(proposals, draw_count, p=weights)
    log_prior, origin, unit = {
        "normal": (compute_normal_log_prior, 0.0, 1.0),
        "exponential": (compute_exponential_log_prior, 0.8, np.linspace(0.7, 1.4, rank)),
    }[prior]
    hyperparameters = build_kernels(outputs), NOISE_SDS[: len(outputs)]
    after = np.array(
        [
            sampler.apply(*hyperparameters, latent, log_prior, origin, unit, moves, rng)[0]
            for latent in before
        ]
    )
    assert np.mean(np.any(after != before, axis=(1, 2))) > 0.5
    changes = np.column_stack(
        [
            compute_statistics(after) - compute_statistics(before),
            compute_log_likelihood(outputs, after) - compute_log_likelihood(outputs, before),
        ]
    )
    standard_errors = changes.std(axis=0) / np.sqrt(draw_count)
    assert np.all(np.abs(changes.mean(axis=0)) <= 4 * standard_errors + 1e-12)


@pytest.mark.parametrize(
    ("moves", "draw_count"),
    [
        pytest.param([0, 1, 2, 3] * 6, 300, id="rows"),
        pytest.param([4, 4], 300, id="cluster"),
        pytest.param([0, 1, 2, 3] * 6, 1500, id="rows, long", marks=pytest.mark.slow),
        pytest.param([4, 4], 5000, id="cluster, long", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("outputs", "prior", "rank"),
    [
        ([COMPLETE], "normal", 2),
        ([INCOMPLETE], "normal", 1),
        ([INCOMPLETE, SECOND_OUTPUT], "exponential", 2),
    ],
    ids=["complete", "missing", "two outputs"],
)
def test_moves_leave_posterior_invariant(outputs, prior, rank, moves, draw_count):
    assert_posterior_is_invariant(outputs, prior, rank, np.array(moves), draw_count)


@pytest.mark.parametrize("draw_count", [100, pytest.param(800, marks=pytest.mark.slow)])
def test_rows_that_share_candidates_leave_joint_distribution_invariant(draw_count):
    """Coordinates from the prior are a posterior draw, given data simulated from them."""
    rng, [kernel], changes = np.random.default_rng(0), build_kernels([None]), []
    for before in rng.normal(size=(draw_count, 12, 1)):
        covariance = kernel(before, before) + NOISE_SDS[0] ** 2 * np.eye(12)
        values = rng.multivariate_normal(np.zeros(12), covariance, 3).T
        values[rng.random(values.shape) < 0.1] = NAN
        arguments = before, compute_normal_log_prior, 0.0, 1.0, np.tile(np.arange(12), 4), rng
        both = np.array(
            [before, LatentMoves([values]).apply([kernel], NOISE_SDS[:1], *arguments)[0]]
        )
        statistics = compute_log_likelihood([values], both), np.sum(both**2, axis=(1, 2))
        changes.append(np.diff(statistics).ravel())
    assert np.mean(np.not_equal(changes, 0)) > 0.8
    standard_errors = np.std(changes, axis=0) / np.sqrt(draw_count)
    assert np.all(np.abs(np.mean(changes, axis=0)) <= 4 * standard_errors)


def test_fully_missing_rows_leave_posterior_invariant_and_form_no_cluster():
    values = np.vstack([INCOMPLETE, np.full((2, 2), NAN)])
    assert LatentMoves([values]).count == LatentMoves([INCOMPLETE]).count + 2
    assert_posterior_is_invariant([values], "normal", 1, np.array([4, 0, 5, 1, 6]), 300)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.15])
def test_row_move_weights_two_modes_like_a_grid(missing_fraction):
    rng, angles = np.random.default_rng(0), np.linspace(-2.7, 2.7, 24)
    values = rng.normal(np.column_stack([np.cos(angles), np.sin(angles), np.cos(angles)]), 0.1)
    values[12] = -0.9, 0.1, -0.9  # between the two ends of the arc
    values[rng.random(values.shape) < missing_fraction] = NAN
    values[12, 2] = NAN if missing_fraction else -0.9
    latent, grid = angles[:, None] / 2, np.linspace(-4, 4, 400)
    on_grid = np.where(np.arange(24)[:, None] == 12, grid[:, None, None], latent)
    weights = softmax(compute_log_likelihood([values], on_grid) - grid**2 / 2)

    sampler, hyperparameters = LatentMoves([values]), (build_kernels([values]), NOISE_SDS[:1])
    previous, draws, probabilities = np.empty((3, 800))
    for index in range(len(draws)):
        # An exact draw within the current half of the axis stands in for the gradient steps.
        local_weights = weights * (grid * latent[12, 0] > 0)
        latent[12] = previous[index] = rng.choice(grid, p=local_weights / local_weights.sum())
        latent, [probabilities[index]] = sampler.apply(
            *hyperparameters, latent, compute_normal_log_prior, 0.0, 1.0, np.array([12]), rng
        )
        draws[index] = latent[12, 0]
    assert_array_equal(np.delete(latent, 12), np.delete(angles / 2, 12))
    assert 0.15 < weights @ (grid > 0) < 0.85
    assert np.mean(draws > 0) == pytest.approx(weights @ (grid > 0), abs=0.07)
    assert np.mean(np.abs(draws)) == pytest.approx(weights @ np.abs(grid), abs=0.05)
    assert probabilities.mean() == pytest.approx(np.mean(draws != previous), abs=0.05)


def test_missing_values_are_drawn_from_their_normal_conditional():
    rng, covariance = np.random.default_rng(0), 0.6 ** np.abs(np.arange(4) - np.arange(4)[:, None])
    [likelihood] = LatentMoves([np.tile(INCOMPLETE, 10_000)])._likelihoods
    values = OutputGP(likelihood, None, None).sample_missing(np.linalg.inv(covariance), rng)
    assert_array_equal(values[:, 0], INCOMPLETE[:, 0])
    draws, cross_covariance = values[::2, 1::2], covariance[::2, 1::2]
    coefficients = cross_covariance @ np.linalg.inv(covariance[1::2, 1::2])
    expected = covariance[::2, ::2] - coefficients @ cross_covariance.T
    assert_allclose(draws.mean(axis=1), coefficients @ INCOMPLETE[1::2, 1], atol=0.04)
    assert_allclose(np.cov(draws), expected, atol=0.04)
