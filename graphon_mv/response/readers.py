"""Finding the parameters inside a user's functions, and cutting the graph at them.

A closure can hold any tensor, so each torch operation that the function makes is watched.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphon_mv.objectives.user_derivative import DifferentiableFunction
from graphon_mv.parameters import Reader, held_by

#: Operations that are constant in their argument but for jumps, which autograd does not see.
_STEPS = {"sign", "sgn", "floor", "ceil", "round", "trunc", "heaviside"}


class Finder(Reader):
    """It reads present values, and notes every parameter that is read."""

    def __init__(self) -> None:
        super().__init__(follows=False)
        # What a function computes on its way dies with the call: the survivors came from outside.
        self._seen: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._fault: str | None = None
        #: The leaves behind the functions' results, of which those that survive are parameters.
        self._behind: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._calls = Counter[str]()

    def found(self) -> list[Tensor]:
        """The parameters so far, refused if a function has hidden one from autograd."""
        if self._fault:
            raise ValueError(self._fault)
        seen = list(self._seen.values())
        if self._behind.keys() - _leaves(seen).keys():
            raise ValueError(
                "A function holds a tensor that requires grad inside compiled code, such as "
                "TorchScript, where its gradient would be lost. Pass the plain torch function."
            )
        return seen

    def read(self, parameter: Tensor) -> Tensor:
        return self._noted(parameter).detach()

    def call(self, name: str, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if held_by(arguments):  # For the slope of an objective, whose value is asked for too.
            return function(*arguments, **named)
        with torch.enable_grad(), _Watch(self._noted) as watch:
            result = function(*arguments, **named)
        if watch.converts or watch.jumps:  # Not raised here, where callers try other ways.
            self._fault = (
                f"{name} applies {watch.converts or watch.jumps} to a tensor that requires grad, "
                "so its gradient would be wrong. Use smooth torch functions, such as sigmoid for "
                "a threshold, or detach that tensor."
            )
        if not (isinstance(result, Tensor) and held_by(result)):
            return result
        self._calls[name] += 1
        if self._calls[name].bit_count() == 1:  # Ever more rarely.
            self._behind.update(_leaves([result]))
        return self.read(result)

    def _noted(self, tensor: Tensor) -> Tensor:
        self._seen[id(tensor)] = tensor
        return tensor


class LeafReader(Reader):
    """It lets autograd follow a leaf in place of each of ``parameters``.

    The tensors themselves would not do: if one was computed from another, its share would be
    counted for both.
    """

    def __init__(self, parameters: Iterable[Tensor] = ()) -> None:
        super().__init__(follows=True)
        self._leaves = {id(each): each.detach().requires_grad_() for each in parameters}
        self.leaves, self._suspicions = list(self._leaves.values()), Counter[str]()

    def read(self, parameter: Tensor) -> Tensor:
        return self._leaves.get(id(parameter), parameter)

    def call(self, name: str, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with _Watch(self.read) as watch:
            result = function(*arguments, **named)
        # An objective's derivative has its own check. This one is made ever more rarely.
        if name in ("drift", "sigma") and (watch.converts or watch.detaches) and held_by(arguments):
            self._suspicions[name] += 1
            if self._suspicions[name].bit_count() == 1:
                _refuse_hidden_gamma(partial(function, *arguments[:-1]), arguments[-1].detach())
        return self.read(result) if isinstance(result, Tensor) else result


def _leaves(tensors: list[Tensor]) -> dict[int, Tensor]:
    """The leaves of autograd's graph from which ``tensors`` were computed, by their ids."""
    leaves = {id(each): each for each in tensors if each.is_leaf}
    waiting: list[Any] = [each.grad_fn for each in tensors]
    visited = {None}
    while waiting:
        if (node := waiting.pop()) not in visited:
            visited.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves[id(node.variable)] = node.variable
    return leaves


def _refuse_hidden_gamma(function: Callable[[Tensor], Any], gamma: Tensor) -> None:
    def squares(kernel: Tensor) -> Tensor:
        return torch.as_tensor(function(kernel), dtype=torch.float64).square()

    DifferentiableFunction(function, "it").gradients(squares, [gamma])


class _Watch(TorchFunctionMode):
    """Pass each operand that requires grad through ``read``, and name what autograd would miss."""

    converts = detaches = jumps = ""

    def __init__(self, read: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if not held_by([*arguments, *keywords.values()]):
            return function(*arguments, **keywords)
        operands = self._operands(arguments)
        result = function(*operands, **{k: self._operands(v) for k, v in keywords.items()})
        name = getattr(function, "__name__", "")
        if isinstance(result, float | list | np.ndarray) or name in ("tensor", "new_tensor"):
            self.converts = name.strip("_") + "()"
        elif name in _STEPS or getattr(result, "dtype", None) == torch.bool:
            self.jumps = "a comparison or rounding"
        elif name == "detach" and operands[0] is arguments[0]:
            self.detaches = "detach()"
        return result

    def _operands(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._operands, value))
        return self._read(value) if isinstance(value, Tensor) and value.requires_grad else value
