"""LOO-PIT for the entries of a data matrix whose likelihood has a term for each row."""

import arviz as az
import xarray as xr


def compute_loo_pit(idata: xr.DataTree) -> xr.DataArray:
    """Return each entry's probability integral transform, with its whole row left out.

    This calls `arviz.loo_pit`, which by itself cannot apply a row's importance weights to each of
    its entries, needs a replicate for every draw, and gives a missing entry the value 0.

    Parameters
    ----------
    idata : xarray.DataTree
        The `idata_` of a sampled `PPCA`, `FactorAnalysis`, principal curve or surface.

    Returns
    -------
    xarray.DataArray with dimensions (row, feature)
        NaN where X is missing. Each column is uniform if the model is well specified; the
        entries of one row are dependent.

    Raises
    ------
    ValueError
        If `idata` has no log-likelihood term for each row.
    """
    terms = idata["log_likelihood"].get("X") if "log_likelihood" in idata else None
    if terms is None or "row" not in terms.dims:
        raise ValueError(
            "LOO-PIT needs a log-likelihood term for each row, and idata has none. "
            "Check this fit on held-out rows instead, with plot_calibration."
        )
    observed, replicates = idata["observed_data"]["X"], idata["posterior_predictive"]["X"]
    terms = terms.sel(chain=replicates["chain"], draw=replicates["draw"])
    # `az.loo` smooths each row's weights, and warns of a high Pareto k.
    thinned = xr.DataTree.from_dict({"log_likelihood": terms.to_dataset()})
    loo = az.loo(thinned, pointwise=True, reff=1.0)
    log_weights = loo.log_weights.expand_dims(feature=observed.sizes["feature"])
    return az.loo_pit(idata, "X", log_weights, loo.pareto_k)["X"].where(observed.notnull())
