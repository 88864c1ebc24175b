"""The exact GPLVM's curvature, for preconditioning a sampler.

It is the average of the observed and expected information, sum over columns y of
(K_i K⁻¹y)' K⁻¹ (K_j K⁻¹y), which is cheap and never indefinite.
"""

import numpy as np

from bayesmanifold.backend.linalg import Array, matmul
from bayesmanifold.gp.leave_one_out import LeaveOneOut


def compute_average_information(rows: LeaveOneOut, tangents: Array) -> Array:
    """Return the information in the latent coordinates, row by row, then in the hyperparameters.

    `tangents` holds K's derivative in each hyperparameter times `rows.weights`, (P, N, D).
    """
    (row_count, rank), precision, weights = rows.latent.shape, rows.precision, rows.weights
    size = row_count * rank
    derivatives = rows.kernel.compute_derivatives(rows.latent, rows.latent)
    jacobians = [matmul(derivative, weights) for derivative in derivatives]
    solved = [matmul(derivative, precision) for derivative in derivatives]
    weight_gram = matmul(weights, weights.T)
    cross_grams = [matmul(jacobian, weights.T) for jacobian in jacobians]

    information = np.empty((size + len(tangents),) * 2)
    solved_tangents = precision @ tangents
    for a in range(rank):
        for b in range(a + 1):
            block = precision * matmul(jacobians[a], jacobians[b].T)
            block += matmul(solved[a], derivatives[b].T) * weight_gram
            block += solved[b].T * cross_grams[a] + solved[a] * cross_grams[b].T
            information[a:size:rank, b:size:rank] = block
            information[b:size:rank, a:size:rank] = block.T
        cross = np.vecdot(solved_tangents, jacobians[a]) + np.vecdot(
            derivatives[a] @ solved_tangents, weights
        )
        information[size:, a:size:rank], information[a:size:rank, size:] = cross, cross.T
    information[size:, size:] = np.tensordot(tangents, solved_tangents, axes=([1, 2], [1, 2]))
    return information
