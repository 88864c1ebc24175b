"""Group a sampler's chains by the embedding that they hold."""

import numpy as np

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.geometry.symmetry import Symmetry
from bayesmanifold.results.alignment import solve_procrustes
from bayesmanifold.results.convergence import compute_half_means

# The root mean square distance of a group's embeddings from its center, over their own spread.
_MAX_RELATIVE_DISTANCE = 0.4


def group_chains(symmetry: Symmetry | None, latent: Array, log_densities: Array) -> Index:
    """Label each chain of aligned draws, (chain, draw, row, component). Group 0 is the largest.

    A group's center is the unassigned chain with the most neighbors, then the highest log density.
    """
    first, second = compute_half_means(latent)
    means = (first + second) / 2
    # The squared distance that sampling error alone puts between two chains' means.
    error_variance = np.mean(np.sum((second - first) ** 2, axis=2)) / 2
    threshold = _MAX_RELATIVE_DISTANCE**2 * latent.var(axis=2).sum(axis=2).mean() + error_variance
    is_neighbor = np.array(
        [_compute_squared_distances(symmetry, means, m) <= threshold for m in means]
    )
    labels = np.full(len(latent), -1)
    while (is_unassigned := labels < 0).any():
        counts = is_unassigned * np.sum(is_neighbor & is_unassigned, axis=1)
        center = np.lexsort([log_densities, counts])[-1]
        labels[is_neighbor[center] & is_unassigned] = labels.max() + 1
    return labels


def _compute_squared_distances(
    symmetry: Symmetry | None, embeddings: Array, target: Array
) -> Array:
    """Return each embedding's mean over rows, after its best match to `target`."""
    if symmetry:
        matrices = solve_procrustes(symmetry, embeddings[None], target)[0]
        embeddings = embeddings.copy()
        embeddings[..., symmetry.columns] = embeddings[..., symmetry.columns] @ matrices
    return np.mean(np.sum((embeddings - target) ** 2, axis=2), axis=1)
