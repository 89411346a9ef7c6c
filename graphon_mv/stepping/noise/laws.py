"""Laws of the noise.

Each is a map from a uniform v on (-1, 1), which serves tensors and the lattice. Each also has a
``fill`` for loops, which makes independent draws two at a time from one random 32-bit word. The
symmetric laws stay exactly so, and the Gaussian's tails end near 5.5 standard deviations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.native.arithmetic import sign, sqrt
from graphon_mv.native.compiling import inlined
from graphon_mv.native.lanes import convert, view
from graphon_mv.native.load_store import load, store
from graphon_mv.native.polynomials import quarter_turn, quick_erfinv, quick_log, scaled_log
from graphon_mv.native.random_bits import WORDS, fill_words
from graphon_mv.native.twins import in_python

#: ``fill(out, size, key, block, step, stream)`` makes ``size`` draws, rounded up to whole batches.
Fill: TypeAlias = Callable[[Array, int, int, int, int, int], None]


@inlined
def gaussian(v: Tensor) -> Tensor:
    """N(0, 1)."""
    return quick_erfinv(v) * 2**0.5


@inlined
def rademacher(v: Tensor) -> Tensor:
    """±1."""
    return torch.sign(v)


@inlined
def uniform(v: Tensor) -> Tensor:
    """Uniform on (-√3, √3)."""
    return v * 3**0.5


@inlined
def exponential(v: Tensor) -> Tensor:
    """Exp(1)."""
    return -quick_log(v * 0.5 + 0.5)


@inlined
def to_uniform(words: Any, bits: int, skip: int, lo: float = -1.0) -> Any:
    """The midpoint of one of 2^``bits`` equal parts of (lo, 1), by the bits from ``skip`` on."""
    part, size = view(words >> skip & (1 << bits) - 1, np.int32), (1 - lo) / (1 << bits)
    return convert(part, np.float32) * size + (lo + size / 2)


def _all_in_place(stage: Any, out: Array, _: int) -> None:
    batches = out.reshape(-1, 2, WORDS)
    for start in range(0, len(batches), 256):  # Temporaries of this size stay in the cache.
        some = batches[start : start + 256]
        some[:, 0], some[:, 1] = stage(some[:, 0].copy().view(np.uint32), some[:, 1].copy())


@in_python(_all_in_place)
@inlined
def _in_place(stage: Any, out: Array, size: int) -> None:
    """Replace the halves of each batch by ``stage`` of them, the first being words.

    Short loops are faster than one long one, whose constants would not fit the registers.
    """
    for start in range(0, size, 2 * WORDS):
        words = view(load(out, start, WORDS, WORDS), np.uint32)
        first, second = stage(words, load(out, start + WORDS, WORDS, WORDS))
        store(out, start, first, WORDS)
        store(out, start + WORDS, second, WORDS)


@inlined
def _squared_radius(words: Any, _: Any) -> tuple[Any, Any]:
    return view(words, np.float32), scaled_log(to_uniform(words, 22, 10, 0.0), -2.0)


@inlined
def _turn(words: Any, squared_radius: Any) -> tuple[Any, Any]:
    radius = sqrt(squared_radius)
    cosine, sine = quarter_turn(to_uniform(words, 9, 1))
    return radius * sine, view(view(radius, np.uint32) ^ words << 31, np.float32) * cosine


@inlined
def fill_gaussian(out: Array, size: int, key: int, block: int, step: int, stream: int) -> None:
    """Box-Muller, with 22 bits for the radius, 9 for half a turn, and 1 for the cosine's sign."""
    fill_words(out, size, key, block, step, stream)
    _in_place(_squared_radius, out, size)
    _in_place(_turn, out, size)


def _from_halves(name: str, law: Callable[[Any], Any], lo: float = -1.0) -> Fill:
    """Each draw is ``law`` of a uniform on (lo, 1), from half a word."""

    @inlined
    def stage(words: Any, _: Any) -> tuple[Any, Any]:
        return law(to_uniform(words, 16, 16, lo)), law(to_uniform(words, 16, 0, lo))

    def fill(out: Array, size: int, key: int, block: int, step: int, stream: int) -> None:
        fill_words(out, size, key, block, step, stream)
        _in_place(stage, out, size)

    fill.__name__ = fill.__qualname__ = name  # numba's cache pickles it by this name.
    return inlined(fill)


fill_exponential = _from_halves("fill_exponential", inlined(lambda u: -quick_log(u)), lo=0.0)
fill_rademacher = _from_halves("fill_rademacher", sign)
fill_uniform = _from_halves("fill_uniform", uniform)


@dataclass(frozen=True)
class NoiseLaw:
    """A law with mean 0 and variance 1."""

    from_uniform: Callable[[Tensor], Tensor]
    fill: Fill
    #: Clipping acts like reflection in a box that is wider by ``overshoot``·σ·√τ at each wall.
    #: It is E[H²]/2E[H] for the walk's ladder height H: -ζ(½)/√(2π) for the Gaussian.
    overshoot: float


NOISE_LAWS = {
    "gaussian": NoiseLaw(gaussian, fill_gaussian, overshoot=0.5826),
    "rademacher": NoiseLaw(rademacher, fill_rademacher, overshoot=0.5),
    "uniform": NoiseLaw(uniform, fill_uniform, overshoot=0.516),
}


def torch_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """A generator on ``device`` seeded from ``rng``, since torch's CPU seeds keep only 32 bits."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


def draw_uniforms(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Independent float32 uniforms on (-1, 1), never 0 and never an end."""
    words = torch.empty(shape, dtype=torch.int32, device=generator.device)
    return as_uniforms(words.random_(-(2**31), 2**31, generator=generator))


def as_uniforms(words: Tensor) -> Tensor:
    """Midpoints of 2²⁴ equal parts of (-1, 1), by the high bits of 32-bit words."""
    return (words.int() >> 7 | 1).float() * 2.0**-24
