from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from graphon_mv.objectives.gram import Gram


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 101, 101), (2, 90, 7), (3, 131, 200)])
def test_it_adds_to_the_upper_triangle_alone(shape, threads, dtype, set_threads):
    set_threads(threads)
    factor = torch.tensor(np.random.default_rng(0).random(shape), dtype=dtype)
    out = torch.full((*shape[:2], shape[1]), torch.nan, dtype=dtype)
    gram = Gram(out)
    gram.add(factor, 0, 0.5)
    gram.add(factor.mT.contiguous().mT, 1, 2.0)
    torch.testing.assert_close(out.triu(), 2.5 * (factor @ factor.mT).triu())
    assert torch.equal(out.isnan(), torch.ones_like(out).tril(-1).bool())


def test_blas_keeps_its_thread_counts(set_threads):
    def products(_):
        factor = torch.ones(1, 100, 100, dtype=torch.float64)
        gram = Gram(torch.empty_like(factor))
        for _ in range(200):
            gram.add(factor, 0, 1.0)

    set_threads(1)
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(products, range(6)))
        assert threadpool_info() == before
