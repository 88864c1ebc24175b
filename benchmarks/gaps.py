"""Gaps in time series, beside linear interpolation. Five families of simulated signals."""

import warnings

import numpy as np
import pandas as pd
from common import compute_coverage, compute_rmse, parse_arguments, print_metrics
from scipy import signal
from scipy.integrate import odeint

import bayesmanifold as bm

TIMES, FEATURE_COUNT, SEED_COUNT = np.arange(200.0), 6, 3


def simulate_lorenz(rng):
    def compute_velocity(state, _):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    states = odeint(compute_velocity, rng.normal([1, 1, 20]), 5 + TIMES / 40)
    return states @ rng.normal(size=(3, FEATURE_COUNT))


def simulate_chirps(rng):
    rates = rng.uniform(0.02, 0.08, FEATURE_COUNT)
    return np.column_stack([signal.chirp(TIMES, 0.005, TIMES[-1], rate) for rate in rates])


def simulate_sawtooth(rng):
    return signal.sawtooth(TIMES[:, None] / 7 + rng.uniform(0, 6, FEATURE_COUNT), 0.8)


def simulate_pulses(rng):
    """Random pulses, each with an exponential decay."""
    pulses = rng.exponential(size=(len(TIMES), 3)) * (rng.random((len(TIMES), 3)) < 0.08)
    return signal.lfilter([1], [1, -0.85], pulses, axis=0) @ rng.normal(size=(3, FEATURE_COUNT))


def simulate_inertia(rng):
    """Independent motions with random accelerations."""
    accelerations = rng.normal(size=(len(TIMES), FEATURE_COUNT))
    return signal.lfilter([1], [1, -1.8, 0.82], accelerations, axis=0)


def evaluate_gaps(simulate, seed):
    """Gaps have one to eight rows, and the noise is a tenth of each feature's SD."""
    rng = np.random.default_rng(seed)
    X = simulate(rng)
    X, is_gap = rng.normal(X / X.std(axis=0), 0.1), np.zeros(len(X), bool)
    for start in range(10, len(X) - 10, 20):
        is_gap[start : start + rng.integers(1, 9)] = True
    masked = np.where(is_gap[:, None], np.nan, X)
    mean, sd = bm.GPLVM(random_state=0).fit(masked, times=TIMES).impute(masked, return_std=True)
    baseline = compute_rmse(pd.DataFrame(masked).interpolate().to_numpy(), X, is_gap)
    return compute_rmse(mean, X, is_gap) / baseline, compute_coverage(mean, sd, X, is_gap)


CASES = {
    "lorenz": simulate_lorenz,
    "chirps": simulate_chirps,
    "sawtooth": simulate_sawtooth,
    "pulses": simulate_pulses,
    "inertia": simulate_inertia,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case in parse_arguments(__doc__, CASES, data=False).only:
        ratios, coverages = np.transpose([evaluate_gaps(CASES[case], s) for s in range(SEED_COUNT)])
        print_metrics(
            case, ratio=ratios.mean(), worst_ratio=ratios.max(), coverage=coverages.mean()
        )
