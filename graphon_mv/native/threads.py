"""Running a loop on as many threads as torch uses.

On Linux numba's parallel loops run in torch's own OpenMP pool, so the two never compete.
"""

import os
import sys

import numba
import torch

#: Below this many entries a second thread costs more than it saves.
_ENTRIES_PER_THREAD = 2048


if sys.platform == "darwin":  # There numba and torch would each bring an OpenMP of their own.
    numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]

if sys.platform != "win32":  # OpenMP's threads do not survive a fork: a child that uses them hangs.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def threads_for(entries: int) -> int:
    """The threads to use on this much work. It starts numba's pool."""
    wanted = torch.get_num_threads()
    available = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(available)
    if torch.get_num_threads() != wanted:  # Starting numba's pool resets OpenMP's count.
        torch.set_num_threads(wanted)
    return max(1, min(available, entries // _ENTRIES_PER_THREAD))
