"""The parts from which the named models assemble their specifications."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from bayesmanifold.backend.linalg import Point
from bayesmanifold.data import Dataset, ViewLayout
from bayesmanifold.gp.definitions import KernelChoice
from bayesmanifold.gp.inducing import InducingChoice
from bayesmanifold.latent.back_constraint import BackConstraint
from bayesmanifold.latent.independent import RowPrior, StandardNormal
from bayesmanifold.latent.parameterizations import Free
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.latent.space import LatentSpace
from bayesmanifold.latent.temporal import TemporalPrior
from bayesmanifold.models.outputs import Features, Output, Scope
from bayesmanifold.models.solvers import Collapsed, ExpectedCollapsed
from bayesmanifold.models.spec import ModelSpec
from bayesmanifold.observations.gaussian import Gaussian, check_noise
from bayesmanifold.priors.distributions import Priors


def build_gplvm_spec(
    dataset: Dataset,
    n_components: int,
    outputs: Sequence[Output],
    parameterization: Free,
    priors: Priors | None,
    init: object = "auto",
    extra_priors: Sequence[LatentPrior] = (),
) -> ModelSpec:
    """The user's prior and the dataset's times each replace the standard normal, and combine."""
    latent_priors: list[LatentPrior] = []
    if priors and "latent" in priors:
        latent_priors.append(RowPrior(priors["latent"]))
    if dataset.times:
        latent_priors.append(TemporalPrior())
    # An encoder's weights have a prior of their own.
    if not latent_priors and parameterization.oriented == "latent":
        latent_priors.append(StandardNormal())
    latent = LatentSpace(n_components, parameterization, (*latent_priors, *extra_priors))
    # An array of initial coordinates is a side input of the dataset.
    return ModelSpec(latent, tuple(outputs), priors, init if isinstance(init, str) else "auto")


def build_feature_output(
    kernel: KernelChoice, ard: bool, n_inducing: InducingChoice, noise: str
) -> Output:
    observation = Gaussian(per_feature=check_noise(noise))
    return Output(kernel=kernel, observation=observation, solver=Collapsed(n_inducing), ard=ard)


def build_variational_output(n_inducing: InducingChoice, noise: str = "shared") -> Output:
    output = build_feature_output("rbf", True, n_inducing, noise)
    return replace(output, solver=ExpectedCollapsed(n_inducing))


def select_parameterization(
    back_constraint: bool | str | None, smoothness: float, saved: Point
) -> Free:
    if back_constraint is None or back_constraint is False:
        return Free()
    return BackConstraint.from_settings(back_constraint, smoothness, saved)


def build_view_outputs(
    dataset: Dataset, template: Output, kernel: KernelChoice | Mapping[object, KernelChoice]
) -> tuple[Output, ...]:
    """With one kernel for all views, its parameters have a `view` axis; otherwise a prefix."""
    views = cast(ViewLayout, dataset.views)
    names = list(map(str, views.names))
    kernels = dict.fromkeys(names, kernel)
    if isinstance(kernel, Mapping):
        kernels = dict.fromkeys(names, "rbf") | {
            str(name): choice for name, choice in kernel.items()
        }
        if len(kernels) > len(names):
            raise ValueError(f"kernel names {list(kernel)}, but the views are {names}.")
    if any(map(callable, kernels.values())):
        raise ValueError("A view's kernel must be a built-in one, given by name.")
    is_shared = all(choice == kernels[names[0]] for choice in kernels.values())
    return tuple(
        replace(
            template,
            name=f"X_{index}",
            kernel=cast(KernelChoice, kernels[name]),
            source=Features(columns, f"feature_{index}"),
            noise_scope=Scope(index=(index,)),
            kernel_scope=Scope(index=(index,)) if is_shared else Scope(f"view{index}_"),
        )
        for index, (name, columns) in enumerate(zip(names, views.column_slices, strict=True))
    )
