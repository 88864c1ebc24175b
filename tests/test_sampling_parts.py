"""The components that make sampling exact, each against a direct calculation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_numerical_gradient, rbf
from scipy.stats import ortho_group

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.data import read_dataset
from bayesmanifold.gp.curvature import compute_average_information
from bayesmanifold.inference.reparameterization import Reparameterization
from bayesmanifold.models import gp_curvature
from bayesmanifold.models.base import build_problem
from bayesmanifold.results.alignment import align_draws


@pytest.mark.parametrize("kind", ["ppca", "dual", "dense", "blocks"])
def test_reparameterizations_are_invertible_with_the_right_gradient_and_volume(
    kind, X_complete, monkeypatch
):
    small, rng = read_dataset(X_complete[:9]), np.random.default_rng(0)
    monkeypatch.setattr(gp_curvature, "_MAX_DENSE_SIZE", 0 if kind == "blocks" else 100)
    estimator = {"ppca": bm.PPCA, "dual": bm.DualPPCA}.get(kind, bm.GPLVM)(3, inference="nuts")
    problem = build_problem(estimator._build_model(small, *[3] * (kind in ("ppca", "dual"))))
    point = problem.initial_points(rng)[0].point
    density = LogDensity(problem.build_model(), point, jacobian=True)
    vector = density.to_vector(point)
    reparameterization = Reparameterization.from_draws(
        problem, density, list(rng.normal(vector, 0.01, (5, len(vector))))
    )
    whitened_position = 0.3 * rng.normal(size=len(vector))

    expected = compute_numerical_gradient(
        lambda position: reparameterization.evaluate(density, position)[0], whitened_position
    )
    assert_allclose(
        reparameterization.evaluate(density, whitened_position)[1], expected, rtol=1e-5, atol=1e-5
    )
    matrix = [
        reparameterization.unwhiten(unit) - reparameterization.origin
        for unit in np.eye(len(whitened_position))
    ]
    assert reparameterization.compute_log_determinant() == pytest.approx(
        np.linalg.slogdet(matrix)[1]
    )
    rotated = problem.symmetry.transform_point(
        density.to_point(reparameterization.to_vector(whitened_position)),
        ortho_group.rvs(3, random_state=0),
    )
    assert_allclose(
        reparameterization.whiten(density.to_vector(rotated), like=whitened_position),
        whitened_position,
        atol=1e-7,
    )


def test_average_information_matches_its_definition(X_complete):
    model = bm.GPLVM(inference="nuts")._build_model(read_dataset(X_complete[:7]))
    point = build_problem(model).initial_points(np.random.default_rng(0))[0].point
    rows, latent = model.outputs[0].compute_leave_one_out(point), point["latent"]

    def multiply_weights(step):
        moved = latent + step.reshape(7, 2)
        return rbf(moved, moved, point["amplitude"], point["lengthscale"]) @ rows.weights

    derivatives = [
        (multiply_weights(step) - multiply_weights(-step)) / 2e-6 for step in 1e-6 * np.eye(14)
    ] + [rows.weights]
    expected = np.einsum("and,nm,bmd->ab", derivatives, rows.precision, derivatives)
    assert_allclose(compute_average_information(rows, rows.weights[None]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (True, True, True)),
        ({"ard": True}, (False, True, True)),
        ({"ard": True, "priors": {"noise_sd": ("Exponential", {"lam": 1})}}, (False, True, True)),
        ({"priors": {"latent": ("Normal", {"sigma": 2})}}, (True, True, True)),
        ({"priors": {"latent": ("Laplace", {"mu": 0, "b": 1})}}, (False, True, True)),
        ({"priors": {"latent": ("Normal", {"sigma": [1, 2]})}}, (False, True, False)),
        ({"priors": {"latent": ("Normal", {"mu": [1, 2]})}}, (False, False, False)),
    ],
)
def test_only_true_symmetries_are_used(X_complete, settings, expected):
    model = bm.GPLVM(inference="nuts", **settings)
    symmetry = build_problem(model._build_model(read_dataset(X_complete))).symmetry
    assert (symmetry.rotation, symmetry.signs, symmetry.order) == expected


def test_ard_alignment_reorders_lengthscales_with_their_components(X_complete):
    problem = build_problem(
        bm.GPLVM(3, ard=True, inference="nuts")._build_model(read_dataset(X_complete))
    )
    rng, latent, lengthscale = (
        np.random.default_rng(0),
        X_complete[:, :3] - 0.1,
        np.array([1.0, 2, 3]),
    )
    orders = np.array([rng.permutation(3) for _ in range(20)])
    permuted = latent[:, orders].swapaxes(0, 1) * rng.choice([-1, 1], (20, 1, 3))
    draws = {"latent": permuted, "lengthscale": lengthscale[orders], "amplitude": np.ones(20)}
    draws["noise_sd"] = np.ones(20)
    aligned = align_draws(
        problem, {name: v.reshape(2, 10, *v.shape[1:]) for name, v in draws.items()}
    )
    assert_allclose(aligned["lengthscale"], np.broadcast_to(lengthscale, (2, 10, 3)))
    assert_allclose(np.abs(aligned["latent"].mean(axis=(0, 1))), np.abs(latent))
