"""Latent coordinates as a function of the rows: a fixed layer, a projection and an activation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import ModuleType
from typing import cast

import numpy as np
from pytensor.tensor import TensorVariable
from scipy.spatial.distance import pdist
from sklearn.utils.extmath import randomized_svd

from bayesmanifold.backend.linalg import Array, Point, map_blocks, matmul, split_rows
from bayesmanifold.backend.slices import make_slices
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.data import Dataset
from bayesmanifold.gp.inducing import select_spaced_rows
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.latent.embeddings import iterate_farthest_rows
from bayesmanifold.linear.estimation import compute_standard_signs, estimate_factors, fill_missing
from bayesmanifold.linear.factor import LatentPosterior

type Tensor = Array | TensorVariable

#: Each takes values and their namespace: NumPy or `pytensor.tensor`.
ACTIVATIONS: dict[str, Callable[[Tensor, ModuleType], Tensor]] = {
    "identity": lambda x, xp: x,
    "tanh": lambda x, xp: xp.tanh(x),
    "sigmoid": lambda x, xp: (1 + xp.tanh(x / 2)) / 2,
    "relu": lambda x, xp: xp.maximum(x, 0),
}
_IMPUTATION_RANK, _IMPUTATION_COUNT = 20, 32
_MAX_EXACT_SIZE = 1200
_BLOCK_ENTRIES = 1 << 19


@dataclass(frozen=True, eq=False)
class KernelFeatures:
    """A layer that gives the kernel, of lengthscale `width`, between a row and each center."""

    centers: Array
    width: float

    @classmethod
    def from_dataset(cls, dataset: Dataset, count: int, smoothness: float) -> KernelFeatures:
        """The width is `smoothness` times the median distance between rows."""
        centered = fill_missing(dataset.center_values(), _IMPUTATION_RANK)
        sample = centered[select_spaced_rows(centered, 10 * count)]
        distances = pdist(sample[select_spaced_rows(sample, count)])
        width = smoothness * float(np.median(distances[distances > 0]))
        # Farthest-point sampling gives small clusters centers too.
        norms = np.vecdot(sample, sample)
        rows = iterate_farthest_rows(
            lambda row: norms + norms[row] - 2 * (sample @ sample[row]), int(norms.argmax())
        )
        return cls(sample[list(islice(rows, count))] + dataset.mean, width)

    def __call__(self, values: Array) -> list[Array]:
        # Heavy tails map a row that is far from every center toward the nearest ones.
        parameters = {"amplitude": np.ones(1), "lengthscale": np.array([self.width])}
        kernel = KernelSum(KernelSpec(("matern32",), False), parameters)
        origin = np.median(self.centers, axis=0)
        return [kernel(values - origin, self.centers - origin)]


class Encoder[Layer: Callable[[Array], list[Array]]]:
    """The map from rows to latent coordinates, except for its `projection` and `bias`.

    The `layer`, `Pooling` or `KernelFeatures`, turns rows into inputs at one or more scales.
    `whiten` makes each scale's inputs uncorrelated, with a variance of 1 each.

    Attributes
    ----------
    inputs
        The training rows at each scale: centered, and with a total variance of 1.
    bases
        By scale index: the principal axes that replace its inputs, if there are more than
        `input_rank`. A saved fit passes its own.
    """

    def __init__(
        self,
        dataset: Dataset,
        layer: Layer,
        activation: str,
        input_rank: int | None,
        bases: dict[int, Array],
        *,
        whiten: bool = False,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}; got {activation!r}.")
        self.dataset, self.layer, self.activation = dataset, layer, activation
        # Without an activation a bias would only translate all rows together.
        self.has_bias = activation != "identity"
        self.inputs, self.means, self.bases = list[Array](), list[Array](), dict(bases)
        for features in layer(self._fill_missing(dataset.values)):
            # Differences from a row keep a constant column exact at any offset.
            self.inputs.append(inputs := features - features[0])
            inputs -= (shift := inputs.mean(axis=0))
            self.means.append(features[0] + shift)
        norms = np.sqrt([np.vdot(inputs, inputs) / len(inputs) for inputs in self.inputs])
        # A scale at which the rows differ only by rounding is ignored.
        self.units = np.where(norms > 1e-9 * norms.max(), norms, np.inf)
        for scale, (inputs, unit) in enumerate(zip(self.inputs, self.units, strict=True)):
            can_reduce = unit < np.inf and not bases
            if input_rank and can_reduce and (whiten or inputs.shape[1] > input_rank):
                axes, variances = compute_principal_axes(inputs, input_rank)
                self.bases[scale] = axes * unit / np.sqrt(variances) if whiten else axes
            if scale in self.bases:
                self.inputs[scale] = matmul(inputs, self.bases[scale])
            self.inputs[scale] /= unit
        self.parts = make_slices(inputs.shape[1] for inputs in self.inputs)
        self.n_inputs = self.parts[-1].stop

    @cached_property
    def _factors(self) -> tuple[Array, float]:
        return estimate_factors(self.dataset.center_values(), _IMPUTATION_RANK)

    def _fill_missing(self, values: Array) -> Array:
        if not np.isnan(values).any():
            return values
        return fill_missing(values - self.dataset.mean, self._factors) + self.dataset.mean

    def sample_imputations(self, values: Array) -> Iterator[Array]:
        """Yield fixed antithetic draws of the missing values, given the observed ones."""
        (loadings, variance), missing, mean = self._factors, np.isnan(values), self.dataset.mean
        posterior = LatentPosterior.from_values(values, loadings, mean, variance)
        variances, axes = np.linalg.eigh(posterior.covariance)
        factors = axes * np.sqrt(np.maximum(variances, 0))[:, None] @ axes.mT
        draws = np.random.default_rng(0).normal(size=(_IMPUTATION_COUNT // 2, sum(loadings.shape)))
        for draw in np.vstack([draws, -draws]):
            noise, latent_noise = np.split(draw, [len(loadings)])
            latent = posterior.means + factors @ latent_noise
            yield np.where(missing, latent @ loadings.T + np.sqrt(variance) * noise + mean, values)

    def compute_latent[T: Tensor](
        self, inputs: Iterable[Tensor], point: Mapping[str, T], xp: ModuleType = np
    ) -> T:
        """Return the latent coordinates of `inputs`, as an array or a tensor."""
        projections = [point["projection"][part] for part in self.parts]
        terms = map(matmul if xp is np else xp.dot, inputs, projections, strict=True)
        return cast(T, self._sum_scales(list(terms), point.get("bias"), xp))

    def _sum_scales(self, terms: list[Tensor], bias: Tensor | None, xp: ModuleType) -> Tensor:
        if self.has_bias and bias is not None:
            activate = ACTIVATIONS[self.activation]
            terms = [activate(term + bias[scale], xp) for scale, term in enumerate(terms)]
        return sum(terms[1:], terms[0])

    def encode(self, values: Array, point: Point) -> Array:
        """Return the latent coordinates of new rows."""
        filled, weights = self._fill_missing(values), self.compute_raw_weights(point)[0]

        def encode_block(rows: slice) -> Array:
            centered = map(np.subtract, self.layer(filled[rows]), self.means, strict=True)
            terms = list(map(matmul, centered, weights, strict=True))
            return np.asarray(self._sum_scales(terms, point.get("bias"), np))

        blocks = split_rows(len(values), values.shape[1], _BLOCK_ENTRIES)
        return np.concatenate(list(map_blocks(encode_block, blocks)))

    def compute_raw_weights(self, point: Point) -> tuple[list[Array], Array]:
        """Return each scale's projection and bias, for the layer's raw output."""
        parts = zip(self.parts, self.units, strict=True)
        projections = [point["projection"][part] / unit for part, unit in parts]
        for scale, basis in self.bases.items():
            projections[scale] = matmul(basis, projections[scale])
        offsets = np.array(list(map(np.matmul, self.means, projections, strict=True)))
        return projections, point.get("bias", 0.0) - offsets


def compute_principal_axes(centered: Array, rank: int) -> tuple[Array, Array]:
    """Return at most `rank` axes of centered rows, and the variance along each."""
    rank = min(rank, len(centered) - 1, centered.shape[1])
    if min(centered.shape) <= _MAX_EXACT_SIZE:
        spectrum = compute_spectrum(centered, rank)
        axes, variances = spectrum.axes, spectrum.variances
    else:
        _, singular_values, right = randomized_svd(centered, rank, n_iter=1, random_state=0)
        axes, variances = right.T, singular_values**2 / len(centered)
    is_nonzero = variances > 1e-10 * variances[0]
    return (axes * compute_standard_signs(axes))[:, is_nonzero], variances[is_nonzero]
