"""Log densities, gradients and point predictions against the record of release 0.2.0.

`reference/generate.py` describes the record, and `reference/evaluation.py` states the tolerances.
Nothing is refitted, because an optimizer's path differs between CPUs.
"""

import numpy as np
import pytest
from reference.evaluation import (
    CASE_ARCHIVE,
    CLOSED_FORM_TOLERANCE,
    DENSITY_TOLERANCE,
    assert_close,
    assert_outputs_match,
    compile_density,
    compute_predictions,
    load_fit,
    read_records,
)
from reference.generate import build_cases

import bayesmanifold as bm

CASES = sorted(build_cases())
DEFAULT_JAX_CASES = {"ppca_missing_map", "gplvm_sum_ard_sampled", "gplvm_inducing_missing_map"}
JAX_CASES = [
    pytest.param(case, marks=[pytest.mark.slow] * (case not in DEFAULT_JAX_CASES)) for case in CASES
]
# In the other cases `log_likelihood_` is not the model's observed term: it includes a variational
# bound's KL divergence, ignores blocks, or uses the smoother's curve and unnormalized weights.
LIKELIHOOD_CASES = [
    case
    for case in CASES
    if case.endswith("_map")
    and not case.startswith(("bayesian", "multiview", "curve", "surface"))
    and "blocks" not in case
]


@pytest.fixture(scope="module")
def load_case(tmp_path_factory):
    directory, cache = tmp_path_factory.mktemp("reference"), {}

    def load_cached_case(case):
        if case not in cache:
            record = read_records(CASE_ARCHIVE)[case]
            cache[case] = load_fit(case, record, directory), record
        return cache[case]

    return load_cached_case


def assert_density_matches(fit, record, backend):
    density, gradients = compile_density(fit.model_, backend)(record["parameters"])
    for name, expected in record["density"].items():
        assert_close(density[name], expected, DENSITY_TOLERANCE, name)
    for name, expected in record["gradients"].items():
        assert_close(gradients[name], expected, DENSITY_TOLERANCE, f"gradient of {name}")


@pytest.mark.parametrize("case", CASES)
def test_numpy_density_and_gradients_match_the_record(case, load_case):
    assert_density_matches(*load_case(case), "numpy")


@pytest.mark.parametrize("case", JAX_CASES)
def test_jax_density_and_gradients_match_the_record(case, load_case):
    assert_density_matches(*load_case(case), "jax")


@pytest.mark.parametrize("case", CASES)
def test_point_predictions_match_the_record(case, load_case):
    fit, record = load_case(case)
    assert_outputs_match(fit, compute_predictions(fit, record["inputs"]), record["outputs"])


@pytest.mark.parametrize("case", LIKELIHOOD_CASES)
def test_model_reproduces_the_recorded_log_likelihood(case, load_case):
    """`load` reads `log_likelihood_` from the file, so recompute it from `model_`."""
    fit, record = load_case(case)
    posterior = fit.idata_["posterior"]
    parameters = {name: np.asarray(posterior[name][0, 0]) for name in record["parameters"]}
    actual = compile_density(fit.model_, "numpy")(parameters)[0]["log_likelihood"]
    expected = record["outputs"]["log_likelihood_"]
    assert_close(actual, expected, CLOSED_FORM_TOLERANCE, "log_likelihood_")


def test_every_estimator_and_record_has_a_case():
    covered = {type(estimator).__name__ for estimator, _ in build_cases().values()}
    # Release 0.2.0 has no record of it; test_factor_analysis.py has independent references.
    covered.add("FactorAnalysis")
    assert covered == {name for name in bm.__all__ if hasattr(getattr(bm, name), "fit")}
    assert sorted(read_records(CASE_ARCHIVE)) == CASES
