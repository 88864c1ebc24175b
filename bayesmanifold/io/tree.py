"""A fit's `Result` as an ArviZ `DataTree`, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Index, Point
from bayesmanifold.data.labels import make_labels_unique
from bayesmanifold.io import keys
from bayesmanifold.io.datasets import convert_labels, encode_constant_data, encode_observed_data
from bayesmanifold.latent.parameterizations import Variables
from bayesmanifold.models.base import Model
from bayesmanifold.priors.declarations import Dims
from bayesmanifold.results.calibration import Calibration
from bayesmanifold.results.minibatches import MinibatchResult
from bayesmanifold.results.predictive import draw_groups
from bayesmanifold.results.result import PredictorFactory, Result

_SAMPLE_DIMS = ("chain", "draw")
# `az.summary` needs unique labels. The other groups keep the user's, which `load` reads.
_PARAMETER_GROUPS = (keys.POSTERIOR, "prior", "log_prior")
_DERIVED_DIMS = {
    "latent": (keys.ROW, "component"),
    **dict.fromkeys(DISTINCT_NAMES.values(), (keys.DISTINCT_ROW, "component")),
    "curve": ("point", keys.FEATURE),
    keys.VALUES: (keys.ROW, keys.FEATURE),
    keys.CLASS_SIGNS: (keys.ROW, keys.CLASS),
}


def build_tree(result: Result) -> xr.DataTree:
    """Data and per-row log-likelihoods are in the user's units, and the rest in the model's."""
    model, dataset = result.model, result.dataset
    derived = draw_groups(result)
    draws, dims = derived.arrays, model.dims | derived.dims
    if result.statistics:
        draws[keys.SAMPLE_STATS] = result.statistics
    groups: dict[str, Any] = {
        name: _attach_dims(dims, arrays, _SAMPLE_DIMS) for name, arrays in draws.items()
    }
    groups[keys.HISTORY] = _attach_dims(dims, result.history, (keys.ITERATION,))
    groups[keys.OBSERVED_DATA] = encode_observed_data(result.user_dataset)
    groups[keys.CONSTANT_DATA] = model.constants | encode_constant_data(dataset)
    if isinstance(result, MinibatchResult):
        groups[keys.CONSTANT_DATA][keys.FIRST_MINIBATCH] = (keys.MINIBATCH_ROW,), result.first
    if result.calibration:
        groups[keys.HELD_OUT] = _encode_calibration(result.calibration)

    coords = model.coords | {keys.ROW: dataset.row_labels}
    unique_coords = {dim: make_labels_unique(labels) for dim, labels in coords.items()}
    nodes = {
        name: _build_group(variables, unique_coords if name in _PARAMETER_GROUPS else coords)
        for name, variables in groups.items()
        if variables
    }
    for name, sample_coords in derived.sample_coords.items():
        nodes[name] = nodes[name].assign_coords(sample_coords)
    nodes[keys.POSTERIOR].attrs = {
        keys.INFERENCE: result.inference,
        keys.LOG_LIKELIHOOD: result.log_likelihood,
        keys.CONVERGED: int(result.is_converged),
        keys.ITERATION_COUNT: result.n_iter,
        keys.SAMPLING_TIME: result.sampling_time,
    }
    return xr.DataTree.from_dict(nodes)


def _attach_dims(dims: Dims, arrays: Point, leading_dims: tuple[str, ...]) -> Variables:
    dims = dims | _DERIVED_DIMS
    # A log-likelihood has the observed variable's name, without its last dimension.
    return {
        name: ((*leading_dims, *dims.get(name, ()))[: array.ndim], array)
        for name, array in arrays.items()
    }


def _build_group(variables: Mapping[str, Any], coords: Mapping[str, pd.Index]) -> xr.Dataset:
    group = xr.Dataset(variables)
    labels = {dim: coords.get(str(dim), pd.RangeIndex(size)) for dim, size in group.sizes.items()}
    return group.assign_coords({dim: (dim, convert_labels(index)) for dim, index in labels.items()})


def make_read_only_copy(tree: xr.DataTree) -> xr.DataTree:
    """Return a tree that shares the arrays, through which they cannot be modified."""

    def protect_group(group: xr.Dataset) -> xr.Dataset:
        group = group.copy()
        for variable in (group.variables[name] for name in group.data_vars):
            if isinstance(variable.data, np.ndarray):
                variable.data = variable.data.view()
                variable.data.setflags(write=False)
        return group

    return tree.map_over_datasets(protect_group)


def merge_added_groups(tree: xr.DataTree, user_tree: xr.DataTree) -> xr.DataTree:
    """Return the user's copy of the tree, with the groups that `load` reads as they were fitted."""
    merged = user_tree.copy()
    for name in keys.FIT_GROUPS:
        if name in tree:
            merged[name] = tree[name].copy()
    return merged


