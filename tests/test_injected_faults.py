"""Each test injects one fault, and requires the test that is aimed at that fault to fail.

The `inject_*` functions are the only code here that depends on the package's internals.
"""

import numpy as np
import pytest
import test_jax
import test_labels
import test_saved_outputs
import test_temporal_posterior
from pytensor.graph.traversal import ancestors

import bayesmanifold as bm
from bayesmanifold.inference.chain import ChainSampler
from bayesmanifold.latent.temporal import TemporalPrior

pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


def inject_numpy_fallback(monkeypatch, stage):
    """Ignore `backend` in every density, or only in those of the sampler or of the refits."""
    from bayesmanifold.backend.density import LogDensity

    initialize = LogDensity.__init__

    def initialize_with_fallback(self, model, like, *, jacobian, backend="numpy"):
        # A projection's refit has every row in its coordinates, but a shared flexibility.
        names = {variable.name for variable in ancestors(model.free_RVs)}
        is_refit = len(model.coords["row"]) < len(test_jax.X) or "flexibility" in names
        is_affected = {"all": True, "sampler": jacobian, "refits": is_refit}[stage]
        initialize(
            self, model, like, jacobian=jacobian, backend="numpy" if is_affected else backend
        )

    monkeypatch.setattr(LogDensity, "__init__", initialize_with_fallback)
    if stage != "refits":
        # JAX cannot trace a NumPy density, so the chains fall back with it.
        monkeypatch.setattr("bayesmanifold.inference.device_chains.DeviceSampler", ChainSampler)


def inject_missing_jacobian(monkeypatch):
    move = TemporalPrior.propose_move
    monkeypatch.setattr(TemporalPrior, "propose_move", lambda *arguments: 0 * move(*arguments))


def inject_uniform_probabilities(monkeypatch, estimator_class):
    def predict_uniform(self, X):
        return np.full((len(X), len(self.classes_)), 1 / len(self.classes_))

    monkeypatch.setattr(estimator_class, "predict_proba", predict_uniform)


def inject_decision_fault(monkeypatch, corrupt):
    load = bm.load

    def load_with_fault(path):
        fit = load(path)
        decision_function = fit.decision_function
        fit.decision_function = lambda X: corrupt(decision_function(X))
        return fit

    monkeypatch.setattr(bm, "load", load_with_fault)


@pytest.mark.parametrize(
    ("case", "stage"),
    [
        *((case, "all") for case in ("map", "advi", "nuts")),
        *(pytest.param(case, "sampler", marks=pytest.mark.slow) for case in ("advi", "nuts")),
        *(pytest.param(case, "refits", marks=pytest.mark.slow) for case in test_jax.LABEL_CASES),
    ],
)
def test_numpy_fallback_is_detected(case, stage, monkeypatch):
    inject_numpy_fallback(monkeypatch, stage)
    with pytest.raises(AssertionError, match="backend='jax' evaluated densities with numpy"):
        test_jax.test_only_the_requested_backend_runs(case, "jax", monkeypatch)


def test_missing_jacobian_is_detected_by_invariance(monkeypatch):
    inject_missing_jacobian(monkeypatch)
    with pytest.raises(AssertionError, match="is biased"):
        test_temporal_posterior.test_move_leaves_a_standard_normal_invariant()


@pytest.mark.slow
def test_missing_jacobian_is_detected_by_importance_sampling(monkeypatch):
    inject_missing_jacobian(monkeypatch)
    with pytest.raises(AssertionError, match="is biased"):
        test_temporal_posterior.test_temporal_posterior_matches_importance_sampling()


@pytest.mark.parametrize("estimator_class", test_labels.MODELS)
def test_uniform_probabilities_are_detected(estimator_class, monkeypatch, request):
    fit = estimator_class().fit(test_labels.X, test_labels.Y)
    arguments = fit, 0, 600, "Brier score", request
    test_labels.test_probabilities_approach_the_bayes_posterior(*arguments)
    inject_uniform_probabilities(monkeypatch, estimator_class)
    with pytest.raises(AssertionError, match="excess Brier score"):
        test_labels.test_probabilities_approach_the_bayes_posterior(*arguments)


@pytest.mark.parametrize(
    "name", ["discriminative_map", "supervised_map", "latent_linear_map", "multi_kernel_map"]
)
@pytest.mark.parametrize(
    "corrupt",
    [np.negative, np.flipud, lambda values: -values[::-1]],
    ids=["negated", "reversed", "both"],
)
def test_corrupt_decision_function_is_detected(name, corrupt, monkeypatch):
    inject_decision_fault(monkeypatch, corrupt)
    with pytest.raises(AssertionError, match="decision_function"):
        test_saved_outputs.test_saved_file_reproduces_its_outputs(name)
