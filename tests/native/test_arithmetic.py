import numba
import numpy as np
import pytest
import torch

from graphon_mv.native.compiling import inlined
from graphon_mv.native.load_store import load, store


@inlined
def everything(x, y):
    return (
        *(x + y, x - y, x * y, x / y, -x, 1 - x, x**2, x**y, 2**x, abs(x), torch.abs(x)),
        *(torch.sqrt(x), torch.round(x), torch.floor(x), torch.ceil(x), torch.sign(x)),
        *(torch.relu(x), torch.clamp(x, 0.1, 0.7), torch.clamp_min(x, 0), torch.clamp_max(x, 1)),
        *(torch.minimum(x, y), torch.maximum(x, y), torch.where(x < y, x, y)),
        *(torch.where((x >= 0) & ~(x > y), 1.0, y), torch.where((x <= y) | (x == 1), x, 0.5)),
        *(torch.where(x != y, x, 3), torch.log(x), torch.log1p(x), torch.exp(x), torch.expm1(x)),
        *(torch.sin(x), torch.cos(x), torch.tan(x), torch.atan(x), torch.tanh(x)),
        *(torch.erf(x), torch.erfc(x), torch.erfinv(x)),
    )


@numba.njit
def on_lanes(x, y, out):
    for start in range(0, len(x), 2):
        for k, result in enumerate(everything(load(x, start, 2, 2), load(y, start, 2, 2))):
            store(out[k], start, result, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lanes_give_what_torch_gives_to_the_precision_of_their_type(dtype):
    rng = np.random.default_rng(0)
    special = [0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan]
    tiny = 10 ** rng.uniform(-16, 0, 100)
    x = np.concatenate([np.repeat(special, 8), rng.uniform(-2, 2, 400), tiny, tiny**2, 1 - tiny])
    y = np.concatenate([np.tile(special, 8), rng.uniform(-2, 2, 700)])
    x, y = x.astype(dtype), y.astype(dtype)
    expected = torch.stack(everything(torch.tensor(x), torch.tensor(y))).numpy()
    out = np.empty_like(expected)
    on_lanes(x, y, out)
    for k in range(len(out)):
        np.testing.assert_allclose(out[k], expected[k], rtol=8 * np.finfo(dtype).eps, err_msg=k)
