"""A progress bar for long work on a terminal or in a notebook; silence anywhere else."""

import sys
from typing import Any

from tqdm import tqdm


def progress(description: str, total: float, unit: str = "step") -> Any:
    """A ``tqdm`` context that appears after a second, and leaves nothing behind."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=isinstance(total, float),
        delay=1,
        leave=False,
        disable=not watched,
    )
