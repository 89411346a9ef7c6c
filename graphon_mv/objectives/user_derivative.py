"""Differentiating a user's function by autograd, checked against finite differences."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphon_mv import parameters
from graphon_mv.checks import ROUNDING
from graphon_mv.errors import CallError
from graphon_mv.objectives.user_function import UserFunction
from graphon_mv.tensors import in_float64

#: The relative step of the differences: some hundred roundings of float32, so it survives them.
_STEP = 2e-5
#: Uneven, so that a kink cannot cancel between the two sides.
_MULTIPLES = np.array([-3, -1, 1, 2])


class DifferentiableFunction(UserFunction):
    """A user's function that autograd has to follow.

    Its first gradient is checked. If it takes values out of the graph, as ``.item()`` does, so are
    the 2nd, 4th, 8th and so on, and more strictly: what it hides may have had no slope at first.
    """

    _gradients_taken, _leaves_graph, _rounding = 0, False, ROUNDING

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().call(*arguments, **keywords)
        except CallError as error:
            if "numpy" not in str(error.__cause__).lower():
                raise
            raise TypeError(
                f"{self.name} uses NumPy, which autograd cannot follow. Write it with torch "
                "functions, as in torch.log(W), and wrap your arrays in torch.as_tensor."
            ) from error.__cause__

    def gradients(self, values: Callable[..., Tensor], at: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the sum of ``values(*at)``, whether autograd is on or off."""
        traced = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in at)
        follows = torch.is_grad_enabled() and parameters.reader().follows
        count = self._gradients_taken + 1
        with torch.inference_mode(False), torch.enable_grad():
            # `call` copies its arguments, so a leaf is copied only if autograd could not use it.
            leaves = [x if traced else x.detach() for x in at]
            leaves = [(x.clone() if traced or x.is_inference() else x) for x in leaves]
            leaves = [x.requires_grad_() for x in leaves]
            with _GraphWatch() if count == 1 else nullcontext() as watch:
                total = values(*leaves)
            total = total.sum() if total.ndim else total
            found: Sequence[Tensor | None] = [None] * len(leaves)
            if total.requires_grad:
                traced = traced or (follows and values(*at).requires_grad)
                found = torch.autograd.grad(total, leaves, create_graph=traced, allow_unused=True)
        gradients = [
            torch.zeros_like(x) if g is None else g for g, x in zip(found, at, strict=True)
        ]
        if watch is not None and watch.left_graph:
            self._leaves_graph = True
            self._rounding = ROUNDING if watch.lost_precision else 1e-13
        is_due = count == 1 or (self._leaves_graph and count.bit_count() == 1)
        if (is_due or all(g is None for g in found)) and self._is_wrong(values, at, gradients):
            raise ValueError(
                f"{self.name} hides some of its argument from autograd, so DR would be wrong. "
                "Leave out .detach(), .item(), float(), torch.tensor() and NumPy."
            )
        self._gradients_taken = count
        return gradients

    @torch.no_grad()
    def _is_wrong(
        self, values: Callable[..., Tensor], at: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> bool:
        """Whether four finite differences agree with one another, but not with the gradients.

        At a kink, at a pole or for a random function they do not agree, so nothing is concluded.
        """
        start = [in_float64(x) for x in at]
        moves = [(x.abs() + x.abs().mean().clamp(min=1e-3)) * (2 + (9 * x).sin()) for x in start]
        claimed = torch.stack([in_float64(g) * d for g, d in zip(gradients, moves, strict=True)])

        def moved(step: float) -> float:
            try:
                return float(
                    values(*(x + step * d for x, d in zip(start, moves, strict=True))).sum()
                )
            except CallError:  # The step left the function's domain.
                return np.nan

        value = moved(0)
        slopes = np.array([(moved(h) - value) / h for h in (_STEP * _MULTIPLES).tolist()])
        if not np.isfinite(slopes).all():
            return False
        slope, scatter, share = slopes.mean(), np.ptp(slopes), 1e-3
        if self._rounding < ROUNDING:  # In float64, what a line does not explain is the scatter.
            line = np.polyfit(_MULTIPLES, slopes, 1)
            slope, scatter, share = line[1], np.ptp(slopes - np.polyval(line, _MULTIPLES)), 1e-4
        rounding = (
            share * float(claimed.abs().sum()) + (self._rounding * abs(value) + 1e-14) / _STEP
        )
        return abs(slope - float(claimed.sum())) > 10 * scatter + rounding


class _GraphWatch(TorchFunctionMode):
    """Notes whether a differentiable value turns into a plain one, or into a short float."""

    left_graph = lost_precision = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        name = getattr(function, "__name__", "")
        reads_shape_only = name.endswith("_like") or name.startswith("new_")
        if not reads_shape_only and any(getattr(a, "requires_grad", False) for a in arguments):
            if isinstance(result, Tensor) and result.is_floating_point():
                self.left_graph |= not result.requires_grad
                self.lost_precision |= result.dtype != torch.float64
            else:
                self.left_graph |= isinstance(result, float | list)
        return result
