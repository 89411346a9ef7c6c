"""A user's program, for a new process with four threads: what do our runs leave behind in it?"""

import multiprocessing
import os
import random
import signal
import sys
import traceback

import numba
import numpy as np
import psutil
import scipy.linalg  # noqa: F401  # Its BLAS starts threads as it loads.
import torch
from threadpoolctl import threadpool_info

import graphon_mv as gmv

problem = gmv.Problem(gmv.triangle() - gmv.edge(), 0.5, sigma=0.25, box=(0, 1))


def run(n):
    return gmv.pnsgd(problem, 0.2, n=n, step=0.1, rng=0).weights.values


def state():
    return {
        "generators": (
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            torch.get_rng_state().tolist(),
        ),
        "torch": (torch.get_num_threads(), torch.get_default_dtype()),
        "pools": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
        "start method": multiprocessing.get_start_method(allow_none=True),
        "numba's pool": numba.np.ufunc.parallel._is_initialized,
    }


@numba.njit(parallel=True)
def users_sum(n):
    total = 0
    for k in numba.prange(n):
        total += k
    return total


def in_child(work):
    if not (child := os.fork()):
        signal.alarm(200)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, work


def use_threads():
    torch.set_num_threads(2)
    assert torch.ones(10**6).sum() == 10**6
    np.testing.assert_allclose(run(300), large, atol=1e-12)
    assert users_sum(100) == 4950


def threads():
    return psutil.Process().num_threads()


torch.set_num_threads(4)
before, idle = state(), threads()
run(4)
assert threads() == idle, f"a small run started {threads() - idle} threads"
assert state() == before

sys.stderr.isatty = lambda: True  # With a progress bar from here on.
torch.set_num_threads(1)
large = run(300)
torch.set_num_threads(4)
in_child(use_threads)

idle = threads()  # BLAS ends its threads at a fork, and starts them again when it is next called.
np.testing.assert_allclose(run(300), large, atol=1e-12)
own = sum(
    pool["num_threads"] - 1
    for pool in threadpool_info()
    if pool.get("threading_layer") == "pthreads"
)
assert 3 <= threads() - idle <= 3 + own, f"four threads became {threads() - idle + 1}"
assert state() == before
if hasattr(gmv.native.threads._torch, "omp_pause_resource_all"):
    in_child(use_threads)
    in_child(lambda: np.testing.assert_equal(torch.get_num_threads(), 4))

numba.set_num_threads(2)
run(300)
assert numba.get_num_threads() == 2
print("as found")
