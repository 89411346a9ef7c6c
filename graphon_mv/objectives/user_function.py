"""Users' torch functions: calling them, and differentiating them, with clear errors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphon_mv.checks import ROUNDING
from graphon_mv.errors import CallError


class UserFunction:
    """A user's function of tensors. ``name`` is what errors call it."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self._mixes_dtypes = self._is_checked = False

    def __call__(self, *arguments: Tensor) -> Tensor:
        """Its result, as a tensor like the last argument. It gets copies, which it may change."""
        try:
            result = self._call(arguments)
        except (TypeError, ValueError, RuntimeError, LookupError, AttributeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            if "numpy" in reason.lower():
                raise TypeError(
                    f"{self.name} uses NumPy, which autograd cannot follow. Write it with torch "
                    "functions, as in torch.log(W), and wrap your arrays in torch.as_tensor."
                ) from error
            raise CallError(
                f"{self.name} must be a torch function that works at any size, but for shape "
                f"{tuple(arguments[-1].shape)} it gave: {reason}."
            ) from error
        is_real = not result.is_complex() if isinstance(result, Tensor) else _is_real(result)
        if not is_real:
            kind = getattr(result, "dtype", type(result).__name__)
            raise TypeError(f"{self.name} must return one real torch tensor, got {kind}.")
        result = torch.as_tensor(result, dtype=arguments[-1].dtype, device=arguments[-1].device)
        # The function may close over trainable parameters, which the engines must not record.
        return result if any(x.requires_grad for x in arguments) else result.detach()

    def gradients(self, values: Callable[..., Tensor], at: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the sum of ``values(*at)``, whether autograd is on or off."""
        traced = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in at)
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [(x if traced else x.detach()).clone().requires_grad_() for x in at]
            total = values(*leaves).sum()
            found: Sequence[Tensor | None] = [None] * len(leaves)
            if total.requires_grad:
                found = torch.autograd.grad(total, leaves, create_graph=traced, allow_unused=True)
        gradients = [
            torch.zeros_like(x) if g is None else g for g, x in zip(found, at, strict=True)
        ]
        if not self._is_checked or all(g is None for g in found):
            if _contradicts(values, at, gradients):
                raise ValueError(
                    f"{self.name} hides some of its argument from autograd, so DR would be wrong. "
                    "Leave out .detach(), .item(), float(), torch.tensor() and NumPy."
                )
            self._is_checked = True
        return gradients

    def _call(self, arguments: Sequence[Tensor]) -> Any:
        if not self._mixes_dtypes:
            try:
                return self.function(*(argument.clone() for argument in arguments))
            except RuntimeError:
                pass  # If mixed precision was not the reason, the same error follows.
        with _Promoting():
            result = self.function(*(argument.clone() for argument in arguments))
        self._mixes_dtypes = True
        return result


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float | np.floating | np.integer | np.ndarray)


@torch.no_grad()
def _contradicts(
    values: Callable[..., Tensor], at: Sequence[Tensor], gradients: Sequence[Tensor]
) -> bool:
    """Whether four finite differences agree with one another, but not with the gradients.

    At a kink, at a pole or for a random function they do not agree, so nothing is concluded.
    """
    start = [x.double() for x in at]
    directions = [(x.abs() + x.abs().mean().clamp(min=1e-3)) * (2 + (9 * x).sin()) for x in start]
    claimed = torch.stack([g * d for g, d in zip(gradients, directions, strict=True)])

    def moved(step: float) -> float:
        points = (x + step * d for x, d in zip(start, directions, strict=True))
        try:
            return float(values(*points).sum())
        except CallError:  # The step left the function's domain.
            return np.nan

    step, value = 2e-5, moved(0)
    slopes = np.array([(moved(k * step) - value) / (k * step) for k in (-3, -1, 1, 2)])
    if not np.isfinite(slopes).all():
        return False
    rounding = 1e-3 * float(claimed.abs().sum()) + ROUNDING * abs(value) / step
    return abs(slopes.mean() - float(claimed.sum())) > 10 * np.ptp(slopes) + rounding


class _Promoting(TorchFunctionMode):
    """Redo in float64 an operation that refuses mixed precision, such as ``W @ data``."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        try:
            return function(*arguments, **keywords)
        except RuntimeError:
            if function.__name__.endswith("_") and function.__name__ != "__matmul__":
                raise  # It would write to a copy.
            return function(*_double(arguments), **{k: _double(v) for k, v in keywords.items()})


def _double(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_double, value))
    if not isinstance(value, Tensor):
        return value
    value = value.clone() if value.is_inference() else value  # Autograd refuses to save those.
    return value.double() if value.is_floating_point() else value
