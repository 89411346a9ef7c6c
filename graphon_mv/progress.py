"""A progress bar for long work on a terminal or in a notebook; silence anywhere else."""

import sys
from typing import Any

from tqdm import std, tqdm


class _Bar(tqdm):
    """tqdm without its monitor thread, and without the lock that fixes the start method."""

    monitor_interval = 0


_Bar.set_lock(std.TqdmDefaultWriteLock.th_lock)  # type: ignore[attr-defined]
_SILENT = _Bar(disable=True)


def progress(description: str, total: float, unit: str = "step") -> Any:
    """A ``tqdm`` context that appears after a second, and leaves nothing behind."""
    if not ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())):
        return _SILENT
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=isinstance(total, float),
        delay=1,
        miniters=0,
        leave=False,
    )
