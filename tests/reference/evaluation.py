"""Evaluate a fit through the public API only, for both the generator and the tests."""

import io
import lzma
from functools import cache
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.mode import Mode, get_mode

import bayesmanifold as bm

CASE_ARCHIVE = Path(__file__).parent / "cases.npz.xz"
SAVED_OUTPUT_ARCHIVE = Path(__file__).parent / "saved_outputs.npz.xz"
SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"

# Each tolerance is relative to the largest expected magnitude in its array, or to 1 if larger.
DENSITY_TOLERANCE = 1e-8
CLOSED_FORM_TOLERANCE = 1e-6
# These outputs depend on a stopping rule or on quadrature nodes.
ITERATIVE_TOLERANCE = 1e-2


def build_custom_kernel(n_components):
    lengthscale = pm.LogNormal("lengthscale", 0, 1, dims="component")
    return pm.HalfNormal("amplitude", 2) ** 2 * pm.gp.cov.Matern52(n_components, lengthscale)


@cache
def read_records(path):
    """Return {case: {group: {name: array}}} from an archive with keys "case/group/name"."""
    records = {}
    with np.load(io.BytesIO(lzma.decompress(path.read_bytes()))) as arrays:
        for key, array in arrays.items():
            case, group, name = key.split("/")
            records.setdefault(case, {}).setdefault(group, {})[name] = array
    return records


def load_fit(case, record, temporary_directory):
    path = Path(temporary_directory) / f"{case}.nc"
    path.write_bytes(record["fit"]["netcdf"].tobytes())
    return bm.load(path, **({"kernel": build_custom_kernel} if "custom_kernel" in case else {}))


def compile_density(model, backend):
    """Return a function of the constrained free variables, with no transforms or Jacobians.

    It returns the log density, the observed variables' part of it, and the gradients by name.
    """
    values = {variable: variable.type(name=variable.name) for variable in model.free_RVs}
    observed = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    terms = conditional_logp(values | observed)
    potentials = replace_rvs_by_values(model.potentials, rvs_to_values=values | observed)
    log_density = pt.add(*(term.sum() for term in [*terms.values(), *potentials]))
    log_likelihood = pt.add(*(terms[value].sum() for value in observed.values()))
    inputs = list(values.values())
    # JAX cannot raise, and warns of each assertion that it drops.
    mode = (
        get_mode("JAX").including("local_remove_all_assert")
        if backend == "jax"
        else Mode("py", "fast_compile")
    )
    outputs = [log_density, log_likelihood, *pytensor.grad(log_density, inputs)]
    function = pm.compile(inputs, outputs, mode=mode)
    names = [variable.name for variable in inputs]

    def evaluate_density(parameters):
        assert sorted(parameters) == sorted(names)
        total, likelihood, *gradients = map(np.asarray, function(**parameters))
        totals = {"log_density": total, "log_likelihood": likelihood}
        return totals, dict(zip(names, gradients, strict=True))

    return evaluate_density


def compute_predictions(fit, inputs):
    """Return the point predictions at `inputs["rows"]` and `inputs["latent"]`, by name."""
    rows = inputs["rows"]
    predictions = {
        "embedding_": fit.embedding_,
        "log_likelihood_": fit.log_likelihood_,
        "transform": fit.transform(rows),
    }
    if hasattr(fit, "inverse_transform"):
        means = fit.inverse_transform(inputs["latent"])
        means = list(means.values()) if isinstance(means, dict) else means
        predictions["inverse_transform"] = np.hstack(means) if isinstance(means, list) else means
    if hasattr(fit, "decision_function"):
        predictions["decision_function"] = fit.decision_function(rows)
    if "times" in inputs:
        side_inputs = {name: inputs[name] for name in ("times", "sequences")}
        predictions["transform_with_times"] = fit.transform(rows, **side_inputs)
    return {name: np.asarray(values) for name, values in predictions.items()}


def compute_saved_outputs(fit, inputs):
    """Return the point predictions, and each row's probabilities or log density."""
    outputs = compute_predictions(fit, inputs)
    for method in ("predict_proba", "score_samples"):
        if hasattr(fit, method):
            outputs[method] = getattr(fit, method)(inputs["rows"])
    return outputs


def get_tolerance(fit, output_name):
    closed_form_outputs = {"embedding_", "log_likelihood_", "inverse_transform"}
    if isinstance(fit, bm.PPCA | bm.DualPPCA | bm.LatentLinearGPLVM | bm.MultiKernelGPLVM):
        closed_form_outputs |= {"transform", "decision_function", "predict_proba"}
    if getattr(fit, "back_constraint", None):
        closed_form_outputs |= {"transform"}
    return CLOSED_FORM_TOLERANCE if output_name in closed_form_outputs else ITERATIVE_TOLERANCE


def assert_close(actual, expected, tolerance, name):
    assert np.isfinite(expected).all()
    bound = tolerance * max(1.0, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=name, strict=True)


def assert_outputs_match(fit, actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        assert_close(actual[name], values, get_tolerance(fit, name), name)
