"""The checks of a NUTS run."""

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Mask, Point
from bayesmanifold.models.base import Model
from bayesmanifold.results.convergence import MIN_POOLED_CHAINS, has_drift, measure_convergence
from bayesmanifold.results.diagnostics import Diagnosis, join_labels

MAX_RHAT, MIN_ESS = 1.01, 400
MAX_ROW_RHAT, MAX_UNMIXED_FRACTION = 1.05, 0.05
MIN_BFMI = 0.3
_MAX_RETUNED_FRACTION = 0.25


def is_pooled(model: Model, chain_count: int) -> bool:
    """Return whether the chains are judged as a sample of embeddings."""
    return model.is_multimodal and chain_count >= MIN_POOLED_CHAINS


def flatten_entries(draws: Point) -> Point:
    return {name: values.reshape(*values.shape[:2], -1) for name, values in draws.items()}


def select_shared_draws(draws: Point) -> Point:
    """Leave out the coordinates and what they follow from, with the other entries flattened."""
    excluded = ("latent", "projection") if "latent" in draws else ()
    return flatten_entries({name: draws[name] for name in draws if name not in excluded})


def diagnose_chains(model: Model, draws: Point, statistics: Point) -> Diagnosis:
    """Diagnose aligned draws. Pooled chains may differ in their coordinates."""
    pooled, shared_draws = (
        is_pooled(model, len(statistics["energy"])),
        select_shared_draws(draws),
    )
    convergence = {
        name: measure_convergence(values, is_pooled=pooled)
        for name, values in (shared_draws if pooled else flatten_entries(draws)).items()
    }
    summary = pd.DataFrame(
        [(r_hat.max(), bulk.min(), tail.min()) for r_hat, bulk, tail in convergence.values()],
        list(convergence),
        ["r_hat", "ess_bulk", "ess_tail"],
    )
    row_rhat: Array = np.empty(0)
    if "latent" in convergence:
        row_rhat = convergence["latent"].r_hat.reshape(draws["latent"].shape[2:])
        row_rhat = model.expand_rows(row_rhat).max(axis=1)
    order = np.argsort(-row_rhat)[: np.sum(row_rhat > MAX_ROW_RHAT)]
    shared = summary.loc[list(shared_draws)]
    ess = shared[["ess_bulk", "ess_tail"] if pooled else ["ess_bulk"]].min(axis=1)
    diagnosis = Diagnosis(
        summary=summary,
        unmixed_rows=model.dataset.row_labels[order].tolist(),
        divergences=int(statistics["diverging"].sum()),
        bfmi=_compute_bfmi(statistics["energy"], pooled),
        max_depth_count=int(np.sum(statistics.get("reached_max_treedepth", 0))),
        # R-hat's excess over 1 falls in proportion to the length of a run that is mixing.
        shortfall=max(
            (shared["r_hat"].max() - 1) / (MAX_RHAT - 1),
            MIN_ESS / max(ess.min(), 1),
            (get_critical_rhat(row_rhat) - 1) / (MAX_ROW_RHAT - 1),
        ),
    )
    advice = "Raise draws."
    if model.is_multimodal:
        advice = "Raise chains." if pooled else "Leave draws and chains unset, to pool many chains."
    if len(unconverged := shared.index[(shared["r_hat"] > MAX_RHAT) | (ess < MIN_ESS)]):
        diagnosis.problems.append(
            f"The chains have not mixed in {', '.join(unconverged)}: "
            f"{'nested ' * pooled}R-hat reaches {shared['r_hat'].max():.3f} (at most {MAX_RHAT} is "
            f"required) and the effective size falls to {ess.min():.0f} ({MIN_ESS} is required). "
            f"{advice}"
        )
    if drifting := [name for name in shared_draws if pooled and has_drift(shared_draws[name])]:
        diagnosis.problems.append(
            f"The chains share a trend in {', '.join(drifting)}, so warm-up was too short. "
            "Raise tune."
        )
    if diagnosis.unmixed_rows:
        _describe_rows(diagnosis, len(row_rhat))
    _describe_transitions(diagnosis, statistics["energy"].size)
    _describe_retuning(diagnosis, statistics.get("retune_count", np.zeros((1, 1))).any(axis=1))
    return diagnosis


def _describe_retuning(diagnosis: Diagnosis, is_retuned: Mask) -> None:
    if is_retuned.any():
        is_common = is_retuned.mean() > _MAX_RETUNED_FRACTION
        (diagnosis.problems if is_common else diagnosis.notes).append(
            f"{is_retuned.sum()} of {len(is_retuned)} chains diverged, and repeated their draws "
            "with a smaller step size." + " Raise target_accept." * bool(is_common)
        )


def _compute_bfmi(energy: Array, pooled: bool) -> Array:
    """Return each chain's. A short chain's is too noisy, so pooled chains share one."""
    changes, variances = np.mean(np.diff(energy) ** 2, axis=1), energy.var(axis=1, ddof=1)
    if pooled:
        changes, variances = (np.full_like(terms, terms.sum()) for terms in (changes, variances))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(changes / variances)


def _describe_rows(diagnosis: Diagnosis, row_count: int) -> None:
    count, row_labels = len(diagnosis.unmixed_rows), join_labels(diagnosis.unmixed_rows)
    message = f"The chains disagree on where {count} of {row_count} rows lie: {row_labels}."
    if count > MAX_UNMIXED_FRACTION * row_count:
        diagnosis.problems.append(
            f"{message} They may hold different embeddings, and are too few to weigh them."
        )
    else:
        diagnosis.notes.append(f"{message} Do not rely on those rows' intervals.")


def _describe_transitions(diagnosis: Diagnosis, step_count: int) -> None:
    if diagnosis.divergences:
        diagnosis.problems.append(
            f"{diagnosis.divergences} of {step_count} steps diverged, so part of the posterior may "
            "be missed. Raise target_accept, or try fewer components."
        )
    if diagnosis.bfmi.min() < MIN_BFMI:
        diagnosis.problems.append(
            f"The energy changes slowly (BFMI {diagnosis.bfmi.min():.2f}), so the posterior's "
            "tails are poorly explored. Try fewer components or more informative priors."
        )
    if diagnosis.max_depth_count:
        diagnosis.notes.append(
            f"{diagnosis.max_depth_count} of {step_count} steps reached the tree depth limit. That "
            "slows mixing, which the effective sizes count, but does not bias the draws."
        )


def get_critical_rhat(r_hat: Array) -> float:
    """Return the worst R-hat that must pass, among those of many rows or entries."""
    return np.sort(r_hat)[::-1][int(MAX_UNMIXED_FRACTION * len(r_hat))] if len(r_hat) else 1
