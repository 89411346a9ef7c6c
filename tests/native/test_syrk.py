import numpy as np
import pytest
import torch

from graphon_mv.native.syrk import UpperProduct


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 101, 101), (2, 90, 7), (3, 331, 200)])
def test_it_adds_each_entry_of_the_upper_triangle_once(shape, threads, dtype, set_threads):
    set_threads(threads)
    a, b = torch.tensor(np.random.default_rng(0).random((2, *shape)), dtype=dtype)
    expected = ((0.5 * a @ b.mT + 2 * a @ a.mT + b @ a.mT) / shape[2]).triu()
    for mirrored in False, True:
        out = torch.full((*shape[:2], shape[1]), torch.nan, dtype=dtype)
        product = UpperProduct(out, mirrored)
        product.add(a, b, 0, 0.5)
        product.add(a, a, 1, 2.0)
        product.add(b.mT.contiguous().mT, a, 1, 1.0)
        torch.testing.assert_close(out.triu(), expected)
    assert torch.equal(out, out.mT)


def test_factors_of_another_shape_never_reach_blas():
    product, factor = UpperProduct(torch.empty(2, 9, 9)), torch.ones(2, 9, 3)
    for left, right in (factor, factor[..., :2]), (factor[:1], factor[:1]):
        with pytest.raises(ValueError, match="do not fit"):
            product.add(left, right, 0, 1.0)


def test_very_many_cores_do_not_all_call_blas_at_once(set_threads, monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 200)
    set_threads(200)
    a = torch.tensor(np.random.default_rng(0).random((1, 1000, 20)))
    product = UpperProduct(torch.empty(1, 1000, 1000, dtype=a.dtype), mirrored=True)
    product.add(a, a, 0, 20.0)
    set_threads(1)
    assert product._loop._threads == 64
    torch.testing.assert_close(product.out, a @ a.mT)
