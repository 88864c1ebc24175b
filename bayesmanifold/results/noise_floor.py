"""Detect a noise estimate that has collapsed to its lower bound."""

import numpy as np
from pymc.distributions.transforms import Interval

from bayesmanifold.data import OutOfCoreDataset
from bayesmanifold.results.diagnostics import join_labels
from bayesmanifold.results.result import Result

# The closed forms stop at twice the model's bound, so that their optimum is interior.
_MAX_FLOOR_RATIO = 2.1


def describe_noise_floor(result: Result) -> list[str]:
    """Return a message if a feature that varies has its noise at the PyMC model's lower bound."""
    model, dataset = result.model, result.model.dataset
    # A user's prior has no bound, and building the model would load out-of-core data.
    if "noise_sd" in model.priors or isinstance(dataset, OutOfCoreDataset):
        return []
    pymc_model = model.build_model()
    transform = pymc_model.rvs_to_transforms.get(pymc_model["noise_sd"])
    if not isinstance(transform, Interval):
        return []
    floor = np.broadcast_to(transform.args_fn()[0].data, result.point["noise_sd"].shape)
    floor_sd = model.get_noise_sd(result.point | {"noise_sd": floor})
    is_varying = dataset.column_sd > 0
    is_at_floor = is_varying & (model.get_noise_sd(result.point) < _MAX_FLOOR_RATIO * floor_sd)
    if not is_at_floor.any():
        return []
    labels = join_labels(dataset.feature_labels[is_at_floor].tolist())
    features = "every feature" if is_at_floor[is_varying].all() else f"feature(s) {labels}"
    return [
        f"The noise of {features} is at its lower bound, so the fit reproduces the values exactly. "
        "Unless they are free of noise, use fewer components, drop redundant features, or set "
        "standardize=True."
    ]
