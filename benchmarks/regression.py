"""The headline benchmarks in this checkout and in a baseline checkout, in alternating processes.

Each value is the median over the repeats, and each ratio is this checkout's over the baseline's.
"""

import argparse
from pathlib import Path

import pandas as pd
from common import print_metrics, run_script, time_cold_start
from regression_cases import CASES

SCRIPT = "regression_cases.py"


def check_checkout(checkout):
    """Exit unless PYTHONPATH selects the package in `checkout`. This also compiles its bytecode."""
    imported = Path(run_script(SCRIPT, PYTHONPATH=str(checkout)))
    if imported.parents[1] != checkout:
        raise SystemExit(f"Expected bayesmanifold in {checkout}, but {imported} was imported.")


def run_case(name, checkout, data_directory, seed):
    if name == "cold_start":
        seconds, log_likelihood = time_cold_start("ours", PYTHONPATH=str(checkout))
        return {"seconds": seconds, "log_likelihood": log_likelihood}
    return run_script(SCRIPT, name, data_directory, seed, PYTHONPATH=str(checkout))


def main():
    names = [*CASES, "cold_start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory of .npz data sets")
    parser.add_argument("baseline_checkout", type=Path, help="root of the checkout to compare with")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=1, help="each repeat has its own seed")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1; got {arguments.repeats}")
    checkouts = {
        "current": Path(__file__).resolve().parents[1],
        "baseline": arguments.baseline_checkout.resolve(),
    }
    for checkout in checkouts.values():
        check_checkout(checkout)

    records = []
    for name in arguments.only:
        for seed in range(arguments.repeats):
            # Reversing the order in every other repeat cancels a drift in the machine's speed.
            for side in list(checkouts)[:: (-1) ** seed]:
                metrics = run_case(name, checkouts[side], arguments.data, seed)
                print_metrics(f"{name}, {side}", **metrics)
                records += [(name, metric, side, value) for metric, value in metrics.items()]
    frame = pd.DataFrame(records, columns=["case", "metric", "checkout", "value"])
    summary = frame.pivot_table("value", ["case", "metric"], "checkout", "median", sort=False)
    summary["ratio"] = (summary["current"] / summary["baseline"]).round(3)
    print("", summary.to_string(float_format="{:.6g}".format), sep="\n")


if __name__ == "__main__":
    main()
