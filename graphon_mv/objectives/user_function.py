"""The one way to call a user's function of tensors: an objective, σ, a gradient or an observer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphon_mv import parameters
from graphon_mv.errors import CALL_FAILURES, CallError
from graphon_mv.tensors import widest_dtype

#: What torch raises for a mix of devices or precisions. Apple's device, given float64, raises the
#: second.
_MIXED = RuntimeError, TypeError


class UserFunction:
    """A user's function, which gets copies of its arguments and may hold data of its own.

    That data may be on any device and in any precision. If the function raises one of
    ``failures``, the error says that ``name`` must be ``expected``, and ends with ``remedy``.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        expected: str = "a torch function that works at any size",
        remedy: str = "",
        failures: tuple[type[Exception], ...] = CALL_FAILURES,
    ) -> None:
        self.function, self.name = function, name
        self._expected, self._remedy, self._failures = expected, remedy, failures
        self._converts = False

    def __call__(self, *arguments: Tensor) -> Tensor:
        """Its result, as a tensor with the dtype and device of the last argument."""
        result, like = self.call(*arguments), arguments[-1]
        if not _is_real(result):
            kind = getattr(result, "dtype", type(result).__name__)
            raise TypeError(f"{self.name} must return one real torch tensor, got {kind}.")
        result = torch.as_tensor(result, dtype=like.dtype, device=like.device)
        # The function may close over trainable parameters, which the engines must not record.
        follows = parameters.reader().follows or any(x.requires_grad for x in arguments)
        return result if follows else result.detach()

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        """Its result, whatever that is."""
        function = partial(parameters.reader().call, self.name, self.function)
        try:
            if not self._converts:
                try:
                    return function(*map(_copy, arguments), **keywords)
                except _MIXED:
                    pass  # Unless it mixed devices or precisions, the same error follows.
            with _Converting(_last_tensor(arguments).device):
                result = function(*map(_copy, arguments), **keywords)
        except self._failures as error:
            occasion = f"for shape {tuple(_last_tensor(arguments).shape)} it"
            raise CallError.of(self.name, self._expected, error, occasion, self._remedy) from error
        self._converts = True
        return result


def _copy(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, Tensor) else argument


def _last_tensor(arguments: tuple[Any, ...]) -> Tensor:
    return next(argument for argument in reversed(arguments) if isinstance(argument, Tensor))


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.is_complex()
    return isinstance(value, int | float | np.floating | np.integer | np.ndarray)


class _Converting(TorchFunctionMode):
    """Redo, on one device and in one dtype, an operation that refuses a mix like ``W @ data``."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        try:
            return function(*arguments, **keywords)
        except _MIXED:
            if "out" in keywords:
                raise  # It would write to a copy.
        if keywords.get("generator") and not any(map(torch.is_tensor, arguments)):
            return function(*arguments, **keywords | {"device": keywords["generator"].device})
        kept, device, dtype = 0, self._device, widest_dtype(self._device)
        if _is_in_place(function.__name__):
            kept, device, dtype = 1, arguments[0].device, arguments[0].dtype
        return function(
            *arguments[:kept],
            *_converted(arguments[kept:], device, dtype),
            **{name: _converted(value, device, dtype) for name, value in keywords.items()},
        )


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _converted(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(item, device, dtype) for item in value)
    if not isinstance(value, Tensor):
        return value
    value = value.clone() if value.is_inference() else value  # Autograd refuses to save those.
    both_real = value.is_floating_point() and dtype.is_floating_point
    return value.to(device, dtype if both_real else value.dtype)
