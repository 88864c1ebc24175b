from . import curves, datasets, models
from .estimators.comparison import compare
from .estimators.curves import PrincipalCurve, PrincipalSurface
from .estimators.gplvm import GPLVM, BayesianGPLVM
from .estimators.linear import PPCA, DualPPCA, FactorAnalysis
from .estimators.loading import load
from .estimators.multiview import MultiViewGPLVM
from .estimators.projection import LatentLinearGPLVM, MultiKernelGPLVM
from .estimators.supervised import DiscriminativeGPLVM, SupervisedGPLVM
from .plots.calibration import plot_calibration
from .plots.curves import plot_curve, plot_features
from .plots.history import animate_history, plot_history
from .plots.labels import plot_kernel_weights, plot_projections, plot_reliability
from .plots.latent import plot_latent
from .plots.loadings import plot_loadings
from .plots.relevance import plot_relevance
from .plots.surface import plot_surface
from .results.diagnostics import Diagnosis, DiagnosticWarning
from .results.loo_pit import compute_loo_pit
from .results.tree_alignment import align_draws

__version__: str
__all__ = [
    "GPLVM",
    "PPCA",
    "BayesianGPLVM",
    "Diagnosis",
    "DiagnosticWarning",
    "DiscriminativeGPLVM",
    "DualPPCA",
    "FactorAnalysis",
    "LatentLinearGPLVM",
    "MultiKernelGPLVM",
    "MultiViewGPLVM",
    "PrincipalCurve",
    "PrincipalSurface",
    "SupervisedGPLVM",
    "align_draws",
    "animate_history",
    "compare",
    "compute_loo_pit",
    "curves",
    "datasets",
    "load",
    "models",
    "plot_calibration",
    "plot_curve",
    "plot_features",
    "plot_history",
    "plot_kernel_weights",
    "plot_latent",
    "plot_loadings",
    "plot_projections",
    "plot_relevance",
    "plot_reliability",
    "plot_surface",
]
