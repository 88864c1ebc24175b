"""Sums of products of base kernels: covariances, derivatives and vector-Jacobian products."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, reduce
from math import prod
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from bayesmanifold.backend.arrays import Backend, get_backend
from bayesmanifold.backend.linalg import Array
from bayesmanifold.gp.kernel_spec import FactorSpec, KernelSpec

#: A matrix's rows and columns.
type Tile = tuple[slice, slice]
#: The results of `BaseKernel.compute_profile`, for each factor of a term.
type Profiles = list[tuple[Array, ...]]
#: For each parameter, and for "points", the gradients from each term or factor in turn.
type Gradients = dict[str, list[Array]]

_TILE_ENTRIES = 24_000
_MAX_CACHED_ROWS = 600
_UNIT_LENGTHSCALE = np.ones(1)


class Kernel(Protocol):
    """A covariance function with its parameters fixed."""

    def __call__(self, left: Array, right: Array) -> Array:
        """Return the covariances between two sets of points, (n, m)."""

    def compute_diagonal(self, points: Array) -> tuple[Array, Array]:
        """Return each point's variance, (n,), and the gradient of that variance, (n, Q)."""

    def compute_derivatives(self, left: Array, right: Array) -> Array:
        """Return the covariances' derivatives in the left point's components, (Q, n, m)."""

    def compute_lower_triangle(self, points: Array) -> Array:
        """Return a Fortran-ordered matrix whose lower triangle is the points' covariance."""


@lru_cache
def _list_tiles(backend: Backend, height: int, width: int, n_components: int) -> list[Tile]:
    """Cover a matrix with tiles. A product over many components is faster on tall ones."""
    max_entries = max(_TILE_ENTRIES, max(16, n_components) * width)
    return [
        (rows, columns)
        for rows in backend.split_rows(height, width, max_entries)
        for columns in backend.split_rows(width, rows.stop - rows.start, 2 * _TILE_ENTRIES)
    ]


def _multiply_other_factors(weights: Array, profiles: Profiles, index: int) -> Array:
    """Apply the product rule: multiply `weights` by the value of every factor but one."""
    return prod((profile[0] for i, profile in enumerate(profiles) if i != index), start=weights)


class _Factor:
    """A base kernel with its parameters fixed. Inactive components have features of zero."""

    def __init__(self, spec: FactorSpec, parameters: Mapping[str, Array], backend: Backend) -> None:
        self.spec, self.kernel, self.parameters = spec, spec.kernel, parameters
        self.backend = backend
        self.lengthscale = parameters.get("lengthscale", _UNIT_LENGTHSCALE)
        self.shape = [parameters[name][0] for name in self.kernel.shape_parameters]

    def get_scale(self, points: Array) -> Array:
        return self.spec.get_mask(points.shape[1]) / self.lengthscale

    def compute_operand(self, points: Array, *, is_left: bool = False) -> Array:
        """Return rows such that a left row times a right row is the profile's argument."""
        xp, scale = self.backend.xp, self.get_scale(points)
        features = [feature * scale for feature, _ in self.kernel.compute_features(points)]
        if not self.kernel.is_stationary:
            return xp.concatenate(features, axis=1)
        half_norms = reduce(xp.add, (xp.vecdot(part, part) for part in features))[:, None] / 2
        ones = xp.ones((len(points), 1))
        if is_left:
            return xp.concatenate([half_norms, ones, *(-feature for feature in features)], axis=1)
        return xp.concatenate([ones, half_norms, *features], axis=1)

    def evaluate_diagonal(self, points: Array) -> tuple[Array, ...]:
        if self.kernel.is_stationary:
            return self.backend.xp.ones(len(points)), *self.backend.xp.zeros(
                (1 + len(self.shape), len(points))
            )
        features = self.compute_operand(points)
        return self.kernel.compute_profile(self.backend.xp.vecdot(features, features), *self.shape)

    def compute_feature_vjp(self, points: Array, feature_gradient: Array) -> tuple[Array, Array]:
        """Return the gradients in `points` and in the lengthscale."""
        scale, width = self.get_scale(points), points.shape[1]
        point_gradient, scale_gradient = (
            self.backend.xp.zeros(points.shape),
            self.backend.xp.zeros(width),
        )
        for index, (feature, derivative) in enumerate(self.kernel.compute_features(points)):
            gradient = feature_gradient[:, index * width : (index + 1) * width]
            point_gradient += gradient if derivative is None else gradient * derivative
            scale_gradient += self.backend.xp.vecdot(gradient.T, feature.T)
        gradient = -scale_gradient * scale / self.lengthscale
        return point_gradient * scale, gradient if self.lengthscale.size > 1 else gradient.sum()


