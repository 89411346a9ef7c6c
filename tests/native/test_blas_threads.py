import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from graphon_mv.native.blas_threads import one_blas_thread


def sizes():
    return {
        pool["num_threads"]
        for pool in threadpool_info()
        if (pool["internal_api"], pool.get("threading_layer")) == ("openblas", "pthreads")
    }


def sizes_inside():
    with one_blas_thread:
        return sizes()


pytestmark = pytest.mark.skipif(not sizes(), reason="this BLAS has no threads of its own")


def test_any_thread_may_be_the_first_in_or_the_last_out():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        assert sizes_inside() == other.submit(sizes_inside).result() == {1}
        assert sizes() == {2}
        with one_blas_thread:
            other.submit(one_blas_thread.__enter__).result()
        assert sizes() == {1}
        other.submit(one_blas_thread.__exit__).result()
        assert sizes() == {2}


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_a_lock_that_was_held_at_the_fork():
    with one_blas_thread._lock, multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(sizes_inside).get(timeout=60) == {1}
