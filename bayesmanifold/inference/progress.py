"""The progress bar."""

import sys
import threading
from collections.abc import Iterable

from tqdm import tqdm


def _is_interactive() -> bool:
    """Return whether stderr is a terminal, or this process is a notebook's kernel."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_ipython(), "kernel") or getattr(sys.stderr, "isatty", lambda: False)()


class Progress(tqdm):
    """A transient bar, shown in a terminal or notebook once a fit has run for two seconds."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the fit
    _lock = threading.RLock()  # tqdm's own is shared with forked processes, and can block them

    def __init__(self, label: str, enabled: bool, unit: str, items: Iterable | None = None) -> None:
        disable = not (enabled and _is_interactive())
        super().__init__(items, desc=label, unit=f" {unit}", disable=disable, delay=2, leave=False)