class _Term:
    """A product of factors, times a squared amplitude."""

    def __init__(self, factors: Sequence[_Factor], backend: Backend, dtype: DTypeLike) -> None:
        self.factors, self.backend, self.dtype = factors, backend, dtype
        self.amplitude = factors[0].parameters["amplitude"][0]
        self.variance = self.amplitude**2

    def compute_operands(self, left: Array, right: Array) -> list[tuple[Array, Array]]:
        return [
            (factor.compute_operand(left, is_left=True), factor.compute_operand(right))
            for factor in self.factors
        ]

    def evaluate_tile(self, operands: list[tuple[Array, Array]], tile: Tile) -> Profiles:
        """Squared distances lose digits to cancellation, so only the profiles are of `dtype`."""
        (rows, columns), matmul = tile, self.backend.matmul
        return [
            factor.kernel.compute_profile(
                matmul(left[rows], right[columns].T).astype(self.dtype, copy=False), *factor.shape
            )
            for factor, (left, right) in zip(self.factors, operands, strict=True)
        ]

    def multiply_profiles(self, profiles: Profiles) -> Array:
        return prod((profile[0] for profile in profiles), start=self.variance.astype(self.dtype))

    def iterate_derivatives(self, left: Array, right: Array) -> Iterator[Array]:
        """Yield the summands of the covariances' derivatives in `left`, (Q, n, m)."""
        profiles = self.evaluate_tile(self.compute_operands(left, right), np.s_[:, :])
        for index, factor in enumerate(self.factors):
            weights = _multiply_other_factors(profiles[index][1], profiles, index)
            kernel, scale = factor.kernel, self.variance * factor.get_scale(left) ** 2
            features = kernel.compute_features(left), kernel.compute_features(right)
            for (left_feature, derivative), (right_feature, _) in zip(*features, strict=True):
                origins = (left_feature * (scale * kernel.is_stationary)).T[:, :, None]
                targets = (right_feature * scale).T.astype(self.dtype).copy()[:, None, :]
                differences = targets - origins.astype(self.dtype)
                differences *= weights
                yield differences if derivative is None else differences * derivative.T[:, :, None]

    def append_vjp(
        self,
        gradients: Gradients,
        points: Array,
        operand_pairs: Sequence[tuple[Array, Array]],
        tiles: Iterable[tuple[Tile, Array, Profiles]],
        diagonal_gradient: Array | None = None,
    ) -> None:
        """Append the term's gradients. Overwrites the profiles.

        The right operands cover all `points`. Each tile indexes `points`, and comes with
        the gradient in its covariances. `diagonal_gradient` is in the first points' variances.
        """
        backend, xp, matmul = self.backend, self.backend.xp, self.backend.matmul
        operands = [right for _, right in operand_pairs]
        # For each factor: its operand's weighted sums, and the sums for the variance and shape.
        sums = [xp.zeros(operand.shape) for operand in operands]
        totals = [xp.zeros(1 + len(factor.shape)) for factor in self.factors]

        def weight_derivatives(gradient: Array, profiles: Profiles) -> Iterator[Array]:
            # All products come first, since a derivative may share its value's memory.
            products = [_multiply_other_factors(gradient, profiles, i) for i in range(len(sums))]
            for index, weights in enumerate(products):
                value, derivative, *shape_derivatives = profiles[index]
                parts = value, *shape_derivatives
                totals[index] += xp.asarray(
                    [xp.vecdot(weights, part).sum(dtype=float) for part in parts]
                )
                derivative *= weights
                yield derivative

        cast_operands = [operand.astype(self.dtype, copy=False) for operand in operands]
        for (rows, columns), gradient, profiles in tiles:
            for index, weights in enumerate(weight_derivatives(gradient, profiles)):
                operand = cast_operands[index]
                total = backend.add_at(sums[index], rows, matmul(weights, operand[columns]))
                sums[index] = backend.add_at(total, columns, matmul(weights.T, operand[rows]))
        if diagonal_gradient is not None:
            rows = slice(len(diagonal_gradient))
            profiles = [factor.evaluate_diagonal(points[rows]) for factor in self.factors]
            for index, weights in enumerate(weight_derivatives(diagonal_gradient, profiles)):
                if not self.factors[index].kernel.is_stationary:
                    change = 2 * weights[:, None] * operands[index][rows]
                    sums[index] = backend.add_at(sums[index], rows, change)

        gradients["amplitude"].append(2 * self.amplitude * totals[0][0])
        for factor, operand, weighted, total in zip(
            self.factors, operands, sums, totals, strict=True
        ):
            if factor.kernel.is_stationary:
                # The operand's first column is 1, which gives the sum of the weights.
                weighted = weighted[:, 2:] - weighted[:, :1] * operand[:, 2:]
            point_gradient, lengthscale_gradient = factor.compute_feature_vjp(points, weighted)
            gradients["points"].append(self.variance * point_gradient)
            if "lengthscale" in factor.parameters:
                gradients["lengthscale"].append(self.variance * lengthscale_gradient)
            for index, name in enumerate(factor.kernel.shape_parameters, 1):
                gradients[name].append(self.variance * total[index])


