"""Products of float32 matrices in which one of the three sizes is a minibatch's.

BLAS first copies the large matrix into panels, which for so few rows costs more than the
arithmetic. This loop reads it where it lies.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphon_mv.checks import Array
from graphon_mv.native.compiling import contracted, inlined
from graphon_mv.native.load_store import load, store
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for

#: The loop was measured to beat torch with AVX-512, for batches of these sizes, and for matrices
#: from this many entries on.
BATCHES, LARGE = range(32, 129), 2**17
#: A tile of the result, in 12 registers.
_HEIGHT, _LANES = 6, 32
#: The rows in one part of the work, and the terms that are summed while they stay in the cache.
_BAND, _DEPTH = 16 * _HEIGHT, 128
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}


class ThinProducts(TorchFunctionMode):
    """Inside, such a product by ``@``, ``mm`` or ``linear`` takes the loop, as its gradients do."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if not keywords and function in _PRODUCTS and _is_thin(*arguments):
            return _Product.apply(*arguments)
        if not keywords and function is torch.nn.functional.linear:
            x, weight, bias = (*arguments, cast(Any, None))[:3]
            if weight.ndim == 2 and _is_thin(x, weight.T):
                result = _Product.apply(x, weight.T)
                return result if bias is None else result + bias
        return function(*arguments, **keywords or {})


def _is_thin(a: Any, b: Any) -> bool:
    if torch._C._are_functorch_transforms_active() or not all(map(_is_plain, (a, b))):
        return False
    least, middle, most = sorted([*a.shape, b.shape[1]])
    return (
        a.shape[1] == len(b) and least in BATCHES and middle > 4 * least and middle * most >= LARGE
    )


def _is_plain(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.layout == torch.strided
    return is_dense and x.ndim == 2 and x.dtype == torch.float32 and x.is_cpu


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return _product(a.detach(), b.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (needs_a, needs_b) = context.saved_tensors, context.needs_input_grad
        return (
            _in_layout_of(a, gradient, b.T) if needs_a else None,
            _in_layout_of(b, a.T, gradient) if needs_b else None,
        )


def _in_layout_of(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """a·b. The gradient of W.T is made transposed, so that W's own is contiguous."""
    return _Product.apply(a, b) if like.stride(1) == 1 else _Product.apply(b.T, a.T).T


def _product(a: Tensor, b: Tensor) -> Tensor:
    if len(a) < min(b.shape):  # The large factor must be on the left, which is not copied.
        return _product(b.T, a.T).T.contiguous()
    out = a.new_empty(len(a), b.shape[1])
    a = a if a.T.is_contiguous() else a.contiguous()
    flat = (a if a.is_contiguous() else a.T).view(-1).numpy()
    padded = torch.nn.functional.pad(b, (0, -b.shape[1] % _LANES)) if b.shape[1] % _LANES else b
    panels = padded.unflatten(1, (-1, _LANES)).transpose(0, 1).contiguous()
    # A loop counts its claimed parts, so callers on different threads must not share one.
    loop = Loop(_multiply_band, (_add_tile,) * 2, threads_for(out.numel()), -(-len(a) // _BAND))
    loop(out.numpy(), flat, a.stride(), panels.numpy())
    return out


@inlined
def _multiply_band(
    add: Any, _: Any, thread: int, part: int, out: Array, a: Array, strides: Any, panels: Array
) -> float:
    """Some rows of ``out``. ``a`` is flat, and ``panels`` has shape (panel, terms, lanes)."""
    (rows, columns), terms = out.shape, panels.shape[1]
    for first in range(0, terms, _DEPTH):
        for i in range(part * _BAND, min((part + 1) * _BAND, rows), _HEIGHT):
            for j in range(0, columns, _LANES):
                given = out, a, strides, panels[j // _LANES], i, j, first
                if j + _LANES <= columns and i + _HEIGHT <= rows:
                    add(*given, _HEIGHT, _LANES)
                else:
                    add(*given, rows - i, columns - j)
    return 0.0


@contracted
def _add_tile(
    out: Array,
    a: Array,
    strides: tuple[int, int],
    panel: Array,
    i: int,
    j: int,
    first: int,
    height: int,
    width: int,
) -> None:
    """Add terms from ``first`` on to the tile at (i, j). Rows past ``height`` repeat the last."""
    (down, across), n, end, kept = strides, out.shape[1], i + height - 1, width if first else 0
    r0, r1, r2 = i, min(i + 1, end), min(i + 2, end)
    r3, r4, r5 = min(i + 3, end), min(i + 4, end), min(i + 5, end)
    s0, s1 = load(out, r0 * n + j, _LANES, kept), load(out, r1 * n + j, _LANES, kept)
    s2, s3 = load(out, r2 * n + j, _LANES, kept), load(out, r3 * n + j, _LANES, kept)
    s4, s5 = load(out, r4 * n + j, _LANES, kept), load(out, r5 * n + j, _LANES, kept)
    for k in range(first, min(first + _DEPTH, len(panel))):
        row, at = load(panel, k * _LANES, _LANES, _LANES), k * across
        s0 = s0 + row * a[np.uint64(r0 * down + at)]
        s1 = s1 + row * a[np.uint64(r1 * down + at)]
        s2 = s2 + row * a[np.uint64(r2 * down + at)]
        s3 = s3 + row * a[np.uint64(r3 * down + at)]
        s4 = s4 + row * a[np.uint64(r4 * down + at)]
        s5 = s5 + row * a[np.uint64(r5 * down + at)]
    for r, total in (r0, s0), (r1, s1), (r2, s2), (r3, s3), (r4, s4), (r5, s5):
        store(out, r * n + j, total, width)