def read_result(tree: xr.DataTree, model: Model, factory: PredictorFactory) -> Result:
    """`model` covers the first minibatch only, if the fit had one."""
    posterior, attributes = _read_arrays(tree, keys.POSTERIOR), tree[keys.POSTERIOR].attrs
    rows = read_first_minibatch(tree)
    draws = {name: posterior[name] for name in model.dims}
    for name, dims in model.dims.items():
        if keys.ROW in dims:
            draws[name] = model.select_rows(
                draws[name] if rows is None else draws[name][..., rows, :]
            )
    result = Result(
        model,
        factory,
        attributes[keys.INFERENCE],
        draws,
        _read_arrays(tree, keys.HISTORY),
        int(attributes[keys.ITERATION_COUNT]),
        bool(attributes[keys.CONVERGED]),
        _read_arrays(tree, keys.SAMPLE_STATS) if attributes[keys.INFERENCE] == "nuts" else {},
        sampling_time=float(attributes[keys.SAMPLING_TIME]),
        calibration=_decode_calibration(tree) if keys.HELD_OUT in tree else None,
    )
    result.log_likelihood = float(attributes[keys.LOG_LIKELIHOOD])
    return result


def add_distinct_draws(tree: xr.DataTree, result: Result) -> None:
    """Complete a tree of format 1, which lacks the free variables of a model that merges rows."""
    model, posterior = result.model, tree[keys.POSTERIOR]
    if keys.DISTINCT_ROW not in posterior.dims and (
        draws := model.get_distinct_draws(result.draws)
    ):
        posterior.update(_build_group(_attach_dims(model.dims, draws, _SAMPLE_DIMS), model.coords))


def read_constants(tree: xr.DataTree) -> Point:
    return _read_arrays(tree, keys.CONSTANT_DATA) if keys.CONSTANT_DATA in tree else {}


def read_row_estimates(tree: xr.DataTree) -> Point:
    """Return a MAP fit's variables that have an entry for each row."""
    variables = tree[keys.POSTERIOR].data_vars.items()
    return {
        str(name): array.to_numpy()[0, 0] for name, array in variables if keys.ROW in array.dims
    }


def read_first_minibatch(tree: xr.DataTree) -> Index | None:
    return _read_indices(tree, keys.FIRST_MINIBATCH)


def read_inducing_clusters(tree: xr.DataTree) -> Index | None:
    """Return each row's cluster, if the inducing points were the clusters' means."""
    return _read_indices(tree, keys.INDUCING_CLUSTERS)


def read_inducing_count(tree: xr.DataTree) -> int | None:
    """Return the number of inducing points that the fit had, whatever "auto" now chooses."""
    if (clusters := read_inducing_clusters(tree)) is not None:
        return int(clusters.max()) + 1
    return tree[keys.POSTERIOR].sizes.get(keys.INDUCING_POINT)


def _read_indices(tree: xr.DataTree, name: str) -> Index | None:
    indices = read_constants(tree).get(name)
    return None if indices is None else indices.astype(np.intp)


def _read_arrays(tree: xr.DataTree, group: str) -> Point:
    return {str(name): array.to_numpy() for name, array in tree[group].data_vars.items()}


def _encode_calibration(calibration: Calibration) -> Variables:
    return {
        keys.HELD_OUT_ROWS: ((keys.HELD_OUT_ROW,), calibration.rows),
        keys.HELD_OUT_MEANS: ((keys.HELD_OUT_ROW, keys.CLASS), calibration.means),
        keys.CALIBRATION_WEIGHTS: ((keys.CALIBRATION_TERM,), calibration.weights),
        keys.EXTRA_VARIANCE: ((), calibration.extra_variance),
    }


def _decode_calibration(tree: xr.DataTree) -> Calibration:
    arrays = _read_arrays(tree, keys.HELD_OUT)
    return Calibration(
        rows=arrays[keys.HELD_OUT_ROWS].astype(np.intp),
        means=arrays[keys.HELD_OUT_MEANS],
        weights=arrays[keys.CALIBRATION_WEIGHTS],
        extra_variance=float(arrays[keys.EXTRA_VARIANCE]),
    )
