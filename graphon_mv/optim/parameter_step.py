"""A torch parameter as a stack of symmetric matrices that take PNSGD's step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import ROUNDING, Array
from graphon_mv.native.compiling import compiled
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.reflected_sde.walls import require_inside
from graphon_mv.stepping import devices
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at

_TILE = 16


def require_matrices(name: str, parameter: Tensor, box: tuple[float, float]) -> None:
    """Refuse anything but symmetric matrices in the box, each up to rounding."""
    w = parameter.detach()
    if w.dtype not in (torch.float32, torch.float64) or w.layout != torch.strided:
        raise TypeError(
            f"{name} must be dense, and float32 or float64, got {w.layout} and {w.dtype}."
        )
    if w.ndim < 2 or w.shape[-1] != w.shape[-2] or not w.numel():
        raise ValueError(
            f"{name} has shape {tuple(w.shape)}, but PNSGD moves square matrices, of shape "
            "(n, n) or (..., n, n). Give other parameters to another optimizer."
        )
    require_inside(name, w, *box)
    asymmetric = ((w - w.mT).abs() > ROUNDING * w.abs().max()).nonzero()
    if len(asymmetric):
        *batch, i, j = asymmetric[0].tolist()
        here, there = (*batch, i, j), (*batch, j, i)
        raise ValueError(
            f"{name} must be symmetric, but is {w[here]:g} at {here} and {w[there]:g} at {there}. "
            "Start from (W + W.mT) / 2."
        )


@compiled
def _fold(gradient: Array, doubled: Array) -> float:
    """Write the upper triangle of G + Gᵀ, in tiles that stay in the cache, and give its sum."""
    n, total = gradient.shape[-1], 0.0
    for k in range(len(gradient)):
        for top in range(0, n, _TILE):
            for left in range(top, n, _TILE):
                for i in range(top, min(top + _TILE, n)):
                    columns = slice(max(i, left), left + _TILE)
                    row, across = doubled[k, i, columns], gradient[k, i, columns]
                    down = gradient[k, columns, i]
                    for j in range(len(row)):
                        row[j] = across[j] + down[j]
                        total += row[j]
    return total


class Mover:
    """Steps one parameter in place. Its noise is a function of ``stream`` and the step's number."""

    def __init__(self, parameter: Tensor, scheme: MatrixScheme, stream: Sequence[int]) -> None:
        n = parameter.shape[-1]
        self._parameter, self._scheme = parameter.detach(), scheme
        self._w = self._parameter.contiguous().view(-1, n, n)
        self._matrices = matrices_at(self._w, scheme, np.random.default_rng(stream))
        self._scale, self._level = self._w.new_zeros(len(self._w), 1, 1), 0.0
        self._doubled = torch.zeros_like(self._w)
        self._buffer = self._doubled.numpy() if devices.has_loops(parameter.device) else None
        #: The parameter's version when it was last seen to be symmetric and in the box.
        self.version = parameter._version

    def prepare(self, name: str, gradient: Tensor, tau: float, sigma: float) -> None:
        """Take in the next step, and refuse it if it cannot be made."""
        if not math.isfinite(self._double(gradient.to_dense())):
            raise ValueError(
                f"The gradient of {name} is NaN or infinite, so no parameter was changed. "
                "Choose a box on which the loss is differentiable."
            )
        lo, hi = self._scheme.box
        pieces = self._scheme.rule.pieces(tau, sigma, hi - lo)
        # The factor that turns G + Gᵀ into DR rides on τ.
        self._pieces, self._rate = pieces, tau / pieces * gradient.shape[-1] ** 2 / 2
        level = sigma * math.sqrt(tau / pieces)
        if level != self._level:
            self._scale, self._level = self._scale.fill_(level), level

    def move(self, done: int) -> int:
        """Make the prepared step after ``done`` others, and count the pieces that it needed."""
        parameter = self._parameter
        in_place = parameter.is_contiguous()
        if not in_place:
            self._w.view(parameter.shape).copy_(parameter)
        for piece in range(self._pieces):
            self._matrices.seek(done + piece)
            self._matrices.advance(Slope(self._doubled), self._scale, 0, self._rate)
        if not in_place:
            parameter.copy_(self._w.view(parameter.shape))
        torch.autograd.graph.increment_version(parameter)  # The loop writes behind torch's back.
        self.version = parameter._version
        return self._pieces

    def _double(self, gradient: Tensor) -> float:
        if self._buffer is not None:
            values = np.ascontiguousarray(gradient.numpy(force=True))
            return _fold(values.reshape(self._buffer.shape), self._buffer)
        matrices = gradient.detach().reshape(self._w.shape)
        return float(torch.add(matrices, matrices.mT, out=self._doubled).sum())
