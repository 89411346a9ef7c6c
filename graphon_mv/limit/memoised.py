"""A stand-in for a tensor that does each operation once, however often a function asks for it.

A scan calls a user's function at thousands of times with the same tensors. On these stand-ins it
pays only for the operations that the time enters. Whatever could change a tensor in place, or
share its memory, raises TypeError.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Memoised:
    """The tensor ``value``. Equal operations on it give one and the same object.

    ``reads`` is shared by all that derive from the same arguments. It gets every number that
    leaves them, on which the function may branch.
    """

    __slots__ = "_reads", "_results", "value"
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.
    __hash__ = object.__hash__

    def __init__(self, value: Tensor, reads: list[Any]) -> None:
        self.value, self._reads = value, reads
        self._results: dict[object, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return self._apply(getattr, self, name)

    def __len__(self) -> int:
        return self.value.shape[0]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        first = arguments[0][0] if type(arguments[0]) in (list, tuple) else arguments[0]
        owner = next(each for each in (first, *arguments) if type(each) is cls)
        return owner._apply(function, *arguments, **keywords or {})

    def _apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        key = function, _key(arguments), _key([*keywords.items()]) if keywords else None
        if key not in self._results:
            operands: list[tuple[Tensor, int]] = []
            named = {name: _plain(value, operands) for name, value in keywords.items()}
            result = function(*_plain(arguments, operands), **named)
            if any(tensor._version != version for tensor, version in operands):
                raise TypeError("An operation in place cannot be memoised.")
            self._results[key] = self._wrapped(result, function in _ABOUT_SHAPE)
        return self._results[key]

    def _wrapped(self, result: Any, is_shape: bool) -> Any:
        # Autograd would write gradients into a result that is kept.
        if isinstance(result, Tensor) and not result.requires_grad:
            return Memoised(result, self._reads)
        if type(result) is tuple:
            return tuple(self._wrapped(each, is_shape) for each in result)
        if type(result) not in _IMMUTABLE:
            raise TypeError(f"A {type(result).__name__} cannot be memoised.")
        if not is_shape:
            self._reads.append(result)
        return result


_IMMUTABLE = {Memoised, float, int, bool, str, np.float64, type(None), type(...)}
_IMMUTABLE |= {torch.Size, torch.dtype, torch.device}
_ABOUT_SHAPE = getattr, Tensor.size, Tensor.dim, Tensor.numel


def _key(value: Any) -> object:
    """Equal only for equal arguments. A user's own tensor may have changed, so it equals none."""
    if (kind := type(value)) in _IMMUTABLE:
        return kind, value
    if kind is slice:
        return kind, _key(value.start), _key(value.stop), _key(value.step)
    return (kind, *map(_key, value)) if kind in (tuple, list) else object()


def _plain(value: Any, operands: list[tuple[Tensor, int]]) -> Any:
    """``value`` with tensors for stand-ins. ``operands`` gets each tensor and its version."""
    if (kind := type(value)) in (tuple, list):
        return kind([_plain(each, operands) for each in value])
    value = value.value if kind is Memoised else value
    if isinstance(value, Tensor):
        operands.append((value, value._version))
    return value


def _operator(method: Callable[..., Any]) -> Callable[..., Any]:
    """``method`` for stand-ins, with a short cut for the usual case of one plain operand."""

    def operator(self: Memoised, other: Any) -> Any:
        if (kind := type(other)) not in _IMMUTABLE:
            return self._apply(method, self, other)
        if (result := self._results.get(key := (method, kind, other))) is None:
            value = method(self.value, other.value if kind is Memoised else other)
            result = self._results[key] = self._wrapped(value, False)
        return result

    return operator


def _general(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others, **keywords: self._apply(method, self, *others, **keywords)


# Python looks operators up on the class, so each needs a method. The named ones follow.
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
for _name in "matmul", "getitem", "lt", "le", "gt", "ge", "eq", "ne", *_ARITHMETIC:
    setattr(Memoised, f"__{_name}__", _operator(getattr(Tensor, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Memoised, f"__r{_name}__", _operator(getattr(Tensor, f"__r{_name}__")))
    setattr(Memoised, f"__i{_name}__", _general(getattr(Tensor, f"__i{_name}__")))
for _name in "neg", "pos", "abs", "invert", "bool", "float", "int":
    setattr(Memoised, f"__{_name}__", _general(getattr(Tensor, f"__{_name}__")))
for _name in dir(Tensor):
    if _name == _name.strip("_") and callable(_member := getattr(Tensor, _name)):
        setattr(Memoised, _name, _general(_member))
