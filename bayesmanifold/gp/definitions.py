"""A model's kernel and its parameters: named kernels, or a function that returns a PyMC one."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.graphs import NumpyFunction
from bayesmanifold.backend.linalg import Array, Mask, Point
from bayesmanifold.backend.precision import use_float64
from bayesmanifold.gp.kernels import Kernel, KernelSpec, KernelSum

type KernelFunction = Callable[[int], pm.gp.cov.BaseCovariance]
type KernelChoice = str | Sequence[str] | KernelFunction
type SymbolicKernel = KernelSpec | pm.gp.cov.BaseCovariance
type Tensors = dict[str, TensorVariable]
#: Adds a positive variable, given its name and its typical value. That value is None for
#: `amplitude` and `lengthscale`, whose scales follow from the data and the latent prior.
type DeclareParameter = Callable[[str, float | None], TensorVariable]

_DIFFERENCE_STEP = 1e-4
_SECOND_DIFFERENCE_STEP = 0.01


class KernelDefinition(ABC):
    """A kernel whose parameters are not fixed yet.

    Attributes
    ----------
    dims, coords
        The dimensions of each parameter, and their labels.
    spec
        The built-in kernel, or None for a PyMC one, whose function declares its own priors.
    is_scale_invariant
        Whether its parameters can absorb a rescaling of the coordinates: of all, or by component.
    has_standard_symmetry
        Whether it is invariant to rotations or, under ARD, to signs and permutations.
    """

    n_components: int
    dims: dict[str, tuple[str, ...]]
    coords: dict[str, pd.Index]
    spec: KernelSpec | None = None
    is_scale_invariant: Mask | bool = True
    has_standard_symmetry = False

    @abstractmethod
    def declare_parameters(self, declare: DeclareParameter) -> tuple[SymbolicKernel, Tensors]:
        """Add the parameters to the current model, and return the likelihood's arguments."""

    @abstractmethod
    def bind_parameters(self, point: Point, bias: float = 0.0) -> Kernel:
        """`bias` is added to every covariance."""

    @abstractmethod
    def get_initial_point(self, amplitude: float, lengthscale: Array) -> Point: ...

    @abstractmethod
    def compute_gradient_variance(
        self, kernel: SymbolicKernel, parameters: Tensors
    ) -> TensorVariable:
        """Return the prior variance of the function's derivative: (1,), or (Q,) by component."""

    def compute_min_lengthscale(self, point: Point) -> Array:
        """Return the shortest lengthscale: (1,), or (Q,) by component."""
        return np.ones(1)


