"""Probabilistic PCA, the GPLVM and principal curves as fast PyMC models."""

from importlib.metadata import version

import lazy_loader

# These two set up logging and BLAS's thread pools, which must not happen later and unseen.
import pymc  # noqa: F401
import scipy.linalg  # noqa: F401

__version__ = version("bayesmanifold")
# The stub lists the public names, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
