"""Write the records that are missing: `cd tests && python -m reference.generate`.

An existing record is never overwritten. It is the behaviour of release 0.2.0, against which later
code is compared, so deleting one to make a test pass defeats its purpose.

Each record in cases.npz.xz holds these groups of arrays:

    fit         the bytes of a saved fit, which includes the training data
    parameters  perturbed values of the free variables of `model_`, on the constrained scale
    density     the log density at `parameters`, and the observed variables' part of it
    gradients   of the log density, with respect to `parameters`
    inputs      new rows and latent points
    outputs     the saved fit's point predictions at `inputs`

Each record in saved_outputs.npz.xz holds `inputs` and `outputs` for one file in tests/saved.
"""

import io
import lzma
import tempfile
import warnings
from pathlib import Path

import numpy as np
import xarray as xr
from reference import evaluation
from sklearn.base import clone

import bayesmanifold as bm

ROW_COUNT, NEW_ROW_COUNT = 18, 5
SAMPLED_SETTINGS = {"inference": "advi", "draws": 4, "max_iter": 5}


def simulate_dataset(rows, **side_inputs):
    """Return the arguments of `fit`, and the new rows. The offset makes the means matter."""
    rows = 1.5 * rows + 0.7
    assert len(np.unique(np.nan_to_num(rows), axis=0)) == len(rows)
    return {"X": rows[:ROW_COUNT], **side_inputs}, {"rows": rows[ROW_COUNT:]}


def mask_entries(rows):
    mask = np.random.default_rng(1).random(rows.shape) < 0.2
    mask[:, 0] = False
    return np.where(mask, np.nan, rows)


def simulate_datasets():
    total = ROW_COUNT + NEW_ROW_COUNT
    rows, latent = bm.datasets.make_manifold(total, 5, random_state=0)
    labels = np.argsort(np.argsort(latent[:ROW_COUNT, 0])) // 6
    images = bm.datasets.make_manifold(total, 16, random_state=1)[0].reshape(total, 4, 4)
    large_images = bm.datasets.make_manifold(total, 25, random_state=2)[0].reshape(total, 5, 5)
    motion, times = bm.datasets.make_motion(total, 5, random_state=0)
    order = np.random.default_rng(0).permutation(total)
    motion, times, sequences = motion[order], times[order], np.where(order < 12, "a", "b")
    series = {"times": times[:ROW_COUNT], "sequences": sequences[:ROW_COUNT]}
    with_blank_row = mask_entries(motion)
    with_blank_row[4] = np.nan
    circle = bm.datasets.make_circle(total, random_state=0)[0]
    quintic = bm.datasets.make_quintic(total, noise=0.05, random_state=0)[0]
    # These are chosen so that the fits are not degenerate: a plane, or a kernel with no amplitude.
    saddle = bm.datasets.make_saddle(total, noise=0.02, random_state=1)[0]
    smooth = bm.datasets.make_manifold(total, 8, lengthscale=4, noise=0.05, random_state=0)[0]
    datasets = {
        "complete": simulate_dataset(rows),
        "missing": simulate_dataset(mask_entries(rows)),
        "smooth": simulate_dataset(smooth),
        "smooth_missing": simulate_dataset(mask_entries(smooth)),
        "labels": simulate_dataset(rows, y=labels),
        "two_labels": simulate_dataset(rows, y=labels > 0),
        "labels_missing": simulate_dataset(mask_entries(rows), y=labels),
        "images": simulate_dataset(images, y=np.arange(ROW_COUNT) % 3),
        "large_images": simulate_dataset(large_images, y=np.arange(ROW_COUNT) % 2),
        "series": simulate_dataset(motion, **series),
        "series_missing": simulate_dataset(with_blank_row, **series),
        "circle": simulate_dataset(circle),
        "quintic": simulate_dataset(quintic),
        "weighted": simulate_dataset(quintic, sample_weight=np.linspace(0.5, 2, ROW_COUNT)),
        "saddle": simulate_dataset(saddle),
    }
    for name in ("series", "series_missing"):
        datasets[name][1].update(times=times[ROW_COUNT:], sequences=sequences[ROW_COUNT:])
    return datasets


