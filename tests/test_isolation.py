"""Fitting, loading and an interrupted save have no side effects."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from family import fit, ignore_diagnostic_warnings
from numpy.testing import assert_array_equal

import bayesmanifold as bm

ignore_fork_warning = pytest.mark.filterwarnings("ignore:.* is multi-?threaded")
FORK = multiprocessing.get_context("fork")


def test_ordinary_calls_print_nothing_and_preserve_global_state(tmp_path):
    script = Path(__file__).with_name("ordinary_calls.py")
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("changed: []\n", "")


def fit_embedding(name, seed):
    return fit(name, bm.datasets.make_manifold(25, 4, random_state=seed)[0]).embedding_


@ignore_fork_warning
@ignore_diagnostic_warnings
def test_parallel_fits_match_sequential_fits():
    jobs = ["gplvm", "gplvm", "supervised", "curve"], [0, 1, 0, 0]
    with ProcessPoolExecutor(2, FORK) as pool:
        for parallel, sequential in zip(
            pool.map(fit_embedding, *jobs), map(fit_embedding, *jobs, strict=True), strict=True
        ):
            assert_array_equal(parallel, sequential)


def save_until_killed(fitted, path, last_write):
    write, writes = h5py.Group.create_dataset, []

    def count_writes(*arguments, **options):
        writes.append(1)
        if len(writes) == last_write:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(*arguments, **options)

    h5py.Group.create_dataset = count_writes
    fitted.save(path)


@ignore_fork_warning
@pytest.mark.parametrize("last_write", [1, 8])
def test_process_killed_during_save_preserves_existing_file(X_complete, last_write, tmp_path):
    bm.PPCA().fit(X_complete).save(path := tmp_path / "fit.nc")
    original_bytes = path.read_bytes()
    process = FORK.Process(
        target=save_until_killed, args=(bm.DualPPCA().fit(X_complete), path, last_write)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"priors": {"noise_sd": ["os.system", {}]}}, "not one of PyMC's continuous"),
        ({"priors": {"noise_sd": ["CustomDist", {}]}}, "not one of PyMC's continuous"),
        ({"priors": {"latent": ["__builtins__", {}]}}, "not one of PyMC's continuous"),
        ({"priors": {"noise_sd": ["HalfNormal", {"sigma": "open('ran', 'w')"}]}}, "plain numbers"),
        ({"kernel": "open('ran', 'w')"}, "kernel must be one of"),
        ({"__class__": "x"}, "damaged"),
    ],
)
def test_load_never_executes_saved_settings(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fit.nc").write_bytes((Path(__file__).parent / "saved/gplvm_map.nc").read_bytes())
    with h5py.File("fit.nc", "r+") as file:
        file.attrs["settings"] = json.dumps(json.loads(file.attrs["settings"]) | settings)
    with pytest.raises(ValueError, match=message):
        bm.load("fit.nc")
    assert os.listdir() == ["fit.nc"]


def test_file_has_no_pickle_and_load_rejects_unknown_estimator(X_complete, tmp_path):
    bm.PPCA().fit(X_complete).save(path := tmp_path / "fit.nc")
    with h5py.File(path, "r+") as file:
        kinds = set()
        file.visititems(lambda _, item: kinds.add(getattr(item, "dtype", np.dtype(int)).kind))
        file.attrs["estimator"] = "subprocess.Popen"
    assert kinds <= set("if")
    with pytest.raises(ValueError, match="which this release lacks"):
        bm.load(path)
