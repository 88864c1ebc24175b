"""Assign groups of rows to folds."""

import numpy as np

from bayesmanifold.backend.linalg import Index


def rank_groups(groups: Index, order: Index) -> Index:
    """Return each row's group's rank, by its first member in `order`. Groups are 0, 1, 2, ...

    The rank modulo a fold count stratifies by `order`, and keeps each group in one fold.
    """
    return np.unique(groups[order], return_index=True)[1].argsort().argsort()[groups]
