"""G + Gᵀ in one pass, by tiles that stay in the cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.native.loops import Loop
from graphon_mv.native.squares import SIDE, load_square, store_square, transpose
from graphon_mv.native.threads import threads_for

_TILE = 64
#: On fewer entries torch is done before a loop has been set up.
_FEWEST = 2**15
_NO_FORMULAS: Any = None, None


def add_transpose(matrices: Tensor, weight: float = 1.0, out: Tensor | None = None) -> Tensor:
    """``weight``·(G + Gᵀ) for each square matrix G. ``out``, if given, is contiguous."""
    n, size = matrices.size(-1), matrices.numel()
    if size < _FEWEST or matrices.requires_grad or not matrices.is_cpu:
        doubled = torch.add(matrices, matrices.mT, out=out)
        return doubled if weight == 1 else doubled.mul_(weight)
    out = matrices.new_empty(matrices.shape) if out is None else out
    source = matrices.numpy()
    # Autograd often gives the transpose of a contiguous matrix, which has the same sum.
    source = source.mT if source.mT.flags.c_contiguous else np.ascontiguousarray(source)
    tiles, loss = size // n**2 * (-(-n // _TILE)) ** 2, 2e-9 * size  # Measured.
    loop = Loop(_add_tile, _NO_FORMULAS, threads_for(size // 8), tiles, _add_all, loss)
    loop(source.reshape(-1, n, n), out.numpy().reshape(-1, n, n), float(weight))
    return out


def _add_all(given: Array, out: Array, weight: float) -> float:
    """The twin of `_add_tile`. torch transposes by tiles too, but only to copy one matrix."""
    source, doubled = (torch.from_numpy(array).squeeze(0) for array in (given, out))
    doubled.copy_(source.mT).add_(source).mul_(weight)
    return 0.0


@inlined
def _add_tile(
    _: Any, __: Any, ___: int, part: int, given: Array, out: Array, weight: float
) -> float:
    n = given.shape[1]
    side = -(-n // _TILE)
    k, top, left = part // side**2, part // side % side * _TILE, part % side * _TILE
    for i in range(top, min(top + _TILE, n), SIDE):
        for j in range(left, min(left + _TILE, n), SIDE):
            if max(i, j) + SIDE <= n:
                _add_square(given[k], out[k], weight, i, j, SIDE, SIDE)
            else:
                _add_square(given[k], out[k], weight, i, j, min(n - i, SIDE), min(n - j, SIDE))
    return 0.0


@inlined
def _add_square(
    given: Array, out: Array, weight: float, i: int, j: int, height: int, width: int
) -> None:
    here, across = load_square(given, i, j, height, width), load_square(given, j, i, width, height)
    store_square(out, i, j, height, width, (here + transpose(across)) * weight)
