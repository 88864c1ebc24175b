"""The groups that a fit's tree derives from the sampler's draws."""

from dataclasses import dataclass, field

import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode

from bayesmanifold.backend.linalg import Array, Index, Point, select_blas_threads
from bayesmanifold.backend.precision import use_float64
from bayesmanifold.data import Dataset
from bayesmanifold.models.base import Model
from bayesmanifold.priors.declarations import Dims
from bayesmanifold.results import draw_functions
from bayesmanifold.results.result import Result

#: The most values in draws of latent coordinates that the model has no variable for: 400 MB.
MAX_ROW_VALUES = 50_000_000
_MIN_PREDICTIVE_DRAWS, _MAX_PREDICTIVE_DRAWS, _MAX_PREDICTIVE_ENTRIES = 4, 100, 2_000_000
# LOO-PIT reweights the replicates, so a model with a term for each row gets more of them.
_MAX_LOO_PREDICTIVE_ENTRIES = 5_000_000
_OBSERVED_NAMES = ("X", "Y")


@dataclass
class DrawGroups:
    """Arrays of shape (chain, draw, ...), by ArviZ's group.

    Attributes
    ----------
    dims
        The other dimensions of a custom kernel's deterministics.
    sample_coords
        For each thinned group, the posterior's chains and draws that it has.
    """

    arrays: dict[str, Point]
    dims: Dims = field(default_factory=dict)
    sample_coords: dict[str, dict[str, Index]] = field(default_factory=dict)


@use_float64()
def draw_groups(result: Result) -> DrawGroups:
    model, posterior = result.model, result.expand_draws()
    groups = DrawGroups({"posterior": posterior})
    with select_blas_threads(model.dataset.shape[0]):
        if result.inference == "map":
            posterior["latent"] = result.embedding[None, None]
            if not model.has_custom_kernel:
                return groups  # Building the PyMC model would load out-of-core data.
        pymc_model = model.build_model()
        groups.dims = _find_kernel_deterministics(pymc_model)
        posterior |= draw_functions.compute_deterministics(pymc_model, groups.dims, result.draws)
        if result.inference != "map":
            rng = np.random.default_rng(result.seed)
            _add_log_densities(groups, result, pymc_model, rng)
            _add_predictive_groups(groups, result, pymc_model, rng)
            _restore_units(groups.arrays, model.dataset)
    return groups


def _find_kernel_deterministics(model: pm.Model) -> Dims:
    """Return the dimensions of each deterministic that the package did not declare itself."""
    dims = {}
    for variable in model.deterministics:
        if (name := variable.name) not in ("latent", "latent_sd", *_OBSERVED_NAMES):
            declared = model.named_vars_to_dims.get(name, (None,) * variable.ndim)
            dims[name] = tuple(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(declared))
    return dims


def _add_log_densities(
    groups: DrawGroups, result: Result, pymc_model: pm.Model, rng: np.random.Generator
) -> None:
    """Also add the coordinates that the model integrates out, which come with the row terms."""
    model, arrays, row_terms = result.model, groups.arrays, None
    value_count = np.prod(result.shape) * model.dataset.shape[0] * model.n_components
    if "latent" not in result.draws and model.has_latent_draws and value_count <= MAX_ROW_VALUES:
        arrays["posterior"]["latent"], row_terms = _draw_latent(result, rng)
    if row_terms is None:
        log_joint = result.statistics.get("lp")
        total = draw_functions.compute_total_log_likelihood(pymc_model, result.draws, log_joint)
        # `az.psense` sums the group. Given two variables `az.loo` raises, where it would
        # otherwise take the total for one observation.
        arrays["log_likelihood"] = {"total": total, "no_pointwise_terms": np.zeros(total.shape)}
    else:
        arrays["log_likelihood"] = {"X": row_terms}
    names = model.hyperparameter_names
    arrays["log_prior"] = draw_functions.compute_log_priors(pymc_model, names, result.draws)


def _add_predictive_groups(
    groups: DrawGroups, result: Result, pymc_model: pm.Model, rng: np.random.Generator
) -> None:
    arrays, entry_count = groups.arrays, result.model.dataset.values.size
    affordable = _MAX_PREDICTIVE_ENTRIES // entry_count
    count = replicate_count = int(np.clip(affordable, _MIN_PREDICTIVE_DRAWS, _MAX_PREDICTIVE_DRAWS))
    if "X" in arrays["log_likelihood"]:
        replicate_count = max(count, _MAX_LOO_PREDICTIVE_ENTRIES // entry_count)
    chains, draws = result.select_indices(replicate_count)
    groups.sample_coords["posterior_predictive"] = {"chain": chains, "draw": draws}
    arrays["posterior_predictive"] = _draw_replicates(result, chains, draws, rng)
    prior = _draw_prior(result.model, pymc_model, list(groups.dims), count, rng)
    arrays["prior_predictive"] = {
        name: prior.pop(name) for name in _OBSERVED_NAMES if name in prior
    }
    arrays["prior"] = prior


def _restore_units(groups: dict[str, Point], dataset: Dataset) -> None:
    if not (scaling := dataset.scaling):
        return
    for arrays in groups["posterior_predictive"], groups["prior_predictive"]:
        if "X" in arrays:
            arrays["X"] = scaling.restore_values(arrays["X"])
    if "X" in groups["log_likelihood"]:
        groups["log_likelihood"]["X"] += scaling.compute_log_jacobians(dataset.values)


def _draw_latent(result: Result, rng: np.random.Generator) -> tuple[Array, Array | None]:
    """Return each row's latent coordinates, and its log-likelihood if rows are independent."""
    log_likelihood = np.empty((*result.shape, result.model.dataset.shape[0]))
    latent = np.empty((*log_likelihood.shape, result.model.n_components))
    for draw in np.ndindex(result.shape):
        latent[draw], terms = result.factory.sample_latent(result, result.get_draw(*draw), rng)
        log_likelihood[draw] = terms
    return latent, None if terms is None else log_likelihood


def _draw_replicates(
    result: Result, chains: Index, draws: Index, rng: np.random.Generator
) -> Point:
    replicates = [
        [
            result.factory.sample_replicate(result, result.get_draw(chain, draw), rng)
            for draw in draws
        ]
        for chain in chains
    ]
    return {
        name: np.array([[replicate[name] for replicate in chain] for chain in replicates])
        for name in replicates[0][0]
    }


def _draw_prior(
    model: Model,
    pymc_model: pm.Model,
    deterministics: list[str],
    count: int,
    rng: np.random.Generator,
) -> Point:
    """Return nothing if a prior is improper, or has a term that cannot be sampled."""
    row_count, names = model.dataset.shape[0], [*model.dims, *deterministics]
    names += [n for n in ("latent", *_OBSERVED_NAMES) if n in pymc_model.named_vars.keys() - names]
    # Each data matrix of a GP model costs a factorization.
    count = max(2, count * 300 // max(300, row_count * ("loadings" not in names)))
    variables = [pymc_model[name] for name in names]
    try:
        values = pm.draw(variables, count, random_seed=rng, mode=Mode("py", "fast_compile"))
    except NotImplementedError:
        return {}
    return {name: array[None] for name, array in zip(names, values, strict=True)}