def build_cases():
    """Return {name: (estimator, dataset name)}. A case ending in "_map" has the flat model."""
    prior_mean = np.column_stack([np.linspace(-1, 1, ROW_COUNT), np.zeros(ROW_COUNT)])
    row_prior = {"latent": ("Normal", {"mu": prior_mean, "sigma": [0.5, 1]})}
    custom_priors = {
        "noise_sd": ("HalfNormal", {"sigma": 0.3}),
        "lengthscale": ("Gamma", {"alpha": 4, "beta": 2}),
    }
    custom_kernel = evaluation.build_custom_kernel
    views = {"view_sizes": (3, 5), "n_inducing": 10}
    pooling = {"scales": (1, 2), "input_rank": 4, "cv": None}
    with_both_models = {
        "ppca": (bm.PPCA(), "complete"),
        "ppca_missing": (bm.PPCA(), "missing"),
        "dual_ppca": (bm.DualPPCA(), "complete"),
        "dual_ppca_missing": (bm.DualPPCA(), "missing"),
        "gplvm_rbf": (bm.GPLVM(), "complete"),
        "gplvm_rational_quadratic": (bm.GPLVM(kernel="rational_quadratic"), "complete"),
        "gplvm_sum_ard": (bm.GPLVM(3, kernel="rbf+matern32+linear", ard=True), "complete"),
        "gplvm_missing": (bm.GPLVM(), "missing"),
        "gplvm_inducing": (bm.GPLVM(n_inducing=6), "complete"),
        "gplvm_row_prior": (bm.GPLVM(ard=True, priors=row_prior), "complete"),
        "gplvm_times": (bm.GPLVM(), "series"),
        "gplvm_times_missing": (bm.GPLVM(ard=True), "series_missing"),
        "gplvm_back_kernel": (bm.GPLVM(back_constraint="kernel"), "complete"),
        "gplvm_back_linear": (bm.GPLVM(back_constraint="linear"), "missing"),
        "gplvm_custom_kernel": (bm.GPLVM(kernel=custom_kernel), "complete"),
        "bayesian": (bm.BayesianGPLVM(2, n_inducing=10), "smooth"),
        "multiview": (bm.MultiViewGPLVM(2, **views), "smooth"),
        "discriminative": (bm.DiscriminativeGPLVM(cv=None), "labels"),
        "supervised": (bm.SupervisedGPLVM(cv=None), "labels"),
        "latent_linear": (bm.LatentLinearGPLVM(2, cv=None), "labels"),
        "multi_kernel": (bm.MultiKernelGPLVM(2, activation="tanh", **pooling), "images"),
        "multi_kernel_blocks": (bm.MultiKernelGPLVM(2, block_size=10, **pooling), "images"),
        "curve": (bm.PrincipalCurve(), "quintic"),
        "surface": (bm.PrincipalSurface(), "saddle"),
    }
    with_flat_model = {
        "gplvm_matern32": (bm.GPLVM(kernel="matern32"), "complete"),
        "gplvm_matern52": (bm.GPLVM(kernel="matern52"), "complete"),
        "gplvm_linear": (bm.GPLVM(kernel="linear"), "complete"),
        "gplvm_sum": (bm.GPLVM(kernel="rbf+linear"), "complete"),
        "gplvm_ard": (bm.GPLVM(ard=True), "complete"),
        "gplvm_custom_priors": (bm.GPLVM(priors=custom_priors), "complete"),
        "gplvm_inducing_missing": (bm.GPLVM(kernel="matern32+linear", n_inducing=6), "missing"),
        "gplvm_custom_kernel_inducing": (bm.GPLVM(kernel=custom_kernel, n_inducing=6), "missing"),
        "bayesian_missing": (bm.BayesianGPLVM(2, n_inducing=10), "smooth_missing"),
        "bayesian_row_prior": (bm.BayesianGPLVM(2, n_inducing=10, priors=row_prior), "smooth"),
        "multiview_missing": (bm.MultiViewGPLVM(2, **views), "smooth_missing"),
        "discriminative_back": (bm.DiscriminativeGPLVM(back_constraint=True, cv=None), "labels"),
        "supervised_inducing": (bm.SupervisedGPLVM(n_inducing=6, cv=None), "labels_missing"),
        "latent_linear_blocks": (bm.LatentLinearGPLVM(2, block_size=10, cv=None), "two_labels"),
        "latent_linear_inducing": (bm.LatentLinearGPLVM(2, n_inducing=6, cv=None), "labels"),
        "curve_closed": (bm.PrincipalCurve(closed=True, df=6), "circle"),
        "curve_missing": (bm.PrincipalCurve(df=5), "missing"),
        "curve_weighted": (bm.PrincipalCurve(), "weighted"),
    }
    # Above 400 entries the projection is fixed, and only the hyperparameters are sampled.
    with_proper_model = {"multi_kernel_conditional": (bm.MultiKernelGPLVM(cv=2), "large_images")}
    cases = {
        f"{name}_map": (clone(estimator).set_params(max_iter=10), dataset_name)
        for name, (estimator, dataset_name) in (with_both_models | with_flat_model).items()
    }
    return cases | {
        f"{name}_sampled": (clone(estimator).set_params(**SAMPLED_SETTINGS), dataset_name)
        for name, (estimator, dataset_name) in (with_both_models | with_proper_model).items()
    }


