"""The `pm.Model` behind each estimator, and likelihoods for models of your own."""

from typing import Any

import pymc as pm

from bayesmanifold.data import Dataset, read_training_dataset
from bayesmanifold.data.side_inputs import attach_side_inputs, resolve_settings
from bayesmanifold.data.views import attach_view_sizes, get_container_type, open_training_views
from bayesmanifold.gp.definitions import KernelChoice
from bayesmanifold.gp.inducing import InducingChoice
from bayesmanifold.latent.parameterizations import Free, Variational

# Importing these registers each family's `build_problem`.
from bayesmanifold.models import gp_problem, projection_problem  # noqa: F401
from bayesmanifold.models.dual import DualPPCAModel
from bayesmanifold.models.families import (
    build_gplvm_spec,
    build_variational_output,
    build_view_outputs,
)
from bayesmanifold.models.gp import bind_spec
from bayesmanifold.models.likelihoods import dual_likelihood, gp_likelihood, ppca_likelihood
from bayesmanifold.models.outputs import Output
from bayesmanifold.models.ppca import PPCAModel
from bayesmanifold.models.solvers import Collapsed
from bayesmanifold.priors.distributions import Priors

__all__ = [
    "build_bayesian_gplvm",
    "build_dual_ppca",
    "build_gplvm",
    "build_multiview_gplvm",
    "build_ppca",
    "dual_likelihood",
    "gp_likelihood",
    "ppca_likelihood",
]


def build_ppca(
    X: Any, n_components: int = 2, *, priors: Priors | None = None, flat: bool = False
) -> pm.Model:
    """Build probabilistic PCA over `loadings`, `mu` and `noise_sd`.

    The default priors are proper; `flat=True` gives the model that MAP optimizes.
    """
    dataset, priors = _read_input(X, priors)
    return PPCAModel.from_settings(dataset, n_components, priors, flat).build_model()


def build_dual_ppca(
    X: Any, n_components: int = 2, *, priors: Priors | None = None, flat: bool = False
) -> pm.Model:
    """Build dual probabilistic PCA over `latent`, `amplitude` and `noise_sd`.

    The default priors are proper; `flat=True` gives the model that MAP optimizes.
    """
    dataset, priors = _read_input(X, priors)
    return DualPPCAModel.from_settings(dataset, n_components, priors, flat).build_model()


def build_gplvm(
    X: Any,
    n_components: int = 2,
    *,
    kernel: KernelChoice = "rbf",
    ard: bool = False,
    n_inducing: InducingChoice = "auto",
    priors: Priors | None = None,
    flat: bool = False,
) -> pm.Model:
    """Build the GPLVM over `latent`, `noise_sd` and the kernel's parameters.

    The default priors are proper; `flat=True` gives the model that MAP optimizes.
    """
    dataset, priors = _read_input(X, priors)
    output = Output(kernel=kernel, solver=Collapsed(n_inducing), ard=ard)
    spec = build_gplvm_spec(dataset, n_components, [output], Free(), priors)
    return bind_spec(spec, dataset, is_map=flat).build_model()


def build_bayesian_gplvm(
    X: Any, n_components: int, *, n_inducing: InducingChoice = "auto", priors: Priors | None = None
) -> pm.Model:
    """Build the variational bound as a density, which also has `latent_sd` and `inducing`."""
    dataset, priors = _read_input(X, priors)
    outputs = [build_variational_output(n_inducing)]
    spec = build_gplvm_spec(dataset, n_components, outputs, Variational(), priors)
    return bind_spec(spec, dataset, is_map=True).build_model()


def build_multiview_gplvm(
    views: Any,
    n_components: int,
    *,
    n_inducing: InducingChoice = "auto",
    priors: Priors | None = None,
    flat: bool = False,
) -> pm.Model:
    """Build the GPLVM of a list or dict of tables. `flat=True` gives the variational bound."""
    container = views if get_container_type(views) == "table" else open_training_views(views)
    dataset, priors = _read_input(container, priors)
    dataset = attach_view_sizes(dataset, None)
    outputs = build_view_outputs(dataset, build_variational_output(n_inducing), "rbf")
    spec = build_gplvm_spec(dataset, n_components, outputs, Variational(), priors)
    return bind_spec(spec, dataset, is_map=flat).build_model()


def _read_input(X: Any, priors: Priors | None) -> tuple[Dataset, Priors | None]:
    """Return the data, and the priors with any labelled parameter in the data's order."""
    dataset = attach_side_inputs(read_training_dataset(X), {"priors": priors})
    return dataset, resolve_settings({"priors": priors}, dataset)["priors"]
