"""A compiled loop whose parts are shared between threads."""

import math
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from graphon_mv.checks import Array
from graphon_mv.native.compiling import deferred
from graphon_mv.native.disk_cache import fingerprint
from graphon_mv.native.threads import HAS_OPENMP, on_threads
from graphon_mv.native.twins import run_twin

#: The seconds that compiling a loop takes. They were measured at 2 to 7.
_PRICE = 4.0

# Each Python thread has an OpenMP team of its own. They take turns, so as not to crowd the cores.
_turn = threading.Lock()

if sys.platform != "win32":  # The thread whose turn it was does not exist in a child.
    os.register_at_fork(after_in_child=lambda: globals().update(_turn=threading.Lock()))


class Loop:
    """Calls ``task(*formulas, thread, part, *arguments)`` for each of ``parts`` parts of a job.

    ``formulas`` are functions to inline, such as a wall rule. ``threads`` is from `threads_for`.
    Each thread starts on its own range of parts, which stays in its cache from call to call, and
    then helps the others: cores are seldom equally fast.

    Until compiling would pay, ``twin(*arguments)`` stands in, and loses ``loss`` seconds a call.
    A caller with a stand-in of its own gives no twin, and uses `attempt`.
    """

    def __init__(
        self,
        task: Callable[..., float],
        formulas: tuple[Callable[..., Any], Callable[..., Any]],
        threads: int,
        parts: int,
        twin: Callable[..., Any] | None = None,
        loss: float = math.inf,
    ) -> None:
        self._twin: Any = twin
        self._loss = loss
        self._threads, self._parts = min(threads, parts), parts
        self._claimed = np.zeros((self._threads, 32), np.int64)  # Rows share no cache line.
        self._run = _launcher(task, *formulas)

    def working_space(self, *shape: int, dtype: torch.dtype) -> Array:
        """An array for each thread, with spare room. Each row starts a cache line of its own."""
        padded = self._threads, *shape[:-1], (shape[-1] // 16 + 5) * 16
        return torch.zeros(padded, dtype=dtype, device="cpu").numpy()

    def __call__(self, *arguments: Any) -> float:
        """The sum of what the parts return."""
        total = self.attempt(*arguments)
        return run_twin(self._twin, *arguments) if total is None else total

    def attempt(self, *arguments: Any) -> float | None:
        """The same, or None if the loop is not compiled yet."""
        if self._threads == 1:
            return self._run(self._loss, self._parts, self._claimed, arguments)
        with _turn:
            return self._run(self._loss, self._parts, self._claimed, arguments)


@intrinsic
def _claim(_: Any, counter: Any) -> Any:
    """Atomically add 1 to the first entry of an array, and give what it was."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw(
            "add", address, context.get_constant(counter.dtype, 1), "monotonic"
        )

    return counter.dtype(counter), lower


@cache
def _launcher(task: Any, first: Any, second: Any) -> Callable[..., float | None]:
    def work(thread: int, parts: int, claimed: Array, arguments: tuple[Any, ...]) -> float:
        threads, total = len(claimed), 0.0
        for turn in range(threads):
            owner = (thread + turn) % threads
            start, stop = parts * owner // threads, parts * (owner + 1) // threads
            for _ in range(start, stop):
                part = start + _claim(claimed[owner])
                if part >= stop:
                    break
                total += task(first, second, thread, part, *arguments)
        return total

    team = on_threads(work)

    def run(parts: int, claimed: Array, arguments: tuple[Any, ...]) -> float:
        for owner in range(len(claimed)):
            claimed[owner, 0] = 0
        return team(len(claimed), (parts, claimed, arguments))

    # The linker knows code by its name, and must not take one cached loop for another.
    name = f"{task.__name__}_{fingerprint(task, first, second)}"
    work.__qualname__, run.__qualname__ = f"work_{name}", f"run_{name}"
    if HAS_OPENMP:
        return deferred(run, _PRICE)
    return partial(_on_python_threads, deferred(work, _PRICE))


_helpers = ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)


def _on_python_threads(
    attempt: Any, loss: float, parts: int, claimed: Array, arguments: tuple[Any, ...]
) -> float | None:
    """Without OpenMP. A helper that has not begun when the caller ends has nothing left to do."""
    if attempt(loss, 0, 0, claimed, arguments) is None:  # With no parts, it only looks for code.
        return None
    work, claimed[:, 0] = partial(attempt, loss), 0
    others = [_helpers.submit(work, k, parts, claimed, arguments) for k in range(1, len(claimed))]
    own = work(0, parts, claimed, arguments)
    return own + sum(other.result() for other in others if not other.cancel())
