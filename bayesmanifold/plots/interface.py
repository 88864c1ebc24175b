"""What the plots require of an estimator. `hasattr` tests for each optional member."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Protocol

import xarray as xr
from numpy.typing import ArrayLike

from bayesmanifold.backend.linalg import Array
from bayesmanifold.results.result import Result

if TYPE_CHECKING:
    from matplotlib import animation, axes, collections
    from mpl_toolkits import mplot3d

# Aliases are evaluated lazily, so signatures can be inspected without importing Matplotlib.
type Axes = axes.Axes
type Axes3D = mplot3d.Axes3D
type Animation = animation.FuncAnimation
type Markers = collections.PathCollection
type Color = ArrayLike | None
type Features = Sequence[Hashable] | None


class Fitted(Protocol):
    n_components_: int

    @property
    def embedding_(self) -> Array: ...
    @property
    def _fit(self) -> Result: ...
    @property
    def _tree(self) -> xr.DataTree: ...
