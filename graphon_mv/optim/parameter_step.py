"""PNSGD's step for one torch parameter: a stack of symmetric matrices, or a network's array."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.box import require_inside
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.native.transposes import add_transpose
from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.stepping.entry_step import Entries
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at
from graphon_mv.stepping.walls import inner_walls
from graphon_mv.tensors import in_float64

NO_WALLS = -math.inf, math.inf
#: The axes of a network's parameter that run over neurons. None marks symmetric matrices.
WideAxes: TypeAlias = tuple[int, ...] | None


def require_parameter(
    name: str, parameter: Tensor, box: tuple[float, float], wide_axes: WideAxes
) -> None:
    """Refuse a parameter that is outside the box, or not of the kind that ``wide_axes`` says."""
    w = parameter.detach()
    if w.dtype not in (torch.float32, torch.float64) or w.layout != torch.strided:
        raise TypeError(
            f"{name} must be dense, and float32 or float64, got {w.layout} and {w.dtype}."
        )
    if wide_axes is not None:
        axes = {axis % w.ndim for axis in wide_axes if -w.ndim <= axis < w.ndim}
        if len(axes) < len(wide_axes) or not w.numel():
            raise ValueError(
                f"{name} has shape {tuple(w.shape)}, which lacks wide_axes={wide_axes}. "
                "Name distinct axes, and put parameters of another kind in another group."
            )
    elif w.ndim < 2 or w.shape[-1] != w.shape[-2] or not w.numel():
        raise ValueError(
            f"{name} has shape {tuple(w.shape)}, but PNSGD moves square matrices, of shape "
            "(n, n) or (..., n, n). For a network's parameters, give their wide_axes."
        )
    values = w.numpy(force=True)
    require_inside(name, values, *box)
    if wide_axes is None and (where := worst_asymmetry(values)):
        *batch, i, j = where
        here, there = (*batch, i, j), (*batch, j, i)
        raise ValueError(
            f"{name} must be symmetric, but is {values[here]:g} at {here} and "
            f"{values[there]:g} at {there}. Start from (W + W.mT) / 2, or pass wide_axes=(0, 1) "
            "for a directed matrix."
        )


class _Symmetric:
    """Symmetric matrices, whose g is n²·(G + Gᵀ)/2."""

    def __init__(self, w: Tensor, scheme: MatrixScheme, rng: np.random.Generator) -> None:
        n = w.shape[-1]
        self._w, self.factor = w.view(-1, n, n), n**2 / 2
        self._matrices = matrices_at(self._w, scheme, rng)
        self._scale, self._level = w.new_zeros(len(self._w), 1, 1), 0.0
        self._doubled = torch.zeros_like(self._w)

    def read(self, gradient: Tensor) -> float:
        """Keep g / `factor` for the next steps, and give a sum that is finite if it is."""
        matrices = gradient.reshape(self._w.shape).to(self._w)
        return float(add_transpose(matrices, out=self._doubled).sum())

    def advance(self, step: int, rate: float, level: float) -> None:
        if level != self._level:
            self._scale, self._level = self._scale.fill_(level), level
        self._matrices.seek(step)
        self._matrices.advance(Slope(self._doubled), self._scale, 0, rate)


class _Free:
    """A network's parameter, whose g is G times the sizes of its wide axes."""

    def __init__(
        self, w: Tensor, scheme: MatrixScheme, rng: np.random.Generator, wide_axes: tuple[int, ...]
    ) -> None:
        self._entries = Entries(w, scheme, rng)
        self.factor = float(math.prod(w.shape[axis] for axis in wide_axes))

    def read(self, gradient: Tensor) -> float:
        self._gradient = gradient.to(self._entries.x)
        return float(self._gradient.sum())

    def advance(self, step: int, rate: float, level: float) -> None:
        self._entries.advance(self._gradient, step, rate, level)


class ParameterStep:
    """Steps one parameter in place. Its noise is a function of ``stream`` and the step's number.

    If it is ``compensated``, a float32 parameter steps in float64, and what rounding takes off is
    kept in the optimizer's state for the next step.
    """

    def __init__(
        self,
        parameter: Tensor,
        scheme: MatrixScheme,
        wide_axes: WideAxes,
        stream: Sequence[int],
        compensated: bool,
    ) -> None:
        self._parameter, self._scheme, self._compensated = parameter.detach(), scheme, compensated
        self._w = (in_float64(self._parameter) if compensated else self._parameter).contiguous()
        self._walls = inner_walls(scheme.box, parameter.dtype)
        given = self._w, scheme, np.random.default_rng(stream)
        self._kind = _Symmetric(*given) if wide_axes is None else _Free(*given, wide_axes)
        #: The parameter's version when it last passed `require_parameter`.
        self.version = parameter._version

    def prepare(self, name: str, gradient: Tensor, tau: float, sigma: float) -> None:
        """Take in the next step, and refuse it if it cannot be made."""
        if not math.isfinite(self._kind.read(gradient.detach().to_dense())):
            raise ValueError(
                f"The gradient of {name} is NaN or infinite, so no parameter was changed. "
                "Choose a box on which the loss is differentiable."
            )
        lo, hi = self._scheme.box
        self._pieces = self._scheme.rule.pieces(tau, sigma, hi - lo)
        dt = tau / self._pieces
        # Scaling τ in place of the gradient spares a pass over the matrix.
        self._rate, self._level = dt * self._kind.factor, sigma * math.sqrt(dt)

    def take(self, state: dict[str, Any]) -> None:
        """Take the prepared step, and count its pieces in the parameter's ``state``."""
        parameter, w, done = self._parameter, self._w, state.get("step", 0)
        in_place = parameter.is_contiguous() and not self._compensated
        if not in_place:
            w.copy_(parameter)
            if self._compensated and "remainder" in state:
                w += state["remainder"].to(w.device)
        for piece in range(self._pieces):
            self._kind.advance(done + piece, self._rate, self._level)
        if self._compensated:
            rounded = w.to(parameter.dtype).clamp_(*self._walls)
            state["remainder"] = (w - rounded).to(parameter)
            parameter.copy_(rounded)
        elif not in_place:
            parameter.copy_(w)
        torch.autograd.graph.increment_version(parameter)  # The loop writes behind torch's back.
        self.version, state["step"] = parameter._version, done + self._pieces
