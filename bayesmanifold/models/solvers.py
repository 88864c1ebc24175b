"""How an output's Gaussian process is integrated out: exactly, or through inducing points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Index, Mask, Point
from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.definitions import KernelDefinition, SymbolicKernel
from bayesmanifold.gp.exact import ExactMarginalLikelihood
from bayesmanifold.gp.expected import ExpectedCollapsedBound, compute_psi_terms
from bayesmanifold.gp.inducing import InducingChoice, choose_count
from bayesmanifold.gp.inducing_posterior import InducingPosterior, SufficientStatistics
from bayesmanifold.gp.kernels import Kernel
from bayesmanifold.models.observed import Observed, observe_gp, observe_variational_gp

_DEFAULT_VARIATIONAL_COUNT, _MAX_VARIATIONAL_COUNT = 50, 1000


@dataclass(frozen=True)
class GPParameters:
    """One output's kernel and noise at a point. `values` has the kernel's parameters by name."""

    kernel: Kernel
    noise_sd: Array
    values: Point

    @property
    def common_noise_sd(self) -> Array:
        """The scalar noise level whose precision is the mean of the features'."""
        if not np.ndim(self.noise_sd):
            return self.noise_sd
        return np.asarray(np.mean(self.noise_sd**-2) ** -0.5)


@dataclass(frozen=True)
class Exact:
    """The marginal likelihood. With `blocks`, those groups of rows are taken as independent.

    An optimizer can allow the density an error of `tolerance` nats.
    """

    blocks: Sequence[Index] | None = None
    tolerance: float = 0.0
    count = None

    def resolve(
        self, missing_mask: Mask, is_counted: Mask, is_map: bool, max_bytes: float
    ) -> Solver:
        """Choose the solver for rows with this `missing_mask`, or raise past a size limit."""
        choose_count(None, missing_mask, max_bytes)
        return self

    def pin(self, resolved: Solver) -> Solver:
        """Return the solver for an auxiliary model, given the one that the main model chose."""
        return resolved

    def check_kernel(self, definition: KernelDefinition) -> None:
        """Raise ValueError for a kernel that the solver cannot integrate."""

    def observe(
        self,
        observed: Observed,
        kernel: SymbolicKernel,
        noise_sd: TensorVariable,
        **inputs: TensorVariable,
    ) -> None:
        """`inputs` holds the coordinates, any inducing points, and the kernel's parameters."""
        observe_gp(
            observed,
            kernel,
            noise_sd=noise_sd,
            blocks=self.blocks,
            tolerance=self.tolerance,
            **inputs,
        )

    def compute_log_likelihood(
        self, centered: Array, parameters: GPParameters, point: Point
    ) -> float:
        lower = parameters.kernel.compute_lower_triangle(point["latent"])
        return ExactMarginalLikelihood(centered).compute_log_likelihood(lower, parameters.noise_sd)


@dataclass(frozen=True)
class Collapsed:
    """Titsias's (2009) bound through `count` inducing points. "auto" is exact for small data.

    With `is_max_count`, MAP takes as many points as the kernel needs, up to `count`.
    """

    count: InducingChoice = "auto"
    is_max_count: bool = False

    def resolve(
        self, missing_mask: Mask, is_counted: Mask, is_map: bool, max_bytes: float
    ) -> Solver:
        is_automatic = is_map and self.count == "auto"
        count = choose_count(
            self.count, missing_mask[is_counted] if is_automatic else missing_mask, max_bytes
        )
        is_max_count = self.is_max_count or self.count == "auto"
        return Collapsed(count, is_max_count) if count else Exact()

    def pin(self, resolved: Solver) -> Solver:
        return resolved

    def check_kernel(self, definition: KernelDefinition) -> None: ...

    def observe(
        self,
        observed: Observed,
        kernel: SymbolicKernel,
        noise_sd: TensorVariable,
        **inputs: TensorVariable,
    ) -> None:
        observe_gp(observed, kernel, noise_sd=noise_sd, **inputs)

    def compute_statistics(
        self, centered: Array, parameters: GPParameters, point: Point
    ) -> SufficientStatistics:
        return CollapsedBound(centered).compute_statistics(
            parameters.kernel, point["latent"], point["inducing"]
        )

    def compute_log_likelihood(
        self, centered: Array, parameters: GPParameters, point: Point
    ) -> float:
        statistics = self.compute_statistics(centered, parameters, point)
        return InducingPosterior(statistics, parameters.noise_sd).log_likelihood


@dataclass(frozen=True)
class ExpectedCollapsed(Collapsed):
    """Under MAP, the bound's expectation over normal coordinates. Samplers get the bound itself."""

    def resolve(
        self, missing_mask: Mask, is_counted: Mask, is_map: bool, max_bytes: float
    ) -> Solver:
        requested = _DEFAULT_VARIATIONAL_COUNT if self.count == "auto" else self.count
        solver = Collapsed(requested).resolve(missing_mask, is_counted, is_map, max_bytes)
        if not is_map:
            return solver
        count = get_inducing_count(solver) or len(missing_mask)
        if self.count == "auto":
            count = min(count, int(is_counted.sum()))
        if count > _MAX_VARIATIONAL_COUNT:
            raise ValueError(
                f"The variational bound sums over pairs of inducing points, and takes at most "
                f"{_MAX_VARIATIONAL_COUNT:,}; got {count:,}. Set n_inducing to 'auto'."
            )
        return ExpectedCollapsed(count)

    def pin(self, resolved: Solver) -> Self:
        return self

    @staticmethod
    def supports_kernel(definition: KernelDefinition) -> bool:
        return definition.spec is not None and definition.spec.names == ("rbf",)

    def check_kernel(self, definition: KernelDefinition) -> None:
        if not self.supports_kernel(definition):
            raise ValueError(
                "The variational bound has a closed form only for kernel='rbf'. Other kernels "
                "need inference='nuts' or 'advi'."
            )

    def observe(
        self,
        observed: Observed,
        kernel: SymbolicKernel,
        noise_sd: TensorVariable,
        **inputs: TensorVariable,
    ) -> None:
        observe_variational_gp(observed, noise_sd=noise_sd, **inputs)

    def compute_statistics(
        self, centered: Array, parameters: GPParameters, point: Point
    ) -> SufficientStatistics:
        points, values = (
            [point[name] for name in ("latent", "latent_sd", "inducing")],
            parameters.values,
        )
        xp = get_backend(point["latent"]).xp
        terms = compute_psi_terms(points, values["lengthscale"], len(point["inducing"]), xp)
        return ExpectedCollapsedBound(centered).compute_statistics(terms, values["amplitude"])


type Solver = Exact | Collapsed


def get_inducing_count(solver: Solver) -> int | None:
    """Return a resolved solver's number of inducing points."""
    return int(solver.count) if solver.count else None
