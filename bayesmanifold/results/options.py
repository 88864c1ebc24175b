"""An estimator's settings for inference."""

from dataclasses import dataclass, fields
from importlib.util import find_spec
from numbers import Integral
from typing import Any

from sklearn.utils import check_scalar

from bayesmanifold.backend.arrays import load_backend
from bayesmanifold.inference import nuts


@dataclass(frozen=True)
class Options:
    """An estimator's validated settings for inference."""

    inference: str
    draws: int | None
    tune: int | None
    chains: int | None
    cores: int | None
    target_accept: float | None
    max_iter: int
    keep_history: bool
    progressbar: bool
    backend: str

    @classmethod
    def from_estimator(cls, estimator: object) -> Options:
        return cls(*(getattr(estimator, option.name) for option in fields(cls)))

    def __post_init__(self) -> None:
        if self.inference not in ("map", "nuts", "advi"):
            raise ValueError(f"inference must be 'map', 'nuts' or 'advi'; got {self.inference!r}.")
        if self.backend not in ("numpy", "jax"):
            raise ValueError(f"backend must be 'numpy' or 'jax'; got {self.backend!r}.")
        modules = ["jax"] if self.inference == "map" else ["jax", "blackjax"]
        if self.backend == "jax" and not all(map(find_spec, modules)):
            raise ImportError(
                "backend='jax' needs JAX and BlackJAX: pip install 'bayesmanifold[jax]'."
            )
        load_backend(self.backend).check_precision()
        minima = {"draws": nuts.MIN_DRAWS, "tune": 0, "chains": 1, "cores": 1, "max_iter": 1}
        for name, minimum in minima.items():
            if (value := getattr(self, name)) is not None or name == "max_iter":
                check_scalar(value, name, Integral, min_val=minimum)
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1; got {self.target_accept}.")

    @property
    def scheduler_kwargs(self) -> dict[str, Any]:
        """The keywords of `sample_posterior`."""
        return {"cores": self.cores, "progressbar": self.progressbar}
