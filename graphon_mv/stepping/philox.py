"""Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of a counter.

No generator state passes from one draw to the next, so a seed gives the same noise on any number
of threads.
"""

from typing import Any

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.compiling import inlined

# Words ride in 64-bit lanes, in which a 32×32-bit product is one vector instruction.
_LOW, _WORD = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)


def new_key(rng: np.random.Generator) -> int:
    """A key for one run."""
    return int(rng.integers(2**63))


@inlined
def _round(words: tuple[Any, ...], key: Any, number: int) -> tuple[Any, ...]:
    first = (words[0] & _LOW) * _MULTIPLIERS[0]
    second = (words[2] & _LOW) * _MULTIPLIERS[1]
    return (
        (second >> _WORD) ^ words[1] ^ (key + np.uint64(number) * _KEY_STEPS[0]),
        second,
        (first >> _WORD) ^ words[3] ^ ((key >> _WORD) + np.uint64(number) * _KEY_STEPS[1]),
        first,
    )


@inlined
def philox(key: int, a: int, b: int, c: int, d: int) -> tuple[Any, ...]:
    """Four words, each random in its low 32 bits, for the counter (a, b, c, d)."""
    words: tuple[Any, ...] = np.uint64(a), np.uint64(b), np.uint64(c), np.uint64(d)
    for number in range(10):
        words = _round(words, np.uint64(key), number)
    return words


@inlined
def fill_noise(
    pair: Any, out: Array, size: int, words: Array, key: int, block: int, step: int, stream: int
) -> None:
    """Fill the first ``size`` entries of ``out``, and up to 7 more, with independent draws.

    ``pair`` turns a word into two draws, and ``words`` is working space of int32.
    """
    calls = (size + 7) // 8
    wide = words.view(np.uint64)
    rest = wide[calls:]
    for i in range(calls):
        a, b, c, d = philox(key, i, block, step, stream)
        wide[i], rest[i] = a << _WORD | b & _LOW, c << _WORD | d & _LOW
    half = 2 * calls  # Two words at a time, so that one's long latency hides the other's.
    second, third, fourth, later = out[half:], out[2 * half :], out[3 * half :], words[half:]
    for i in range(half):
        (out[i], second[i]), (third[i], fourth[i]) = pair(words[i]), pair(later[i])
