"""Every estimator, inference method and call, ranked by its time in excess of the arithmetic."""

import argparse
import subprocess
import sys

import numpy as np
import pandas as pd
from common import print_metrics, run_script, time_median

ESTIMATORS = [
    *["PPCA", "FactorAnalysis", "DualPPCA", "GPLVM", "BayesianGPLVM", "MultiViewGPLVM"],
    *["row_prior", "times", "back_constraint"],
    *["DiscriminativeGPLVM", "SupervisedGPLVM", "LatentLinearGPLVM", "MultiKernelGPLVM"],
    *["PrincipalCurve", "PrincipalSurface"],
]
ROW_COUNTS = {"map": [100, 1000, 10_000], "advi": [60, 200], "nuts": [60, 200]}
AXES = ["none", "features", "components", "classes", "missing"]
PER_ROW_CALLS = "transform|impute|score|sample|predict|decision|forecast|compare"


def measure_imports():
    def time_command(code):
        return time_median(lambda: subprocess.run([sys.executable, "-c", code], check=True), 7)

    print_metrics(
        "import",
        ours=time_command("import bayesmanifold"),
        pymc_and_sklearn=time_command("import pymc, sklearn"),
    )


def measure_estimator(name, inference, row_count, axis, flops):
    result = run_script("workers/wide.py", name, inference, row_count, axis, MPLBACKEND="agg")
    rows = [[call, *times, np.nan][:3] for call, times in result["seconds"].items()]
    frame = pd.DataFrame(rows, columns=["call", "first", "later"])
    row_operations = result["operations"]["rows"] * frame["call"].str.contains(PER_ROW_CALLS)
    frame["arithmetic"] = (
        np.where(frame["call"] == "fit", result["operations"]["fit"], row_operations) / flops
    )
    slowest = frame[1:].nlargest(3, "first").set_index("call")["first"].round(2).to_dict()
    print_metrics(
        f"{name} {inference} {row_count}", fit=frame["first"][0], peak_gb=result["peak"], **slowest
    )
    return frame.assign(estimator=name, inference=inference, rows=row_count, peak_gb=result["peak"])


def print_rankings(timings):
    timings = timings.set_index(["estimator", "inference", "call", "rows"])
    overheads = timings.assign(overhead=timings["first"] - timings["arithmetic"]).nlargest(
        25, "overhead"
    )
    print("\nThe largest overheads, in seconds:", overheads.round(2).to_string(), sep="\n")
    by_size = timings.query("inference == 'map'")[["first", "arithmetic"]].unstack("rows")
    if {1000, 10_000} <= set(by_size["first"]):
        growth = by_size.xs(10_000, level="rows", axis=1) / by_size.xs(1000, level="rows", axis=1)
        growth = growth[by_size["first", 10_000] > 0.5].nlargest(10, "first")
        print(
            "\nThe largest growth from 1000 to 10,000 rows:", growth.round(1).to_string(), sep="\n"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    parser.add_argument(
        "--inference", nargs="+", choices=list(ROW_COUNTS), default=list(ROW_COUNTS)
    )
    parser.add_argument("--rows", nargs="+", type=int, help="overrides each method's row counts")
    parser.add_argument(
        "--axis",
        choices=AXES,
        default="none",
        help="ten times the features, components or classes, or a missing pattern for each column",
    )
    parser.add_argument("--csv", help="where to write every timing")
    arguments = parser.parse_args()
    measure_imports()
    square = np.ones((1500, 1500))
    flops = 2 * 1500**3 / time_median(lambda: square @ square.copy())
    print_metrics("matrix product", gflops=flops / 1e9)
    timings = pd.concat(
        measure_estimator(name, inference, row_count, arguments.axis, flops)
        for inference in arguments.inference
        for row_count in arguments.rows or ROW_COUNTS[inference]
        for name in arguments.only
    )
    if arguments.csv:
        timings.to_csv(arguments.csv, index=False)
    print_rankings(timings)
