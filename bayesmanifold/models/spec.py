"""The specification of a GP latent variable model: immutable data, which names no dataset."""

from dataclasses import dataclass, replace

from bayesmanifold.backend.arrays import Backend, load_backend
from bayesmanifold.latent.space import LatentSpace
from bayesmanifold.models.outputs import Output
from bayesmanifold.models.solvers import Solver
from bayesmanifold.priors.distributions import Priors


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A latent space, and the outputs that depend on it.

    Attributes
    ----------
    outputs
        They share their inducing points, and so their solver.
    priors
        The user's, which replace the defaults by name.
    init
        The name of the initial embedding, unless the dataset has `initial_latent`.
    backend
        Whose memory limits the size, and where a large model is factorized outside inference.
    """

    latent: LatentSpace
    outputs: tuple[Output, ...] = (Output(),)
    priors: Priors | None = None
    init: str = "auto"
    backend: str = "numpy"

    def __post_init__(self) -> None:
        if any(output.solver != self.solver for output in self.outputs):
            raise ValueError(
                "All outputs must have the same solver, since they share inducing points."
            )

    @property
    def solver(self) -> Solver:
        return self.outputs[0].solver

    def select_device(self, is_eligible: bool) -> Backend:
        """Return the back end for work outside inference: NumPy, unless JAX can trace all of it."""
        needs_host = any(callable(o.kernel) or o.observation.per_feature for o in self.outputs)
        return load_backend(self.backend if is_eligible and not needs_host else "numpy")

    def with_solver(self, solver: Solver) -> ModelSpec:
        return replace(
            self, outputs=tuple(replace(output, solver=solver) for output in self.outputs)
        )
