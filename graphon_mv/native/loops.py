"""A compiled loop whose parts are shared between threads."""

import hashlib
import inspect
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba.extending import intrinsic

from graphon_mv.checks import Array
from graphon_mv.native.compiling import compiled, inlined

# numba's pool without OpenMP aborts if two Python threads enter it at once.
_pool = threading.Lock()


class Loop:
    """Calls ``task(*formulas, thread, part, *arguments)`` for each of ``parts`` parts of a job.

    ``formulas`` are functions to inline, such as a wall rule. ``threads`` is from `threads_for`.
    Each thread starts on its own range of parts, which stays in its cache from call to call, and
    then helps the others: cores are seldom equally fast.
    """

    def __init__(
        self,
        task: Callable[..., float],
        formulas: tuple[Callable[..., Any], Callable[..., Any]],
        dtype: torch.dtype,
        threads: int,
        parts: int,
    ) -> None:
        self._threads, self._parts = min(threads, parts), parts
        self._claimed = self.working_space(1, dtype=torch.int64)
        self._run = _launcher(task, *formulas, dtype)

    def working_space(self, *shape: int, dtype: torch.dtype) -> Array:
        """An array for each thread, with spare room. Each row starts a cache line of its own."""
        padded = self._threads, *shape[:-1], (shape[-1] // 16 + 5) * 16
        return torch.zeros(padded, dtype=dtype, device="cpu").numpy()

    def __call__(self, *arguments: Any) -> float:
        """The sum of what the parts return."""
        if self._threads == 1:
            return self._run(self._parts, self._claimed, arguments)
        with _pool:
            return self._run(self._parts, self._claimed, arguments)


@intrinsic
def _claim(_: Any, counter: Any) -> Any:
    """Atomically add 1 to the first entry of an array, and give what it was."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw(
            "add", address, context.get_constant(counter.dtype, 1), "monotonic"
        )

    return counter.dtype(counter), lower


@inlined
def _work(
    task: Any, first: Any, second: Any, thread: int, parts: int, claimed: Array, arguments: Any
) -> float:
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


@cache
def _launcher(task: Any, first: Any, second: Any, dtype: torch.dtype) -> Any:
    def run(parts: int, claimed: Array, arguments: tuple[Any, ...]) -> float:
        for owner in range(len(claimed)):
            claimed[owner, 0] = 0
        if len(claimed) == 1:
            return _work(task, first, second, numba.int64(0), parts, claimed, arguments)
        total = 0.0
        for thread in numba.prange(len(claimed)):
            total += _work(task, first, second, numba.int64(thread), parts, claimed, arguments)
        return total

    # numba files code under this name, and would not notice an edit to anything that is inlined.
    digest = _source_digest(*(inspect.getfile(function) for function in (task, first, second)))
    parts = task.__name__, first.__name__, second.__name__, str(dtype), digest
    run.__qualname__ = "_".join(parts).replace(".", "_")
    return compiled(run, parallel=True)


@cache
def _source_digest(*files: str) -> str:
    """A hash of ``files``, of this folder, and of every file of the package that builds on it."""
    here = Path(__file__).parent
    sources = {path: path.read_bytes() for path in sorted(here.parent.rglob("*.py"))}
    inlinable = [
        text
        for path, text in sources.items()
        if path.parent == here or f"from {__package__}".encode() in text
    ]
    own = [Path(file).read_bytes() for file in files]
    return hashlib.sha256(b"".join([*inlinable, *own])).hexdigest()[:12]
