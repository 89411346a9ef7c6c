"""A torch parameter as a stack of symmetric matrices that take PNSGD's step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import ROUNDING
from graphon_mv.interop.box import MOST_PIECES, require_inside
from graphon_mv.stepping.matrices import MatrixScheme, matrices_at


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


def doubled_gradient(name: str, gradient: Tensor) -> Tensor:
    """G + Gᵀ as contiguous matrices of shape (batch, n, n), refused unless finite."""
    n = gradient.shape[-1]
    matrices = gradient.detach().to_dense().reshape(-1, n, n)
    doubled = (matrices + matrices.mT).contiguous()
    if not math.isfinite(doubled.sum()):
        raise ValueError(
            f"The gradient of {name} is NaN or infinite, so no parameter was changed. "
            "Choose a box on which the loss is differentiable."
        )
    return doubled


class Mover:
    """Steps one parameter in place. Its noise is a function of ``stream`` and the step's number."""

    def __init__(self, parameter: Tensor, scheme: MatrixScheme, stream: Sequence[int]) -> None:
        n = parameter.shape[-1]
        self._parameter, self._scheme = parameter.detach(), scheme
        self._w = self._parameter.contiguous().view(-1, n, n)
        self._matrices = matrices_at(self._w, scheme, np.random.default_rng(stream))
        self._scale, self._level = self._w.new_zeros(len(self._w), 1, 1), 0.0
        #: The parameter's version when it was last seen to be symmetric and in the box.
        self.version = parameter._version

    def move(self, doubled: Tensor, tau: float, sigma: float, done: int) -> int:
        """Take the step that follows ``done`` others, and count the pieces that it needed."""
        parameter, w, (lo, hi) = self._parameter, self._w, self._scheme.box
        pieces = max(1, math.ceil(tau / self._scheme.rule.longest_step(sigma, hi - lo)))
        if pieces > MOST_PIECES:
            raise ValueError(
                f"lr={tau:g} with sigma={sigma:g} crosses box={lo, hi} so often that a step needs "
                f"{pieces:.2g} pieces. Lower one of them."
            )
        level = sigma * math.sqrt(tau / pieces)
        if level != self._level:
            self._scale, self._level = self._scale.fill_(level), level
        in_place = parameter.is_contiguous()
        if not in_place:
            w.view(parameter.shape).copy_(parameter)
        for piece in range(pieces):
            self._matrices.seek(done + piece)
            # The factor that turns G + Gᵀ into DR rides on τ, which saves a pass over the matrix.
            self._matrices.advance(doubled, self._scale, 0, tau / pieces * w.shape[-1] ** 2 / 2)
        if not in_place:
            parameter.copy_(w.view(parameter.shape))
        torch.autograd.graph.increment_version(parameter)  # The kernel writes behind torch's back.
        self.version = parameter._version
        return pieces
