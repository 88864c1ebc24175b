"""The syntax of `kernel=`: a sum of products, such as "periodic[0]*rbf[1] + linear"."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.gp.base_kernels import BASE_KERNELS, BaseKernel

_FACTOR_PATTERN = re.compile(r"(\w+)(?:\[(\d+(?:,\d+)*)\])?")


@dataclass(frozen=True)
class FactorSpec:
    """A base kernel in one term, on the components `active_dims`, or on all if that is empty."""

    name: str
    term_index: int
    kernel: BaseKernel
    active_dims: tuple[int, ...]

    def get_mask(self, n_components: int) -> Array | float:
        """Return 1 for each active component, and 0 for the others."""
        if not self.active_dims:
            return 1.0
        if max(self.active_dims) >= n_components:
            raise ValueError(
                f"kernel's components must be below n_components={n_components}; "
                f"got {self.name}{list(self.active_dims)}."
            )
        return np.array([float(index in self.active_dims) for index in range(n_components)])


@dataclass(frozen=True)
class KernelSpec:
    """The terms of a sum, whether each component has its own lengthscale, and a constant term."""

    names: tuple[str, ...]
    ard: bool
    bias: float = 0.0

    @classmethod
    def parse(cls, kernel: str | Sequence[str], ard: bool) -> KernelSpec:
        """Read terms joined by "+", or a list of terms."""
        terms = kernel.split("+") if isinstance(kernel, str) else kernel
        # A space inside a name or an index stays, and is an error.
        names = (re.sub(r"\s*([][*,]|^|$)\s*", r"\1", str(term)).lower() for term in terms)
        spec = cls(tuple(names), ard)
        if not spec.factors:
            raise ValueError("kernel must name at least one term; got an empty list.")
        return spec

    @cached_property
    def factors(self) -> list[FactorSpec]:
        factors = []
        for term_index, term in enumerate(self.names):
            for match in map(_FACTOR_PATTERN.fullmatch, term.split("*")):
                if match is None or match[1] not in BASE_KERNELS:
                    raise ValueError(
                        f"kernel must be one of {', '.join(BASE_KERNELS)}, or an expression such "
                        f"as 'periodic[0]*rbf[1,2] + linear'; got {'+'.join(self.names)!r}."
                    )
                active_dims = tuple(map(int, match[2].split(","))) if match[2] else ()
                factors.append(
                    FactorSpec(match[1], term_index, BASE_KERNELS[match[1]], active_dims)
                )
        return factors

    @property
    def is_composite(self) -> bool:
        """Whether there are several base kernels, so that parameters have a leading axis."""
        return len(self.factors) > 1

    @cached_property
    def owners(self) -> dict[str, list[int]]:
        """The factors along each parameter's leading axis. A term's first owns its amplitude."""
        owners: dict[str, list[int]] = defaultdict(list, amplitude=[], lengthscale=[])
        for index, factor in enumerate(self.factors):
            if factor.term_index == len(owners["amplitude"]):
                owners["amplitude"].append(index)
            # A linear kernel's single lengthscale would only repeat its amplitude.
            if self.ard or factor.name != "linear":
                owners["lengthscale"].append(index)
            for name in factor.kernel.shape_parameters:
                owners[name].append(index)
        return {name: indices for name, indices in owners.items() if indices}

    def split_parameters(
        self, parameters: Mapping[str, Array]
    ) -> list[tuple[str, dict[str, Array]]]:
        """Return each factor's name and its parameters, as vectors."""
        by_factor: list[dict[str, Array]] = [{} for _ in self.factors]
        for name, indices in self.owners.items():
            rows = parameters[name].reshape((len(indices), -1))
            for row, index in enumerate(indices):
                by_factor[index][name] = rows[row]
        return [
            (factor.name, values) for factor, values in zip(self.factors, by_factor, strict=True)
        ]
