"""Independent normal noise."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.slices import make_slices
from bayesmanifold.priors.declarations import Declarations
from bayesmanifold.priors.penalties import Penalty

_MIN_PSEUDO_COUNT = 4.0


def check_noise(noise: object) -> bool:
    """Validate the `noise` argument, and return whether each feature has its own level."""
    if not isinstance(noise, str) or noise not in ("shared", "per_feature"):
        raise ValueError(f"noise must be 'shared' or 'per_feature'; got {noise!r}.")
    return noise == "per_feature"


@dataclass(frozen=True)
class Gaussian:
    """A shared or `per_feature` noise level, of at least `min_noise` times the data's scale."""

    min_noise: float = 1e-3
    per_feature: bool = False

    @property
    def dims(self) -> tuple[str, ...]:
        """The dimensions of `noise_sd`."""
        return ("feature",) if self.per_feature else ()

    def declare_parameters(
        self,
        declarations: Declarations,
        scale: Array | float,
        name: str = "noise_sd",
        pooling: NoisePooling | None = None,
    ) -> TensorVariable:
        prior, bounds = ("HalfNormal", {"sigma": scale}), (self.min_noise * scale, None)
        penalty = Penalty(lambda sd, _: pooling.compute_log_density(sd), {}) if pooling else None
        return declarations.declare_positive(name, prior, bounds, np.asarray(scale / 2), penalty)


@dataclass(frozen=True, eq=False)
class NoisePooling:
    """A hierarchical prior that shrinks each feature's noise variance toward its view's mean.

    A log-normal prior could not offset a likelihood that grows as -N log(noise_sd). Features are
    exchangeable in the data's units, as they are under the kernel's one amplitude.

    Attributes
    ----------
    pseudo_counts
        How many more residuals each feature gets at that mean, as from an inverse gamma prior.
    entry_counts, rounding_sd
        Each feature's number of observed entries, and the error of rounding them to their levels.
        That error is a soft lower bound, without which a discrete feature is fitted exactly.
    """

    view_sizes: tuple[int, ...]
    pseudo_counts: Array
    _: KW_ONLY
    entry_counts: Array | float = 0.0
    rounding_sd: Array | float = 0.0

    @classmethod
    def from_views(cls, views: Sequence[Array], optimized_count: int) -> NoisePooling:
        """Count a pseudo-observation for each entry that the model can fit without any noise.

        Those are the majority of a nearly constant feature, and each feature's share of the
        `optimized_count` coordinates that are point estimates.
        """
        summaries = [_summarize_levels(column) for view in views for column in view.T]
        entry_counts, mode_counts, rounding_sd = np.transpose(summaries)
        majorities = np.maximum(2 * mode_counts - entry_counts, 0)
        counts = _MIN_PSEUDO_COUNT + majorities + optimized_count / len(summaries)
        sizes = tuple(view.shape[1] for view in views)
        return cls(sizes, counts, entry_counts=entry_counts, rounding_sd=rounding_sd)

    def compute_log_density(self, noise_sd: TensorVariable) -> TensorVariable:
        """At most 0, which equal levels in each view attain if they exceed `rounding_sd`."""
        deficits = 2 * pt.log(pt.maximum(self.rounding_sd / noise_sd, 1.0))
        total = -pt.sum(self.entry_counts * deficits**2)
        for columns in make_slices(self.view_sizes):
            variance = noise_sd[columns] ** 2
            ratios = variance.mean() / variance
            total += pt.sum(self.pseudo_counts[columns] * (1 + pt.log(ratios) - ratios)) / 2
        return total


def _summarize_levels(column: Array) -> tuple[int, int, float]:
    """Return the number of observed entries, that of the commonest value, and the rounding error.

    A repeated value has variance step² / 12, where step is the distance to the nearest other one.
    """
    observed = column[~np.isnan(column)]
    levels, counts = np.unique(observed, return_counts=True)
    if len(levels) < 2:
        return len(observed), len(observed), 0.0
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    variance = (counts - 1) @ np.minimum(gaps[:-1], gaps[1:]) ** 2 / (12 * len(observed))
    # A balanced binary feature attains this limit, which one with a rare value would exceed.
    return len(observed), int(counts.max()), np.sqrt(np.minimum(variance, observed.var() / 3))
