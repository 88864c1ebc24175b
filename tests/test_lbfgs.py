"""The optimizers against closed forms, on NumPy and JAX arrays."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesmanifold.backend.arrays import load_backend
from bayesmanifold.backend.optimization import InitialPoint, Preconditioner
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import (
    BlockWhitening,
    ColumnScales,
    DenseWhitening,
    RowScales,
    SubspaceScales,
)
from bayesmanifold.inference.advi import maximize_elbo
from bayesmanifold.inference.lbfgs import LBFGS, maximize_lbfgs
from bayesmanifold.inference.progress import Progress
from bayesmanifold.inference.reparameterization import Reparameterization
from bayesmanifold.inference.variational_family import ConditionalNormal, sample_balanced_noise

NAMES, SIZE = ("blocks", "columns", "subspace", "diagonal", "default"), 30
rng = np.random.default_rng(0)
FACTOR, MEAN = rng.normal(size=(SIZE, SIZE)), rng.normal(size=SIZE)
PRECISION = FACTOR @ FACTOR.T / SIZE + 0.05 * np.eye(SIZE)
BLOCKS, AXES = np.array([[[2.0, 0.5], [0.5, 1]]] * 3), np.linalg.qr(FACTOR[:3, :2])[0]
INVERSE_HESSIAN = {
    "blocks": BLOCKS,
    "columns": ColumnScales(np.array([np.eye(3) + 0.2] * 2)),
    "subspace": SubspaceScales(AXES, np.full((2, 2), 0.5), np.ones(2)),
    "diagonal": np.array([1.0, 2.0]),
}


@pytest.fixture(params=["numpy", "jax"])
def xp(request):
    return load_backend(request.param).xp


class NormalDensity:
    """The members of `LogDensity` that L-BFGS uses, in the namespace of their arguments."""

    transformed, backend = np.arange(SIZE) < 6, load_backend("numpy")

    def __call__(self, vector):
        gradient = (MEAN - vector) @ PRECISION
        return 1 + gradient @ (vector - MEAN) / 2, gradient

    def split(self, vector):
        return dict(zip(NAMES, vector.reshape(-1, 3, 2), strict=True))

    to_point = split

    def to_vector(self, point):
        return point["blocks"].__array_namespace__().stack([point[n] for n in NAMES]).ravel()


def build_problem(proposed_position=None):
    return SimpleNamespace(
        convergence_window=10,
        tolerance=1e-12,
        compute_preconditioner=lambda point, with_proposal: Preconditioner(
            INVERSE_HESSIAN, proposed_position if with_proposal else None
        ),
    )


def test_iterates_stay_in_their_namespace_and_reach_the_maximum(xp):
    density = NormalDensity()
    initial_point = InitialPoint(density.split(xp.zeros(SIZE)))
    objectives, points = zip(*maximize_lbfgs(build_problem(), density, initial_point), strict=True)
    assert all(values.__array_namespace__() is xp for point in points for values in point.values())
    assert np.all(np.diff(objectives) >= 0)
    assert_allclose(density.to_vector(points[-1]), MEAN, atol=1e-5)


def test_warm_up_fixes_variables_and_a_better_proposal_is_accepted():
    density = NormalDensity()
    initial_point = InitialPoint(density.split(np.zeros(SIZE)), {"default": np.ones((3, 2))})
    iterates = list(maximize_lbfgs(build_problem(), density, initial_point))
    assert all(np.all(point["default"] == 1) for _, point in iterates[:20])
    assert_allclose(density.to_vector(iterates[-1].point), MEAN, atol=1e-5)
    problem = build_problem(density.split(MEAN))
    iterates = list(maximize_lbfgs(problem, density, InitialPoint(initial_point.point)))
    assert (len(iterates), iterates[-1].objective) == (12, 1)


def test_steps_match_dense_bfgs_updates_after_the_history_wraps():
    density, position = NormalDensity(), np.zeros(SIZE)
    optimizer = LBFGS(density, density.split, np.zeros(SIZE, bool), position)
    state, pairs = optimizer.initialize(position, *density(position)), []
    for _ in range(25):
        inverse_hessian = np.eye(SIZE)
        if pairs:
            step, change = pairs[-1]
            inverse_hessian *= step @ change / (change @ change)
        for step, change in pairs[-20:]:
            projection = np.eye(SIZE) - np.outer(step, change) / (step @ change)
            inverse_hessian = projection @ inverse_hessian @ projection.T
            inverse_hessian += np.outer(step, step) / (step @ change)
        previous, state = state, optimizer.run_line_search(state)
        step, expected = state.position - previous.position, inverse_hessian @ previous.gradient
        assert_allclose(step / np.linalg.norm(step), expected / np.linalg.norm(expected), atol=1e-8)
        pairs.append((step, previous.gradient - state.gradient))


@pytest.mark.parametrize("invalid_value", [-np.inf, np.nan])
def test_line_search_backtracks_into_the_support(xp, invalid_value):
    def compute_log_density(x):
        return xp.where(x[0] < 1, 50 * x[0] + xp.log(1 - x[0]), invalid_value), 50 - 1 / (1 - x)

    position = xp.zeros(1)
    optimizer = LBFGS(compute_log_density, lambda x: {"x": x}, np.zeros(1, bool), position)
    state = optimizer.initialize(position, *compute_log_density(position))
    for _ in range(30):
        state = optimizer.run_line_search(state)
    assert_allclose(state.position, 0.98)
    assert state.step_fraction == 0


def test_jax_step_transfers_no_arrays():
    jax, density = pytest.importorskip("jax"), NormalDensity()
    position = load_backend("jax").xp.zeros(SIZE)
    optimizer = LBFGS(density, density.split, density.transformed, position)
    state = optimizer.initialize(position, *density(position))
    state, step = (
        jax.device_put(state._replace(inverse_hessian=INVERSE_HESSIAN)),
        jax.jit(optimizer.step),
    )
    step(state)
    with jax.transfer_guard("disallow"):
        result = step(state)
    assert jax.tree.map(np.shape, result) == jax.tree.map(np.shape, state)


def test_advi_recovers_a_normal_target(xp):
    parents = np.zeros(0, int)
    noise = xp.asarray(sample_balanced_noise(SIZE, parents, np.random.default_rng(0)))
    initial = ConditionalNormal.from_log_sd(xp.full(SIZE, -0.5), parents)
    constraint = RotationConstraint(slice(1), np.ones((1, 1)), free_to_rotate=False)
    scales = np.linspace(0.5, 2, SIZE)
    transform = Reparameterization(constraint, DenseWhitening(PRECISION), np.zeros(SIZE), scales)
    target = partial(transform.evaluate, NormalDensity())
    family, elbos = maximize_elbo(target, initial, noise, 100, Progress("", False, ""))
    mean, sd = family.mean, xp.exp(family.log_sd)
    assert len(elbos) < 100
    assert mean.__array_namespace__() is sd.__array_namespace__() is xp
    assert_allclose(transform.to_vector(mean), MEAN, atol=0.05)
    assert_allclose(sd, 1 / scales, rtol=0.02)
    log_evidence = 1 - np.linalg.slogdet(PRECISION / (2 * np.pi))[1] / 2
    assert elbos[-1] + transform.compute_log_determinant() == pytest.approx(log_evidence, abs=0.01)


@pytest.mark.parametrize("columns", [slice(None), slice(1, 3)])
def test_constrained_gradient_matches_jax_differentiation(columns):
    jax, xp = pytest.importorskip("jax"), load_backend("jax").xp
    reference = FACTOR[:5, :3]
    constraint = RotationConstraint(slice(2, 17), reference, free_to_rotate=True, columns=columns)
    whitening = BlockWhitening([(slice(6), RowScales(BLOCKS))], np.linspace(1, 2, SIZE))
    transform = Reparameterization(constraint, whitening, MEAN, np.ones(SIZE))
    evaluate = partial(transform.evaluate, NormalDensity())
    differentiate = jax.jit(jax.value_and_grad(evaluate, has_aux=True))
    (value, gradient), expected = differentiate(xp.asarray(FACTOR[0]))
    assert_allclose(gradient, expected)
    assert_allclose(np.hstack(evaluate(FACTOR[0])), np.hstack([value, expected]))