class BuiltinKernelDefinition(KernelDefinition):
    """A sum of products of registered kernels."""

    spec: KernelSpec

    def __init__(self, spec: KernelSpec, n_components: int) -> None:
        self.spec, self.n_components = spec, n_components
        factors = spec.factors
        self._masks = [factor.get_mask(n_components) for factor in factors]
        self._typical_values = dict(
            ChainMap(*(factor.kernel.shape_parameters for factor in factors))
        )
        self.is_scale_invariant = np.ones(n_components, bool)
        for factor in factors:
            self.is_scale_invariant &= factor.kernel.is_scale_invariant | np.equal(
                factor.get_mask(n_components), 0
            )
        has_active_dims = any(factor.active_dims for factor in factors)
        self.has_standard_symmetry = bool(np.all(self.is_scale_invariant)) and not has_active_dims
        self.dims, self.coords = {}, {}
        term_labels = _label_duplicates(spec.names)
        factor_labels = _label_duplicates("*".join(spec.names).split("*"))
        for name, indices in spec.owners.items():
            self.dims[name] = ("component",) if spec.ard and name == "lengthscale" else ()
            if spec.is_composite:
                labels = term_labels if name == "amplitude" else factor_labels[indices]
                dim = "kernel" if labels.equals(term_labels) else f"{name}_kernel"
                self.dims[name], self.coords[dim] = (dim, *self.dims[name]), labels

    def bind_parameters(self, point: Point, bias: float = 0.0) -> Kernel:
        return KernelSum(_add_spec_bias(self.spec, bias), point)

    def declare_parameters(self, declare: DeclareParameter) -> tuple[SymbolicKernel, Tensors]:
        return self.spec, {
            name: declare(name, self._typical_values.get(name)) for name in self.dims
        }

    def compute_gradient_variance(
        self, kernel: SymbolicKernel, parameters: Tensors
    ) -> TensorVariable:
        """In a product, the other factors are taken to have unit variance."""
        total, terms = 0.0, self.spec.split_parameters(parameters)
        for factor, mask, (_, values) in zip(self.spec.factors, self._masks, terms, strict=True):
            amplitude = parameters["amplitude"].reshape((-1,))[factor.term_index]
            shape = factor.kernel.shape_parameters.values()
            curvature = factor.kernel.compute_profile(np.zeros(1), *shape)[1].item()
            total += mask * curvature * (amplitude / values.get("lengthscale", np.ones(1))) ** 2
        return total

    def compute_min_lengthscale(self, point: Point) -> Array:
        if not (indices := self.spec.owners.get("lengthscale")):
            return np.ones(1)
        lengthscales = point["lengthscale"].reshape(len(indices), -1)
        if self.spec.ard:
            # An inactive component's lengthscale has no effect, so it must not be the minimum.
            masks = [np.broadcast_to(mask, self.n_components) for mask in self._masks]
            lengthscales = np.where(masks, lengthscales, lengthscales.max())
        return lengthscales.min(axis=0)

    def get_initial_point(self, amplitude: float, lengthscale: Array) -> Point:
        """Divide the variance among the terms. Unequal lengthscales break their symmetry."""
        term_indices = np.array([factor.term_index for factor in self.spec.factors])
        values = self._typical_values | {"amplitude": amplitude / np.sqrt(len(self.spec.names))}
        by_factor = {name: np.full(len(term_indices), value) for name, value in values.items()}
        by_factor["lengthscale"] = np.multiply.outer(2.0**term_indices, lengthscale)
        return {
            name: np.asarray(by_factor[name][indices if self.spec.is_composite else 0])
            for name, indices in self.spec.owners.items()
        }


def _label_duplicates(names: Sequence[str]) -> pd.Index:
    return pd.Index([name + f"_{i}" * (names.count(name) > 1) for i, name in enumerate(names)])


