"""Twins: what runs in the place of a loop until compiling it would pay.

A twin gives its loop's numbers to the last bit, since a run may pass from one to the other at any
step, and a flipped ReLU or a particle in another bucket would magnify one rounding error. So it
calls the loop's own formulas, on whole arrays in the place of lanes.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numba.core.registry import cpu_target
from torch.overrides import TorchFunctionMode

#: A twin that loses more in one call would need hundreds of megabytes for its temporaries.
_LARGEST_LOSS = 0.1

_steps_ahead = ContextVar("steps_ahead", default=1.0)


@contextmanager
def job_of(steps: float) -> Iterator[None]:
    """Inside, a loop that would pay over so many ``steps`` is compiled at once."""
    token = _steps_ahead.set(max(steps, 1))
    try:
        yield
    finally:
        _steps_ahead.reset(token)


def is_due(price: float, lost: float, loss: float) -> bool:
    """Whether to compile, at a ``price``, if a twin has ``lost`` seconds and loses ``loss`` a call.

    All three are estimated from sizes, and never timed, so a program always takes the same path.
    """
    is_forced = os.environ.get("GRAPHON_MV_COMPILE") == "1" or loss > _LARGEST_LOSS
    return is_forced or max(lost, loss * _steps_ahead.get()) >= price


class _Twinned:
    def __init__(self, plain: Callable[..., Any], in_loops: Any) -> None:
        self._plain, self.__wrapped__ = plain, in_loops

    def __call__(self, *arguments: Any) -> Any:
        return self._plain(*arguments)

    @property
    def _numba_type_(self) -> Any:
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self.__wrapped__)


def in_python(plain: Callable[..., Any]) -> Callable[[Any], Any]:
    """Decorates a function for loops, so that a call from Python goes to ``plain``."""
    return lambda in_loops: _Twinned(plain, in_loops)


class _ExactRoots(TorchFunctionMode):
    """torch's square root may be one unit off in the last place. NumPy's and a loop's never are."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.sqrt:
            return torch.from_numpy(np.sqrt(arguments[0].numpy()))
        return function(*arguments, **keywords or {})


def run_twin(twin: Callable[..., Any], *arguments: Any) -> float:
    """Call ``twin`` with a loop's arithmetic, in which nothing warns."""
    with np.errstate(all="ignore"), _ExactRoots():
        return float(twin(*arguments))
