"""The noise of the compiled loops, drawn by NumPy for their twins."""

import math
from typing import Any

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.native.random_bits import WORDS
from graphon_mv.stepping.noise.laws import Fill, fill_exponential

#: A stream of bits is made in many short rounds, so steps are drawn ahead, up to these limits.
_MOST_DRAWS, _MOST_STEPS = 2**18, 64


class Draws:
    """A law's draws, then exponentials, for so many ``blocks`` of ``size`` entries.

    ``streams`` has a number for each of the two, or None where a loop would leave zeros. With
    a column of numbers for each, every block is drawn once for each number.
    """

    def __init__(self, fill: Fill, key: int, blocks: int, size: int, streams: Any) -> None:
        self._fills: Any = fill, fill_exponential
        self._key, self._blocks, self._size, self._streams = key, blocks, size, streams
        self._steps = range(0)

    def at(self, step: int) -> Array:
        """The draws of a step, of shape (2, blocks, streams, size)."""
        if step not in self._steps:
            size = self._size + -self._size % (2 * WORDS)
            shape = self._blocks, np.size(self._streams[0]), size
            ahead = min(max(_MOST_DRAWS // math.prod(shape), 1), _MOST_STEPS)
            self._steps = range(step, step + ahead)
            self._drawn = np.zeros((2, ahead, *shape), np.float32)
            steps, blocks, _, _ = np.ix_(self._steps, range(self._blocks), [0], [0])
            for fill, out, stream in zip(self._fills, self._drawn, self._streams, strict=True):
                if stream is not None:
                    fill(out, size, self._key, blocks, steps, np.int64(stream))
        return self._drawn[:, step - self._steps.start, ..., : self._size]


def streams(noisy: bool, uses_spread: bool) -> tuple[int | None, int | None]:
    """The streams of a loop that draws each block at once."""
    return 0 if noisy else None, 1 if noisy and uses_spread else None
