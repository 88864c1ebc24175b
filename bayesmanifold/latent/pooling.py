"""Pool images at several scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from bayesmanifold.backend.linalg import Array

type Shape = tuple[int, ...]

_REDUCTIONS = {"mean": np.add, "max": np.maximum}


def read_shape(
    image_shape: Sequence[int] | None, input_shape: Shape | None, feature_count: int
) -> Shape | None:
    """Reconcile `image_shape` with the input's shape, or with its number of columns."""
    if image_shape is None:
        return input_shape
    if not _are_counts(image_shape) or len(image_shape) not in (2, 3):
        raise ValueError(f"image_shape must be (H, W) or (H, W, channels); got {image_shape!r}.")
    shape = tuple(map(int, image_shape))
    if prod(shape) != feature_count or shape[:2] != (input_shape or shape)[:2]:
        actual = f"images of shape {input_shape}" if input_shape else f"{feature_count} columns"
        raise ValueError(f"image_shape is {shape}, but X has {actual}.")
    return shape


def _are_counts(values: Sequence[int]) -> bool:
    return np.ndim(values) == 1 and all(isinstance(v, int | np.integer) and v > 0 for v in values)


@dataclass(frozen=True)
class Pooling:
    """Square windows of several sizes. Without a `shape`, rows pass through unchanged."""

    shape: Shape | None
    scales: tuple[int, ...]
    kind: str

    @classmethod
    def from_options(cls, shape: Shape | None, scales: Sequence[int], kind: str) -> Pooling:
        if not _are_counts(scales) or not 0 < len(set(scales)) == len(scales):
            raise ValueError(f"scales must be distinct window sizes, as (1, 2, 4); got {scales!r}.")
        if kind not in _REDUCTIONS:
            raise ValueError(f"pooling must be 'mean' or 'max'; got {kind!r}.")
        return cls(shape, tuple(map(int, scales)) if shape else (1,), kind)

    def __call__(self, values: Array) -> list[Array]:
        """Return flat rows at each scale. A window at an edge pools the pixels that it has."""
        if not self.shape:
            return [values]
        images = values.reshape(len(values), *self.shape)
        pooled = (self._pool(self._pool(images, scale, 1), scale, 2) for scale in self.scales)
        return [array.reshape(len(values), -1) for array in pooled]

    def _pool(self, images: Array, scale: int, axis: int) -> Array:
        if scale == 1:
            return images
        length = images.shape[axis]
        pooled = images[(slice(None),) * axis + (slice(None, None, scale),)].copy()
        lines, windows = np.moveaxis(images, axis, -1), np.moveaxis(pooled, axis, -1)
        for offset in range(1, min(scale, length)):
            pixels = lines[..., offset::scale]
            targets = windows[..., : pixels.shape[-1]]
            _REDUCTIONS[self.kind](targets, pixels, out=targets)
        if self.kind == "mean":
            windows /= np.minimum(scale, length - np.arange(0, length, scale))
        return pooled

    def get_pooled_shape(self, scale: int) -> Shape:
        """Return the shape of one row at a scale."""
        if not self.shape:
            return (-1,)
        return (*(-(-length // scale) for length in self.shape[:2]), *self.shape[2:])
