"""An initial embedding of several views, in which each component is shared or private."""

from collections.abc import Sequence

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.data import read_training_dataset
from bayesmanifold.linear.estimation import compute_standard_signs
from bayesmanifold.linear.rank import choose_rank

_MIN_SHARED_CORRELATION = 0.7


def embed_views(views: Sequence[Array], n_components: int) -> Array:
    """Return the shared directions of the views' principal subspaces, then the private ones.

    `views` are complete and centered. Components that no view needs are zero. PCA of all columns
    would rank a wide view's noise above a narrow view's signal, and mix shared with private.
    """
    bases = [_compute_signal_basis(view, n_components) for view in views]
    # The squared singular values of two orthonormal bases are 1 ± their canonical correlations.
    shared = _select_directions(np.hstack(bases), 1 + _MIN_SHARED_CORRELATION)
    private = [_select_directions(basis - shared @ (shared.T @ basis), 0.5) for basis in bases]
    # Views take turns, in case the components run out.
    ranks = np.concatenate([np.arange(directions.shape[1]) for directions in private])
    padding = np.zeros((len(shared), n_components))
    embedding = np.hstack([shared, np.hstack(private)[:, ranks.argsort(stable=True)], padding])
    return embedding[:, :n_components] * compute_standard_signs(embedding[:, :n_components])


def _compute_signal_basis(view: Array, max_rank: int) -> Array:
    rank = min(choose_rank(read_training_dataset(view), per_feature=False), max_rank)
    return np.linalg.qr(view @ compute_spectrum(view, rank).axes)[0]


def _select_directions(columns: Array, min_square: float) -> Array:
    """Return the left singular vectors whose squared singular values exceed `min_square`."""
    directions, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return directions[:, singular_values**2 > min_square]