def serialize_fit(fit, directory):
    """Leave out the optional prior groups, which are most of a sampled fit's size."""
    fit.save(directory / "complete.nc")
    with xr.open_datatree(directory / "complete.nc", engine="h5netcdf") as tree:
        reduced = tree.drop_nodes(["prior", "prior_predictive"], errors="ignore")
        reduced.to_netcdf(directory / "reduced.nc", engine="h5netcdf")
    return np.frombuffer((directory / "reduced.nc").read_bytes(), np.uint8)


def perturb_parameters(fit, rng):
    """Move off the optimum, where gradients vanish. Positive variables stay positive."""
    parameters = {}
    for variable in fit.model_.free_RVs:
        values = fit.idata_["posterior"][variable.name].to_numpy()[0, 0]
        noise = 0.1 * rng.normal(size=values.shape)
        is_real = variable.owner.op.name in ("normal", "flat")
        parameters[variable.name] = np.asarray(
            values + noise * values.std() if is_real else values * np.exp(np.abs(noise))
        )
    if isinstance(getattr(fit, "n_inducing", None), int):
        # At the fitted lengthscales the inducing covariance is so ill-conditioned that gradients
        # differ between CPUs by more than DENSITY_TOLERANCE.
        for name in parameters.keys() & {"lengthscale", "label_lengthscale"}:
            parameters[name] = np.asarray(parameters[name] / 3)
    return parameters


def sample_latent_points(fit, rng):
    """Return points between pairs of training rows."""
    first, second = rng.choice(fit.embedding_, (2, NEW_ROW_COUNT))
    return 0.7 * first + 0.3 * second


def write_records(path, records):
    """Compress all records as one stream: the saved fits share most of their bytes."""
    arrays = {
        f"{case}/{group}/{name}": array
        for case, record in records.items()
        for group, members in record.items()
        for name, array in members.items()
    }
    np.savez(buffer := io.BytesIO(), **arrays)
    path.write_bytes(lzma.compress(buffer.getvalue()))


def record_case(case, estimator, arguments, inputs, directory):
    rng = np.random.default_rng(0)
    estimator.set_params(random_state=0, progressbar=False, cores=1).fit(**arguments)
    serialized = {"netcdf": serialize_fit(estimator, directory)}
    fit = evaluation.load_fit(case, {"fit": serialized}, directory)
    parameters = perturb_parameters(fit, rng)
    # The original estimator gives the expected values, so the tests also check `load`.
    density, gradients = evaluation.compile_density(estimator.model_, "numpy")(parameters)
    inputs = inputs | {"latent": sample_latent_points(fit, rng)}
    return {
        "fit": serialized,
        "parameters": parameters,
        "density": density,
        "gradients": gradients,
        "inputs": inputs,
        "outputs": evaluation.compute_predictions(estimator, inputs),
    }


def record_saved_file(path):
    fit = bm.load(path)
    inputs = {
        "rows": fit.idata_["observed_data"]["X"].to_numpy(),
        "latent": sample_latent_points(fit, np.random.default_rng(0)),
    }
    return {"inputs": inputs, "outputs": evaluation.compute_saved_outputs(fit, inputs)}


def write_missing_records():
    datasets = simulate_datasets()
    cases, saved_outputs = (
        evaluation.read_records(path) if path.exists() else {}
        for path in (evaluation.CASE_ARCHIVE, evaluation.SAVED_OUTPUT_ARCHIVE)
    )
    with tempfile.TemporaryDirectory() as directory:
        for case, (estimator, dataset_name) in build_cases().items():
            if case not in cases:
                cases[case] = record_case(case, estimator, *datasets[dataset_name], Path(directory))
    for path in sorted(evaluation.SAVED_DIRECTORY.glob("*.nc")):
        if path.stem not in saved_outputs:
            saved_outputs[path.stem] = record_saved_file(path)
    write_records(evaluation.CASE_ARCHIVE, cases)
    write_records(evaluation.SAVED_OUTPUT_ARCHIVE, saved_outputs)


if __name__ == "__main__":
    warnings.simplefilter("ignore", bm.DiagnosticWarning)
    write_missing_records()
