"""Random bits as a function of a counter, so that a seed gives the same noise on any threads.

Philox-4x32-10 (Salmon, Moraes, Dror and Shaw) hashes the counter. For a block of noise it seeds a
few short streams of xoshiro128++ (Blackman and Vigna), whose words cost a third as much.
"""

from typing import Any

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.compiling import inlined

# Words ride in 64-bit lanes, in which a 32×32-bit product is one vector instruction.
_LOW, _WORD = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
#: Streams that run side by side in a block.
_LANES = 16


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
def _rotate(word: Any, bits: int) -> Any:
    return np.uint32(np.uint32(word << bits) | word >> (32 - bits))


@inlined
def xoshiro(state: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The next word of xoshiro128++, and the next state."""
    a, b, c, d = state
    word = np.uint32(_rotate(np.uint32(a + d), 7) + a)
    c, d = np.uint32(c ^ a), np.uint32(d ^ b)
    return word, (np.uint32(a ^ d), np.uint32(b ^ c), np.uint32(c ^ b << 9), _rotate(d, 11))


@inlined
def fill_noise(
    pair: Any, out: Array, size: int, words: Array, key: int, block: int, step: int, stream: int
) -> None:
    """Fill the first ``size`` entries of ``out``, and up to 3 more, with independent draws.

    ``pair`` turns a word into two draws. ``words`` is working space: ``size`` / 2 + 128 of uint32.
    """
    # The count is hidden from LLVM, which would unroll a constant loop and then not vectorise it.
    lanes, quarter = min(_LANES, len(words)), (size + 3) // 4
    for i in range(lanes):
        seeds = philox(key, i, block, step, stream)
        for k in range(4):
            words[k * _LANES + i] = seeds[k]
    for first in range(4 * _LANES, 4 * _LANES + 2 * quarter, 4 * _LANES):
        fresh = words[first:]
        for i in range(lanes):
            state = words[i], words[_LANES + i], words[2 * _LANES + i], words[3 * _LANES + i]
            for k in range(4):
                fresh[k * _LANES + i], state = xoshiro(state)
            words[i], words[_LANES + i], words[2 * _LANES + i], words[3 * _LANES + i] = state
    # Two words at a time, so that one's long latency hides the other's.
    early, late = words[4 * _LANES :], words[4 * _LANES + quarter :]
    second, third, fourth = out[quarter:], out[2 * quarter :], out[3 * quarter :]
    for i in range(quarter):
        (out[i], second[i]), (third[i], fourth[i]) = pair(early[i]), pair(late[i])
