"""Random bits as a function of a counter, so that a seed gives the same noise on any threads.

Philox-4x32-10 (Salmon, Moraes, Dror and Shaw) hashes the counter. For a block of noise it seeds a
few short streams of SFC64 (Doty-Humphrey), whose bits cost a tenth as much.
"""

from typing import Any

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import arange, convert, view
from graphon_mv.native.load_store import store
from graphon_mv.native.twins import in_python

# Words ride in 64-bit lanes, in which a 32×32-bit product is one vector instruction.
_LOW, _WORD = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
#: Streams that run side by side in a block.
_STREAMS = 8
#: A batch is this many 32-bit words, and twice as many draws: enough to overlap their arithmetic.
WORDS = 32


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
def philox(key: int, a: Any, b: int, c: int, d: int) -> tuple[Any, ...]:
    """Four words, each random in its low 32 bits, for the counter (a, b, c, d).

    ``a`` is a uint64, or lanes of them.
    """
    zero = a ^ a
    words: tuple[Any, ...] = a, zero + np.uint64(b), zero + np.uint64(c), zero + np.uint64(d)
    for number in range(10):
        words = _round(words, np.uint64(key), number)
    return words


@inlined
def sfc64(state: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The next output of SFC64, and the next state: three uint64, or lanes of them, and a count."""
    a, b, c, count = state
    output = a + b + count
    return output, (b ^ b >> 11, c + (c << 3), (c << 24 | c >> 40) + output, count + 1)


@inlined
def _seeds(key: int, block: int, step: int, stream: int) -> tuple[Any, ...]:
    """States of SFC64 with all 192 bits hashed, so they need no warming up."""
    lane = convert(arange(_STREAMS), np.uint64)
    a, b, c, d = philox(key, lane, block, step, stream)
    e, f, _, _ = philox(key, lane + _STREAMS, block, step, stream)
    return a << 32 | b & _LOW, c << 32 | d & _LOW, e << 32 | f & _LOW, lane ^ lane


def _fill_all_words(out: Array, size: int, key: int, *counter: Any) -> None:
    """The twin takes arrays of blocks, steps and streams, with a row of ``out`` for each."""
    state, outputs = _seeds(key, *counter), []
    for _ in range(size // (4 * _STREAMS)):
        output, state = sfc64(state)
        outputs.append(output)
    out.reshape(-1, 2, WORDS)[:, 0] = np.stack(outputs, -2).view(np.float32).reshape(-1, WORDS)


@in_python(_fill_all_words)
@inlined
def fill_words(out: Array, size: int, key: int, block: int, step: int, stream: int) -> None:
    """Put random bits into the first half of each batch of ``out``, for ``size`` draws or more."""
    state = _seeds(key, block, step, stream)
    for start in range(0, size, 2 * WORDS):
        for place in range(0, WORDS, 2 * _STREAMS):
            output, state = sfc64(state)
            store(out, start + place, view(output, np.float32), 2 * _STREAMS)
