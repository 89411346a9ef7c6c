"""torchsde's Brownian objects as a source of noise.

A ``BrownianInterval`` is a binary tree of time intervals. It has no public way to read its span
or to keep its tree shallow, so this module, and no other, uses its private attributes.
"""

import math
from typing import Any

from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import ROUNDING

#: The most steps taken within one leaf of the tree. Each deepens it by a level, and torchsde
#: recurses through the levels, so this stays far below Python's limit of 1000.
_STEPS_PER_LEAF = 100
#: The share of a step by which the object's ``tol`` may move the step's ends.
_MOST_TIME_ROUNDING = 0.05


class Increments:
    """Increments of a Brownian object ``bm``, in the shape, dtype and device of ``like``.

    ``bm`` has to cover the times from ``start`` to ``end``. It may lack a leading axis of length 1.
    """

    def __init__(self, bm: Any, like: Tensor, start: float, end: float) -> None:
        _require_brownian(bm, tuple(like.shape), start, end)
        self._reversed = checks.is_instance(bm, "torchsde", "ReverseBrownian")
        self._bm, self._like = bm.base_brownian if self._reversed else bm, like
        tree = getattr(self._bm, "_interval", self._bm)
        self._tree = tree if checks.is_instance(tree, "torchsde", "BrownianInterval") else None
        self._reached, self._longest = math.nan, 0.0
        if self._tree is not None:
            first, last = tree._start, tree._end
            _require_span((-last, -first) if self._reversed else (first, last), start, end)

    def between(self, start: float, end: float) -> Tensor:
        """B(end) - B(start). Times that differ by an error ε would differ by √ε in B."""
        start = self._reached if _same_time(start, self._reached) else _decimal(start)
        end = self._reached = _decimal(end)
        if self._reversed:
            start, end = -end, -start
        if self._tree is not None:
            start, end = self._prepare(self._tree, start, end)
        return self._bm(start, end).to(self._like).reshape(self._like.shape)

    def _prepare(self, tree: Any, start: float, end: float) -> tuple[float, float]:
        """Make the tree ready for a step, and give the step's ends as the tree sees them."""
        step = end - start
        self._longest = max(self._longest, step)
        if abs(tree._round(end) - tree._round(start) - step) > _MOST_TIME_ROUNDING * self._longest:
            raise ValueError(
                f"bm rounds times by tol={tree.tol:g}, which is too coarse for a step of {step:g}. "
                f"Build it with tol={step / 1000:.0e} or less."
            )
        start, end = (min(max(tree._round(t), tree._start), tree._end) for t in (start, end))
        if tree.halfway_tree or start == end:
            return start, end
        if tree.dt is None:  # Else it rebuilds itself after 100 queries, by unbounded recursion.
            tree._dt = step
        node = tree
        while node._end - node._start > _STEPS_PER_LEAF * (end - start):
            if node._midway is None:
                node._split((node._start + node._end) / 2)
            node = node._left_child if start < node._midway else node._right_child
        return start, end


def _same_time(a: float, b: float) -> bool:
    return abs(a - b) <= 4 * math.ulp(a)


def _decimal(t: float) -> float:
    """0.3 for 3·0.1 and for 30·0.01 alike, so that runs with different steps meet exactly."""
    short = float(f"{t:.12g}")
    return short if _same_time(t, short) else t


def _require_brownian(bm: Any, shape: tuple[int, ...], start: float, end: float) -> None:
    shortest = shape[1:] if shape[:1] == (1,) and len(shape) > 2 else shape
    example = f"torchsde.BrownianInterval({start:g}, {end:g}, size={shortest}, entropy=0)"
    if not callable(bm) or not isinstance(getattr(bm, "shape", None), tuple):
        raise TypeError(f"bm must be a Brownian object such as {example}, got {checks.brief(bm)}.")
    if tuple(bm.shape) not in (shape, shortest):
        raise ValueError(
            f"bm has shape {tuple(bm.shape)}, but the run needs an independent path for each "
            f"entry of shape {shortest}. Use {example}."
        )


def _require_span(span: tuple[float, float], start: float, end: float) -> None:
    slack = min(ROUNDING * max(abs(start), abs(end)), 1e-3 * (end - start))
    if start < span[0] - slack or end > span[1] + slack:
        raise ValueError(
            f"bm covers the times from {span[0]:g} to {span[1]:g}, but the run goes from "
            f"{start:g} to {end:g}. Build a BrownianInterval with t0={start:g} and t1={end:g}."
        )
