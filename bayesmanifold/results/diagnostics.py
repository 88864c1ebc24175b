"""Whether a fit can be trusted, in figures and in plain words."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from bayesmanifold.backend.linalg import Array

_NAMED_ROWS = 10
NOMINAL_COVERAGE = 0.9
NEW_ROWS, TRAINING_ROWS = "new rows", "training rows"


class DiagnosticWarning(ConvergenceWarning):
    """A fit failed a check. `diagnose()` has the details."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """A fit's checks. Print it for the advice.

    Attributes
    ----------
    problems
        What makes the fit untrustworthy, and what to do about it.
    notes
        What to bear in mind about a fit that passes.
    summary
        For NUTS, each variable's worst `r_hat`, `ess_bulk` and `ess_tail`. R-hat is nested if a
        GP model has 16 chains or more.
    unmixed_rows
        The labels of the rows whose coordinates have R-hat above 1.05, the worst first.
    divergences, max_depth_count, bfmi
        For NUTS, the counts of steps that diverged and that reached the tree depth limit, and each
        chain's energy statistic.
    embeddings
        For a GP model's NUTS, by group of chains: its `weight`, and its mean hyperparameters.
    row_clusters, cluster_distances
        Each row's cluster, and each pair's distance: its quantiles, and `is_unidentified`.
    coverage, error_ratio : float
        For masked entries of held-out rows, the fraction inside their 90% intervals, and the RMSE
        over the column mean's, with each feature at unit variance. NaN without a held-out check.
    held_out
        The count of `entries`, and those two figures with their standard errors: for "new rows",
        and for masked entries of "training rows" if the data has missing values.
    feature_coverage
        By feature, the new rows' `entries` and `coverage`.
    calibration
        By nominal level, the new rows' `coverage` and `coverage_se`.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    summary: pd.DataFrame = field(default_factory=pd.DataFrame)
    unmixed_rows: list[Any] = field(default_factory=list)
    divergences: int = 0
    bfmi: Array = field(default_factory=lambda: np.empty(0))
    max_depth_count: int = 0
    embeddings: pd.DataFrame = field(default_factory=pd.DataFrame)
    row_clusters: pd.Series = field(default_factory=pd.Series)
    cluster_distances: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: About how many times longer the chains must be to pass.
    shortfall: float = 0.0
    held_out: pd.DataFrame = field(default_factory=pd.DataFrame)
    feature_coverage: pd.DataFrame = field(default_factory=pd.DataFrame)
    calibration: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def coverage(self) -> float:
        return np.nan if self.held_out.empty else float(self.held_out["coverage"][NEW_ROWS])

    @property
    def error_ratio(self) -> float:
        return np.nan if self.held_out.empty else float(self.held_out["error_ratio"][NEW_ROWS])

    def add_held_out(self, other: Diagnosis) -> Diagnosis:
        """Return this diagnosis with the messages and the held-out figures of `other`."""
        return replace(
            self,
            problems=self.problems + other.problems,
            notes=self.notes + other.notes,
            held_out=other.held_out,
            feature_coverage=other.feature_coverage,
            calibration=other.calibration,
        )

    def __repr__(self) -> str:
        lines = ["All checks passed." if self.ok else "Do not rely on this fit yet."]
        if not self.summary.empty:
            shown = self.summary.to_string(
                float_format="{:.0f}".format, formatters={"r_hat": "{:.3f}".format}
            )
            lines += [shown, f"{self.divergences} divergences; lowest BFMI {self.bfmi.min():.2f}"]
        lines += [
            f"{row['entries']:,.0f} held-out entries in {name}: {NOMINAL_COVERAGE:.0%} intervals "
            f"cover {row['coverage']:.1%}; RMSE {row['error_ratio']:.2f} times the column mean's"
            for name, row in self.held_out.iterrows()
        ]
        return "\n".join(lines + [f"- {line}" for line in self.problems + self.notes])


def join_labels(labels: list[Any]) -> str:
    """Name the first few."""
    return ", ".join(map(repr, labels[:_NAMED_ROWS])) + " and others" * (len(labels) > _NAMED_ROWS)


def diagnose_optimizer(inference: str, converged: bool, n_iter: int) -> Diagnosis:
    """Diagnose MAP or ADVI."""
    problem = f"{inference.upper()} had not converged after {n_iter} iterations. Raise max_iter."
    note = {
        "map": "A point estimate gives its parameters no intervals: use inference='nuts'.",
        "advi": "ADVI fits one mode, and its intervals are approximate: check them by NUTS.",
    }
    return Diagnosis([] if converged else [problem], [note[inference]])
