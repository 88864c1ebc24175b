"""Eigenpairs, and the embeddings and partitions of rows that use them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from bayesmanifold.backend.spectrum import compute_leading_eigenpairs
from bayesmanifold.gp.inducing import partition_rows
from bayesmanifold.latent.embeddings import iterate_farthest_rows


@pytest.mark.parametrize("rank", [2, 3])
def test_repeated_eigenvalues_are_all_found(rank):
    """A circulant matrix has pairs of equal eigenvalues, which single-vector Lanczos can miss."""
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    circulant = np.exp((np.cos(angles - angles[:, None]) - 1) / 0.03**2)
    circulant -= circulant.mean()
    expected = np.sort(np.fft.fft(circulant[0]).real)[::-1][:rank]
    assert_allclose(compute_leading_eigenpairs(circulant, rank)[0], expected, rtol=1e-9)


def test_points_on_a_line_are_partitioned_into_equal_intervals():
    ranks = np.random.default_rng(0).permutation(30)
    blocks = partition_rows(np.outer(ranks**2, [1.0, -2.0]), 12)
    assert_array_equal(sorted(sorted(ranks[rows]) for rows in blocks), np.arange(30).reshape(3, 10))


def test_each_row_is_the_farthest_from_its_predecessors():
    rng = np.random.default_rng(0)
    points, penalty = rng.normal(size=(20, 2)), rng.random(20)
    squares = cdist(points, points, "sqeuclidean")
    order = list(iterate_farthest_rows(lambda row: squares[row], 3, penalty))
    assert order[0] == 3
    assert sorted(order) == list(range(20))
    for count in range(1, 20):
        assert (squares[order[:count]].min(axis=0) - penalty)[order[count:]].argmax() == 0
