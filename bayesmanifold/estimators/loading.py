"""Turn a saved file back into its estimator."""

from os import PathLike
from typing import Any

from bayesmanifold.estimators.curves import PrincipalCurve, PrincipalSurface
from bayesmanifold.estimators.gplvm import GPLVM, BayesianGPLVM
from bayesmanifold.estimators.linear import PPCA, DualPPCA, FactorAnalysis
from bayesmanifold.estimators.multiview import MultiViewGPLVM
from bayesmanifold.estimators.projection import LatentLinearGPLVM, MultiKernelGPLVM
from bayesmanifold.estimators.supervised import DiscriminativeGPLVM, SupervisedGPLVM
from bayesmanifold.io import keys, netcdf

_ESTIMATORS: dict[str, Any] = {
    estimator.__name__: estimator
    for estimator in (
        PPCA,
        FactorAnalysis,
        DualPPCA,
        GPLVM,
        BayesianGPLVM,
        MultiViewGPLVM,
        DiscriminativeGPLVM,
        SupervisedGPLVM,
        LatentLinearGPLVM,
        MultiKernelGPLVM,
        PrincipalCurve,
        PrincipalSurface,
    )
}


def load(path: str | PathLike[str], **functions: Any) -> Any:
    """Read a fit that `save` wrote. No code in the file is run.

    A setting that was a function is passed again, as in `load(path, kernel=my_kernel)`.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, foreign, or from a newer release.
    """
    tree, name, settings = netcdf.read_file(path, _ESTIMATORS)
    needed = [key for key, value in settings.items() if value == keys.CALLABLE]
    if set(functions) != set(needed):
        call = ", ".join([repr(str(path)), *(f"{key}=..." for key in needed)])
        raise ValueError(f"A file holds no functions, so load this fit with load({call}).")
    try:
        return _ESTIMATORS[name](**settings | functions)._restore(tree)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: part of the fit is missing ({error}).") from error
