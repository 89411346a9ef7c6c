"""Running a kernel on as many threads as torch uses.

On Linux numba's parallel loops run in torch's own OpenMP pool, so the two never compete.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.compiling import compiled

#: Below this many entries a second thread costs more than it saves.
_ENTRIES_PER_THREAD = 2048

# numba's pool without OpenMP aborts if two Python threads enter it at once.
_pool = threading.Lock()

if sys.platform == "darwin":  # There numba and torch would each bring an OpenMP of their own.
    numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]

if sys.platform != "win32":  # OpenMP's threads do not survive a fork: a child that uses them hangs.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Kernel:
    """Calls ``task(*formulas, thread, threads, *arguments)`` once on each thread.

    ``formulas`` are functions to inline, such as a wall rule. ``entries`` is the size of the work.
    """

    def __init__(
        self,
        task: Callable[..., float],
        formulas: tuple[Callable[..., Any], Callable[..., Any]],
        dtype: torch.dtype,
        entries: int,
    ) -> None:
        wanted = torch.get_num_threads()
        self.threads = max(
            1, min(wanted, numba.config.NUMBA_NUM_THREADS, entries // _ENTRIES_PER_THREAD)
        )
        numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != wanted:  # Starting numba's pool resets OpenMP's count.
            torch.set_num_threads(wanted)
        self._run = _launcher(task, *formulas, dtype)

    def working_space(self, *shape: int, dtype: type) -> Array:
        """An array for each thread, padded so that no two share a cache line."""
        return np.zeros((self.threads, *shape[:-1], shape[-1] + 16), dtype=dtype)

    def __call__(self, *arguments: Any) -> float:
        """The sum of what the threads return."""
        if self.threads == 1:
            return self._run(1, arguments)
        with _pool:
            return self._run(self.threads, arguments)


@cache
def _launcher(task: Any, first: Any, second: Any, dtype: torch.dtype) -> Any:
    def run(threads: int, arguments: tuple[Any, ...]) -> float:
        if threads == 1:
            return task(first, second, 0, threads, *arguments)
        total = 0.0
        for thread in numba.prange(threads):
            total += task(first, second, numba.int64(thread), threads, *arguments)
        return total

    # numba files code under this name, and would not notice an edit to anything that is inlined.
    parts = task.__name__, first.__name__, second.__name__, str(dtype), _source_digest()
    run.__qualname__ = "_".join(parts).replace(".", "_")
    return compiled(run, parallel=True)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
