"""What a posterior with several embeddings determines, and what it leaves open."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Point, select_blas_threads
from bayesmanifold.backend.slices import select_spaced_indices
from bayesmanifold.gp.inducing import cluster_rows
from bayesmanifold.results.chain_checks import (
    MAX_ROW_RHAT,
    get_critical_rhat,
    is_pooled,
    select_shared_draws,
)
from bayesmanifold.results.convergence import measure_convergence
from bayesmanifold.results.diagnostics import Diagnosis
from bayesmanifold.results.result import Result

_FITTED_DRAW_COUNT, _FITTED_ROW_COUNT, _FITTED_FEATURE_COUNT = 256, 20, 5
_MAX_CLUSTER_COUNT, _MIN_CLUSTER_ROWS, _CLUSTERED_CHAIN_COUNT = 8, 10, 32
# A distance is unidentified if the ends of its 90% interval differ by more than this factor.
_MAX_QUANTILE_RATIO = 2.0
_NAMED_PAIR_COUNT = 3


def report_embeddings(result: Result) -> Diagnosis:
    """Return the result's diagnosis, with its embeddings and the convergence of fitted values."""
    diagnosis, embeddings = result.diagnosis, _summarize_groups(result)
    clusters, distances = _measure_cluster_distances(result)
    problems, notes = list(diagnosis.problems), list(diagnosis.notes)
    convergence = measure_convergence(
        _compute_fitted_values(result), is_pooled=is_pooled(result.model, result.shape[0])
    )
    summary, r_hat = diagnosis.summary.copy(), get_critical_rhat(convergence.r_hat)
    summary.loc["fitted values"] = (
        r_hat,
        np.median(convergence.ess_bulk),
        np.median(convergence.ess_tail),
    )
    if r_hat > MAX_ROW_RHAT:
        problems.append(
            f"The chains disagree on fitted values: R-hat is {r_hat:.2f} or more for 5% "
            f"of those checked (at most {MAX_ROW_RHAT} is required). Raise chains."
        )
    if len(embeddings) > 1:
        notes.append(
            f"The chains hold {len(embeddings)} different embeddings. embedding_, transform and "
            f"credible regions describe the largest, of weight {embeddings['weight'][0]:.0%}; "
            "predictions average over all."
        )
    if distances["is_unidentified"].any():
        notes.append(_describe_distances(clusters, distances))
    return replace(
        diagnosis,
        problems=problems,
        notes=notes,
        summary=summary,
        embeddings=embeddings,
        row_clusters=clusters,
        cluster_distances=distances,
    )


def _summarize_groups(result: Result) -> pd.DataFrame:
    scalars = {name: v for name, v in select_shared_draws(result.draws).items() if v.shape[2] == 1}
    means = {name: v.mean(axis=1).ravel() for name, v in scalars.items()}
    chains = pd.DataFrame({"lp": result.statistics["lp"].mean(axis=1)} | means)
    groups = chains.groupby(pd.Index(result.embedding_groups, name="embedding"))
    counts = groups.size()
    return pd.DataFrame({"weight": counts / len(chains), "chains": counts}).join(groups.mean())


def _compute_fitted_values(result: Result) -> Array:
    """Return the noiseless values of evenly spaced entries, at the same draws of every chain."""
    (chain_count, draw_count), row_count = result.shape, result.dataset.shape[0]
    rows = select_spaced_indices(row_count, _FITTED_ROW_COUNT)
    varying = np.flatnonzero(result.dataset.column_sd > 0)
    columns = varying[select_spaced_indices(len(varying), _FITTED_FEATURE_COUNT)]

    def predict_entries(point: Point) -> Array:
        predictor, latent = result.factory.build(result.model, point), result.get_latent(point)
        return predictor.predict_outputs(latent[rows], calibrated=False).mean[:, columns].ravel()

    draws = select_spaced_indices(draw_count, max(_FITTED_DRAW_COUNT // chain_count, 2))
    with select_blas_threads(row_count):
        return np.array(
            [
                [predict_entries(result.get_draw(chain, draw)) for draw in draws]
                for chain in range(chain_count)
            ]
        )


def _measure_cluster_distances(result: Result) -> tuple[pd.Series, pd.DataFrame]:
    """Cluster the rows that stay together in every embedding, and compare their centroids."""
    latent = result.draws["latent"]
    count = int(np.clip(latent.shape[2] // _MIN_CLUSTER_ROWS, 1, _MAX_CLUSTER_COUNT))
    labels = cluster_rows(np.hstack([*latent[:_CLUSTERED_CHAIN_COUNT].mean(axis=1)]), count)
    centroids = np.eye(count)[labels].T @ latent / np.bincount(labels)[:, None]
    first, second = np.triu_indices(count, 1)
    distances = np.linalg.norm(centroids[:, :, first] - centroids[:, :, second], axis=3)
    frame = pd.DataFrame(
        np.quantile(distances, [0.05, 0.5, 0.95], axis=(0, 1)).T.reshape(-1, 3),
        pd.MultiIndex.from_arrays([first, second], names=["cluster", "other"]),
        ["5%", "50%", "95%"],
    )
    frame["is_unidentified"] = frame["95%"] > _MAX_QUANTILE_RATIO * frame["5%"]
    expanded = result.model.expand_rows(labels[:, None].astype(float))[:, 0].astype(int)
    return pd.Series(expanded, result.dataset.row_labels, name="cluster"), frame


def _describe_distances(clusters: pd.Series, distances: pd.DataFrame) -> str:
    widest = (distances["95%"] / distances["5%"])[distances["is_unidentified"]].nlargest(
        _NAMED_PAIR_COUNT
    )
    pairs = ", ".join(f"{first} to {second}" for first, second in widest.index)
    return (
        f"The data does not identify {distances['is_unidentified'].sum()} of the {len(distances)} "
        f"distances between {clusters.nunique()} clusters of rows, most of all {pairs}. See "
        "row_clusters and cluster_distances."
    )
