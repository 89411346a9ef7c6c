"""A torch parameter as a stack of symmetric matrices that take PNSGD's step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.box import require_inside
from graphon_mv.checks import Array
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.native.compiling import compiled
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.stepping import devices
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at
from graphon_mv.stepping.walls import inner_walls
from graphon_mv.tensors import in_float64

#: The side of the tiles of a transposition. Two of them, in float64, are 4 kB of the L1 cache.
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
    values = w.numpy(force=True)
    require_inside(name, values, *box)
    if where := worst_asymmetry(values):
        *batch, i, j = where
        here, there = (*batch, i, j), (*batch, j, i)
        raise ValueError(
            f"{name} must be symmetric, but is {values[here]:g} at {here} and "
            f"{values[there]:g} at {there}. Start from (W + W.mT) / 2."
        )


@compiled
def _add_transpose(gradient: Array, doubled: Array) -> float:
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


class ParameterStep:
    """Steps one parameter in place. Its noise is a function of ``stream`` and the step's number.

    If it is ``compensated``, a float32 parameter steps in float64, and what rounding takes off is
    kept in the optimizer's state for the next step.
    """

    def __init__(
        self, parameter: Tensor, scheme: MatrixScheme, stream: Sequence[int], compensated: bool
    ) -> None:
        n = parameter.shape[-1]
        self._parameter, self._scheme, self._compensated = parameter.detach(), scheme, compensated
        w = in_float64(self._parameter) if compensated else self._parameter
        self._w, self._walls = (
            w.contiguous().view(-1, n, n),
            inner_walls(scheme.box, parameter.dtype),
        )
        self._matrices = matrices_at(self._w, scheme, np.random.default_rng(stream))
        self._scale, self._level = self._w.new_zeros(len(self._w), 1, 1), 0.0
        self._doubled = torch.zeros_like(self._w)
        self._buffer = self._doubled.numpy() if devices.has_loops(w.device) else None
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
        # DR = n²·(G + Gᵀ)/2. Scaling τ in its place spares a pass over the matrix.
        self._pieces, self._rate = pieces, tau / pieces * gradient.shape[-1] ** 2 / 2
        level = sigma * math.sqrt(tau / pieces)
        if level != self._level:
            self._scale, self._level = self._scale.fill_(level), level

    def take(self, state: dict[str, Any]) -> None:
        """Take the prepared step, and count its pieces in the parameter's ``state``."""
        parameter, done = self._parameter, state.get("step", 0)
        in_place = parameter.is_contiguous() and not self._compensated
        if not in_place:
            w = self._w.view(parameter.shape).copy_(parameter)
            if self._compensated and "remainder" in state:
                w += state["remainder"].to(w.device)
        for piece in range(self._pieces):
            self._matrices.seek(done + piece)
            self._matrices.advance(Slope(self._doubled), self._scale, 0, self._rate)
        if self._compensated:
            rounded = w.to(parameter.dtype).clamp_(*self._walls)
            state["remainder"] = (w - rounded).to(parameter)
            parameter.copy_(rounded)
        elif not in_place:
            parameter.copy_(w)
        torch.autograd.graph.increment_version(parameter)  # The loop writes behind torch's back.
        self.version, state["step"] = parameter._version, done + self._pieces

    def _double(self, gradient: Tensor) -> float:
        if self._buffer is not None:
            values = np.ascontiguousarray(gradient.numpy(force=True), self._buffer.dtype)
            return _add_transpose(values.reshape(self._buffer.shape), self._buffer)
        matrices = gradient.detach().reshape(self._w.shape).to(self._w)
        return float(torch.add(matrices, matrices.mT, out=self._doubled).sum())
