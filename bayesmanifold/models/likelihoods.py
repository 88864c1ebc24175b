"""The likelihoods as observed variables, for any `with pm.Model():` block.

`observed` is any container that an estimator takes, or `pm.Data`.
Missing values are integrated out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.data import read_training_dataset
from bayesmanifold.gp.kernels import KernelSpec
from bayesmanifold.models.observed import Observed, observe_dual_ppca, observe_gp, observe_ppca

_PYTHON_MODE = Mode("py", "fast_compile")


def ppca_likelihood(
    name: str, *, loadings: Any, mu: Any, noise_sd: Any, observed: Any, dims: Any = None
) -> TensorVariable:
    """Observe rows drawn from N(mu, loadings @ loadings.T + noise_sd² I), with a term for each.

    Parameters
    ----------
    loadings : tensor of shape (n_features, n_components)
    mu : scalar, or tensor of shape (n_features,)
    noise_sd : scalar
    """
    data, (_, feature_count) = _read_observed(name, observed, dims)
    loadings = _check_shape("loadings", loadings, (feature_count, None))
    mu = _check_shape("mu", mu, (), (1,), (feature_count,)) + np.zeros(feature_count)
    return observe_ppca(data, loadings, mu, _check_scalar("noise_sd", noise_sd))


def dual_likelihood(
    name: str, *, latent: Any, amplitude: Any, noise_sd: Any, observed: Any, dims: Any = None
) -> TensorVariable:
    """Observe columns drawn from N(their mean, amplitude² latent @ latent.T + noise_sd² I).

    This is `gp_likelihood` with a linear kernel, at a cost linear in the rows. Rows are dependent,
    so the log density is one term.

    Parameters
    ----------
    latent : tensor of shape (n_rows, n_components)
    amplitude : scalar, or tensor of shape (n_components,)
    noise_sd : scalar
    """
    data, (row_count, _) = _read_observed(name, observed, dims)
    latent = _check_shape("latent", latent, (row_count, None))
    amplitude = _check_shape("amplitude", amplitude, (), (1,), _evaluate_shape(latent)[1:])
    return observe_dual_ppca(data, amplitude * latent, _check_scalar("noise_sd", noise_sd))


def gp_likelihood(
    name: str,
    *,
    latent: Any,
    noise_sd: Any,
    observed: Any,
    kernel: str | Sequence[str] | pm.gp.cov.BaseCovariance = "rbf",
    mean: Array | None = None,
    blocks: Sequence[Index] | None = None,
    inducing: Any = None,
    dims: Any = None,
    **parameters: Any,
) -> TensorVariable:
    """Observe columns drawn from a Gaussian process over `latent`, plus noise.

    Rows are dependent, so the log density is one term.

    Parameters
    ----------
    latent : tensor of shape (n_rows, n_components)
    noise_sd : scalar, or tensor of shape (n_features,)
    kernel
        A name or sum of names, as for `GPLVM`, or a `pm.gp.cov` kernel, which is slower.
    mean : scalar, or array of shape (n_features,), optional
        The columns' fixed means; by default the observed ones.
    blocks
        A partition of the rows into groups that are taken as independent, which is far cheaper.
    inducing : tensor of shape (n_inducing, n_components), optional
        The likelihood is then Titsias's collapsed bound.
    **parameters
        The kernel's `amplitude`, `lengthscale` and `rq_shape`. In a sum, each has a leading
        axis over the terms that use it. A last axis over components makes `lengthscale` ARD.
    """
    data, (row_count, feature_count) = _read_observed(name, observed, dims)
    if blocks and not np.array_equal(np.sort(np.concatenate(blocks)), range(row_count)):
        raise ValueError("blocks must hold each row's index once.")
    if blocks and inducing is not None:
        raise ValueError("blocks cannot be combined with inducing; pass one of them.")
    if isinstance(mean, TensorVariable):
        raise ValueError("mean must hold fixed numbers; got a PyTensor variable.")
    if mean is not None:
        _check_shape("mean", np.asarray(mean, float), (), (feature_count,))
        data = replace(data, mean=np.asarray(mean, float) + np.zeros(feature_count))
    latent = _check_shape("latent", latent, (row_count, None))
    rank = _evaluate_shape(latent)[1]
    if inducing is not None:
        inducing = _check_shape("inducing", inducing, (None, rank))
    if not isinstance(kernel, pm.gp.cov.BaseCovariance):
        kernel, parameters = _read_kernel(kernel, parameters, rank)
    elif parameters:
        raise ValueError(f"This kernel takes []; got {list(parameters)}.")
    noise_sd = _check_shape("noise_sd", noise_sd, (), (1,), (feature_count,)).squeeze()
    return observe_gp(data, kernel, latent, noise_sd, inducing, blocks, **parameters)


def _read_observed(name: str, observed: Any, dims: Any) -> tuple[Observed, tuple[int, int]]:
    """Validate the current values, and return the variable with their shape."""
    if isinstance(observed, TensorVariable):
        shape = read_training_dataset(observed.eval(mode=_PYTHON_MODE)).shape
        return Observed(name, observed, dims), shape
    dataset = read_training_dataset(observed)
    return Observed(name, dataset.values, dims, dataset.mean), dataset.shape


def _read_kernel(
    kernel: str | Sequence[str], parameters: dict[str, Any], rank: int
) -> tuple[KernelSpec, dict[str, TensorVariable]]:
    spec = KernelSpec.parse(kernel, ard=False)
    lengthscale = pt.as_tensor(parameters.get("lengthscale", 1.0))
    spec = KernelSpec(spec.names, ard=lengthscale.ndim > spec.is_composite)
    if set(parameters) != set(spec.owners):
        raise ValueError(f"This kernel takes {list(spec.owners)}; got {list(parameters)}.")
    checked = {}
    for name, terms in spec.owners.items():
        shape = (len(terms),) * spec.is_composite
        if spec.ard and name == "lengthscale":
            checked[name] = _check_shape(name, parameters[name], (*shape, rank), (*shape, 1))
            checked[name] += np.zeros(rank)
        else:
            single = [(), (1,)] if len(terms) == 1 else [shape]
            checked[name] = _check_shape(name, parameters[name], *single)
    return spec, checked


def _evaluate_shape(tensor: TensorVariable) -> tuple[int, ...]:
    if None not in tensor.type.shape:
        return tensor.type.shape
    # Shape inference avoids a draw, which a flat prior does not have.
    return tuple(
        tensor.shape.eval(mode=_PYTHON_MODE.including("ShapeOpt", "canonicalize")).tolist()
    )


def _check_shape(name: str, value: Any, *shapes: tuple[int | None, ...]) -> TensorVariable:
    """Return `value` as a tensor, if it has one of the `shapes`. None matches any length."""
    tensor = pt.as_tensor(np.asarray(value, float) if hasattr(value, "to_numpy") else value)
    actual = _evaluate_shape(tensor)
    for shape in shapes:
        pairs = zip(shape, actual, strict=False)
        if len(shape) == len(actual) and all(size in (None, length) for size, length in pairs):
            # An axis broadcasts only if its length is statically 1.
            return pt.specify_shape(tensor, [1 if size == 1 else None for size in shape])
    expected = " or ".join(str(shape).replace("None", "any") for shape in dict.fromkeys(shapes))
    raise ValueError(f"{name} must have shape {expected}; got {actual}.")


def _check_scalar(name: str, value: Any) -> TensorVariable:
    return _check_shape(name, value, (), (1,)).squeeze()
