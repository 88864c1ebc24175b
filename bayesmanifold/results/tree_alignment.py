"""Align the draws of any PyMC model, whose symmetries are found numerically."""

import warnings
from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr

from bayesmanifold.backend.density import DISTINCT_NAMES, LogDensity, get_point_key
from bayesmanifold.backend.linalg import Point
from bayesmanifold.geometry.symmetry import INDUCING_VARIABLE, Symmetry, detect_symmetry
from bayesmanifold.models.problem import Orientation
from bayesmanifold.results.alignment import remove_symmetry
from bayesmanifold.results.draw_functions import compute_deterministics

_DEFAULT_NAMES = (
    "latent",
    DISTINCT_NAMES["latent"],
    "loadings",
    "projection",
    "bias",
    INDUCING_VARIABLE,
)


def align_draws(
    idata: xr.DataTree, model: pm.Model | None = None, var_names: str | Sequence[str] | None = None
) -> xr.DataTree:
    """Remove the rotations, sign flips and permutations of the components from posterior draws.

    Only transformations that leave the model's log density unchanged are used, and all chains
    are matched to one target, so R-hat still shows chains that disagree.

    Parameters
    ----------
    idata : xarray.DataTree
        From `pymc.sample`, or any tree whose `posterior` has the model's free variables.
    model : pymc.Model, optional
        By default, that of the enclosing `with` block.
    var_names : str or sequence of str, optional
        The free variables that are transformed together, along their last axis. The first is a
        matrix, whose draws are matched. By default, those named `latent`, `loadings`,
        `projection`, `bias` and `inducing`. Any other variable whose last dimension has the same
        name as the first's, such as ARD lengthscales, is permuted with the components.

    Returns
    -------
    xarray.DataTree
        A copy, with the aligned draws and recomputed deterministics in `posterior`.

    Warns
    -----
    UserWarning
        If the model has no such symmetry in `var_names`, so that no draw changes.
    """
    model, posterior = pm.modelcontext(model), idata["posterior"].to_dataset()
    names = _read_names(model, var_names)
    posterior = posterior.transpose("chain", "draw", ...)
    keys = {variable.name: get_point_key(variable.name) for variable in model.free_RVs}
    if missing := [name for name in keys if name not in posterior]:
        raise ValueError(f"idata's posterior lacks the model's free variables {missing}.")
    draws = {key: posterior[name].to_numpy() for name, key in keys.items()}
    symmetry = _find_symmetry(model, names, draws)
    if not (symmetry.signs or symmetry.order):
        warnings.warn(
            f"No rotation, sign flip or permutation of {names} leaves the model's density "
            "unchanged, so no draw was transformed. List in var_names every variable that must "
            "be transformed with the first.",
            stacklevel=2,
        )
        return idata.copy()
    draws = remove_symmetry(symmetry, Orientation(symmetry.variable, None), draws)
    deterministics = [v.name for v in model.deterministics if v.name in posterior]
    arrays = {name: draws[key] for name, key in keys.items()}
    arrays |= compute_deterministics(model, deterministics, draws)
    aligned = idata.copy()
    aligned["posterior"] = posterior.assign(
        {name: posterior[name].copy(data=values) for name, values in arrays.items()}
    )
    return aligned


def _read_names(model: pm.Model, var_names: str | Sequence[str] | None) -> list[str]:
    free_names = [variable.name for variable in model.free_RVs]
    if var_names is None:
        var_names = [name for name in _DEFAULT_NAMES if name in free_names]
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if not names or not set(names) <= set(free_names):
        raise ValueError(f"var_names must name free variables, among {free_names}; got {names}.")
    return names


def _find_symmetry(model: pm.Model, names: list[str], draws: Point) -> Symmetry:
    point = {key: np.asarray(values[0, -1]) for key, values in draws.items()}
    variable, *coupled = map(get_point_key, names)
    shapes = [point[key].shape for key in (variable, *coupled)]
    if len(shapes[0]) != 2 or any(shape[-1:] != shapes[0][-1:] for shape in shapes):
        raise ValueError(
            f"var_names must start with a matrix, and all must have the components on their last "
            f"axis; {names} have shapes {shapes}."
        )
    last_dims = {name: dims[-1] for name, dims in model.named_vars_to_dims.items() if dims}
    component_dim = last_dims.get(names[0])
    by_component = tuple(
        name
        for name in (free.name for free in model.free_RVs)
        if component_dim and name not in names and last_dims.get(name) == component_dim
    )
    density = LogDensity(model, point, jacobian=False)
    return detect_symmetry(density, variable, by_component, point, tuple(coupled))