class CustomKernelDefinition(KernelDefinition):
    """A function from the number of components to a `pm.gp.cov` kernel, with its own variables."""

    @use_float64()
    def __init__(self, function: KernelFunction, n_components: int) -> None:
        self.function, self.n_components = function, n_components
        model = self._build_model()[0]
        self._initial_point: Point = {}
        if model.free_RVs:
            values = make_initial_point_expression(
                free_rvs=model.free_RVs,
                rvs_to_transforms=model.rvs_to_transforms,
                initval_strategies=model.rvs_to_initial_values,
            )
            names = [variable.name for variable in model.free_RVs]
            self._initial_point = dict(zip(names, NumpyFunction([], values)(), strict=True))
        self.dims, self.coords = {}, {}
        for name, value in self._initial_point.items():
            unnamed = [f"{name}_dim_{axis}" for axis in range(value.ndim)]
            self.dims[name] = tuple(model.named_vars_to_dims.get(name, unnamed))
            self.coords |= dict(zip(self.dims[name], map(pd.RangeIndex, value.shape), strict=True))

    def _build_model(self) -> tuple[pm.Model, pm.gp.cov.BaseCovariance]:
        with pm.Model(coords={"component": range(self.n_components)}, model=None) as model:
            covariance = self.function(self.n_components)
        if not isinstance(covariance, pm.gp.cov.BaseCovariance):
            raise ValueError(f"kernel must return a pm.gp.cov kernel; got {covariance!r}.")
        return model, covariance

    @cached_property
    @use_float64()
    def functions(self) -> list[NumpyFunction]:
        """The cross-covariance, the covariance and its diagonal."""
        model, covariance = self._build_model()
        left, right = (pt.dmatrix(shape=(None, self.n_components)) for _ in range(2))
        replacements = {variable: variable.type() for variable in model.free_RVs}
        return [
            NumpyFunction(
                [left, right, *replacements.values()],
                graph_replace([graph], replacements, strict=False),
            )
            for graph in (covariance(left, right), covariance(left), covariance(left, diag=True))
        ]

    def bind_parameters(self, point: Point, bias: float = 0.0) -> Kernel:
        return _CustomKernel(self, [np.asarray(point[name]) for name in self.dims], bias)

    def get_initial_point(self, amplitude: float, lengthscale: Array) -> Point:
        return dict(self._initial_point)

    def declare_parameters(self, declare: DeclareParameter) -> tuple[SymbolicKernel, Tensors]:
        return self.function(self.n_components), {}

    def compute_gradient_variance(
        self, kernel: pm.gp.cov.BaseCovariance, parameters: Tensors
    ) -> TensorVariable:
        covariance = kernel(
            _SECOND_DIFFERENCE_STEP * np.eye(self.n_components + 1, self.n_components, -1)
        )
        differences = covariance[0, 0] + pt.diag(covariance)[1:] - 2 * covariance[0, 1:]
        return pt.specify_shape(differences, self.n_components) / _SECOND_DIFFERENCE_STEP**2

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "functions"}


class _CustomKernel:
    """Derivatives only guide a search, so central differences are accurate enough."""

    def __init__(
        self, definition: CustomKernelDefinition, values: list[Array], bias: float
    ) -> None:
        self.definition, self.values, self.bias = definition, values, bias
        self.steps = _DIFFERENCE_STEP * np.eye(definition.n_components)

    def __call__(self, left: Array, right: Array) -> Array:
        return self.definition.functions[0](left, right, *self.values)[0] + self.bias

    def compute_lower_triangle(self, points: Array) -> Array:
        return np.add(
            self.definition.functions[1](points, points, *self.values)[0], self.bias, order="F"
        )

    def _differentiate(self, function: Callable[[Array], Array], points: Array) -> Array:
        changes = [function(points + step) - function(points - step) for step in self.steps]
        return np.array(changes) / (2 * _DIFFERENCE_STEP)

    def compute_diagonal(self, points: Array) -> tuple[Array, Array]:
        def compute_variances(points: Array) -> Array:
            return self.definition.functions[2](points, points, *self.values)[0] + self.bias

        return compute_variances(points), self._differentiate(compute_variances, points).T

    def compute_derivatives(self, left: Array, right: Array) -> Array:
        return self._differentiate(lambda points: self(points, right), left)


@lru_cache
def _add_spec_bias(spec: KernelSpec, bias: float) -> KernelSpec:
    """A new specification would parse its terms again."""
    return replace(spec, bias=bias)


def add_bias(kernel: SymbolicKernel, bias: float) -> SymbolicKernel:
    if isinstance(kernel, KernelSpec):
        return _add_spec_bias(kernel, bias)
    return kernel + pm.gp.cov.Constant(bias) if bias else kernel


def parse_kernel(kernel: KernelChoice, ard: bool, n_components: int) -> KernelDefinition:
    if isinstance(kernel, pm.gp.cov.BaseCovariance):
        raise ValueError("kernel takes a function, such as lambda q: pm.gp.cov.Matern52(q, ls=1).")
    if not callable(kernel):
        return BuiltinKernelDefinition(KernelSpec.parse(kernel, ard), n_components)
    if ard:
        raise ValueError("ard applies to named kernels; give a custom kernel a lengthscale vector.")
    return CustomKernelDefinition(kernel, n_components)
