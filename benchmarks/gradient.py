"""One value and gradient of a GPLVM, compared with GPy, GPflow and GPyTorch."""

import sys

from common import THREAD_COUNTS, parse_arguments, print_metrics, run_script

CASES = {
    "1000": ("exact", 1000),
    "3000": ("exact", 3000),
    "sparse": ("sparse", 10_000),
    "bayesian": ("bayesian", 10_000),
}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, CASES, data=False, peers=True)
    pythons = {
        "gpy": sys.executable,
        "gpflow": arguments.peer_python,
        "gpytorch": arguments.peer_python,
    }
    for name in arguments.only:
        case = CASES[name]
        print_metrics(f"{name}, ours", **run_script("workers/gradient.py", "bayesmanifold", *case))
        for peer, python in list(pythons.items())[: 3 if "exact" in case else 2]:
            runs = [
                run_script("workers/gradient.py", peer, *case, python=python, threads=threads)
                for threads in THREAD_COUNTS
            ]
            print_metrics(f"{name}, {peer}", seconds=min(run["seconds"] for run in runs))