class KernelSum:
    """A `Kernel` from a specification and its parameters, which may be NumPy's arrays or JAX's."""

    def __init__(
        self, spec: KernelSpec, parameters: Mapping[str, Array], dtype: DTypeLike = float
    ) -> None:
        self._spec, self.dtype = spec, dtype
        backend = self.backend = get_backend(parameters["amplitude"])
        self._parameters = {name: backend.xp.asarray(parameters[name]) for name in spec.owners}
        self._bias = spec.bias
        factors: list[list[_Factor]] = [[] for _ in spec.names]
        for factor, (_, values) in zip(
            spec.factors, spec.split_parameters(self._parameters), strict=True
        ):
            factors[factor.term_index].append(_Factor(factor, values, backend))
        self._terms = [_Term(term_factors, backend, dtype) for term_factors in factors]

    def to_backend(self, backend: Backend) -> KernelSum:
        return KernelSum(self._spec, backend.to_device(self._parameters), self.dtype)

    def astype(self, dtype: DTypeLike) -> KernelSum:
        """Return the kernel with covariances and their derivatives of that precision."""
        return KernelSum(self._spec, self._parameters, dtype)

    def __call__(self, left: Array, right: Array) -> Array:
        return self._compute_covariances(left, right, None)

    def _compute_covariances(
        self, left: Array, right: Array, cache: list[Profiles] | None
    ) -> Array:
        """`cache` receives each tile's profiles, for `compute_vjp`."""
        total = self.backend.xp.full((len(left), len(right)), self._bias, self.dtype)
        for term in self._terms:
            operands = term.compute_operands(left, right)
            for tile in _list_tiles(self.backend, len(left), len(right), left.shape[1]):
                profiles = term.evaluate_tile(operands, tile)
                total = self.backend.add_at(total, tile, term.multiply_profiles(profiles))
                if cache is not None:
                    cache.append(profiles)
        return total

    def compute_diagonal(self, points: Array) -> tuple[Array, Array]:
        xp = self.backend.xp
        total, gradient = xp.full(len(points), self._bias), xp.zeros(points.shape)
        for term in self._terms:
            # A stationary factor has unit variance.
            factors = [factor for factor in term.factors if not factor.kernel.is_stationary]
            profiles = [factor.evaluate_diagonal(points) for factor in factors]
            total += term.multiply_profiles(profiles)
            for index, factor in enumerate(factors):
                weights = _multiply_other_factors(profiles[index][1], profiles, index)[..., None]
                feature_gradient = 2 * term.variance * weights * factor.compute_operand(points)
                gradient += factor.compute_feature_vjp(points, feature_gradient)[0]
        return total, gradient

    def compute_derivatives(self, left: Array, right: Array) -> Array:
        total = self.backend.xp.zeros((left.shape[1], len(left), len(right)), self.dtype)
        for rows in self.backend.split_rows(len(left), len(right), 2 * _TILE_ENTRIES):
            for term in self._terms:
                for part in term.iterate_derivatives(left[rows], right):
                    total = self.backend.add_at(total, (slice(None), rows), part)
        return total

    def compute_lower_triangle(self, points: Array) -> Array:
        return self.linearize_lower_triangle(points)[0]

    def linearize_lower_triangle(
        self, points: Array
    ) -> tuple[Array, Callable[[Array], list[Array]]]:
        """Return the lower triangle and its vector-Jacobian product, to be called once.

        That takes a gradient that is zero above the diagonal, and returns the gradients in
        `points` and then in each parameter.
        """
        backend, count = self.backend, len(points)
        tiles = [
            (rows, slice(max(columns.start, rows.start), columns.stop))
            for rows, columns in _list_tiles(backend, count, count, points.shape[1])
            if columns.stop > rows.start
        ]
        operands = [term.compute_operands(points, points) for term in self._terms]
        # A large kernel in double precision is evaluated again for the gradient, to save memory.
        cache: list[Profiles] = []
        upper = backend.xp.full((count, count), self._bias, self.dtype)
        for term, term_operands in zip(self._terms, operands, strict=True):
            for tile in tiles:
                profiles = term.evaluate_tile(term_operands, tile)
                upper = backend.add_at(upper, tile, term.multiply_profiles(profiles))
                if count <= _MAX_CACHED_ROWS or upper.itemsize < 8:
                    cache.append(profiles)

        def compute_vjp(gradient: Array) -> list[Array]:
            gradients: Gradients = defaultdict(list)
            for term, pairs in zip(self._terms, operands, strict=True):
                profiles = (
                    cache.pop(0) if cache else term.evaluate_tile(pairs, tile) for tile in tiles
                )
                blocks = zip(tiles, map(gradient.T.__getitem__, tiles), profiles, strict=True)
                term.append_vjp(gradients, points, pairs, blocks)
            return self._join_gradients(gradients)

        return upper.T, compute_vjp

    def linearize(self, left: Array, right: Array) -> tuple[Array, Callable[..., list[Array]]]:
        """Return the covariances, and `compute_vjp` for them, to be called once."""
        cache: list[Profiles] = []
        covariances = self._compute_covariances(left, right, cache)
        return covariances, partial(self.compute_vjp, left, right, cache=cache)

    def compute_vjp(
        self,
        left: Array,
        right: Array,
        gradient: Array,
        diagonal_gradient: Array | None = None,
        cache: list[Profiles] | None = None,
    ) -> list[Array]:
        """Take gradients in the covariances, (n, m), and in the left points' variances, (n,).

        Return the gradients in both sets of points, stacked, and then in each parameter.
        """
        xp, offset = self.backend.xp, len(left)
        points = xp.concatenate([left, right])
        gradients: Gradients = defaultdict(list)
        for term in self._terms:
            pairs = term.compute_operands(left, points)
            evaluated = (
                (
                    shifted,
                    gradient[rows, columns],
                    cache.pop(0) if cache else term.evaluate_tile(pairs, shifted),
                )
                for rows, columns in _list_tiles(self.backend, offset, len(right), left.shape[1])
                for shifted in [(rows, slice(offset + columns.start, offset + columns.stop))]
            )
            term.append_vjp(gradients, points, pairs, evaluated, diagonal_gradient)
        return self._join_gradients(gradients)

    def _join_gradients(self, gradients: Gradients) -> list[Array]:
        return [sum(gradients["points"][1:], gradients["points"][0])] + [
            self.backend.xp.asarray(gradients[name]).reshape(values.shape)
            for name, values in self._parameters.items()
        ]
