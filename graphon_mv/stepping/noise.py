"""Laws of the noise.

Each is a map from a uniform v on (-1, 1), which serves tensors and kernels alike. Kernels make
independent noise two draws at a time, from one random 32-bit word. Every law stays exactly
symmetric, and the Gaussian's tails end near 5.5 standard deviations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.compiling import inlined
from graphon_mv.stepping.scalar_math import HALF, ONE, TWO, quarter_turn

Pair: TypeAlias = Callable[[Any], tuple[Any, Any]]

_ROOT_2, _ROOT_3 = np.sqrt([2, 3]).astype(np.float32)


@inlined
def gaussian(v: Tensor) -> Tensor:
    """N(0, 1)."""
    return torch.erfinv(v) * _ROOT_2


@inlined
def rademacher(v: Tensor) -> Tensor:
    """±1."""
    return torch.sign(v)


@inlined
def uniform(v: Tensor) -> Tensor:
    """Uniform on (-√3, √3)."""
    return v * _ROOT_3


@inlined
def exponential(v: Tensor) -> Tensor:
    """Exp(1)."""
    return -torch.log((v + ONE) * HALF)


@inlined
def to_uniform(word: Any, bits: int, skip: int) -> Any:
    """The midpoint of one of 2^``bits`` equal parts of (-1, 1), by the bits from ``skip`` on."""
    part = np.int32(np.uint32(word) >> np.uint32(skip) & np.uint32((1 << bits) - 1))
    return np.float32(part) * np.float32(2 / (1 << bits)) + np.float32(1 / (1 << bits) - 1)


@inlined
def gaussian_pair(word: Any) -> tuple[Any, Any]:
    """Box-Muller, with 22 bits for the radius and 10 for the angle."""
    radius = np.sqrt(TWO * exponential(to_uniform(word, 22, 10)))
    cosine, sine = quarter_turn(to_uniform(word, 9, 1))
    return radius * sine, (radius if word & 1 else -radius) * cosine


def _from_halves(law: Callable[[Any], Any]) -> Pair:
    def pair(word: Any) -> tuple[Any, Any]:
        return law(to_uniform(word, 16, 16)), law(to_uniform(word, 16, 0))

    pair.__name__ = pair.__qualname__ = f"{law.__name__}_pair"
    return inlined(pair)


exponential_pair = _from_halves(exponential)


@dataclass(frozen=True)
class NoiseLaw:
    """A law with mean 0 and variance 1."""

    from_uniform: Callable[[Tensor], Tensor]
    pair: Pair
    #: Clipping acts like reflection in a box that is wider by ``overshoot``·σ·√τ at each wall.
    overshoot: float


NOISE_LAWS = {
    "gaussian": NoiseLaw(gaussian, gaussian_pair, overshoot=0.5826),
    "rademacher": NoiseLaw(rademacher, _from_halves(rademacher), overshoot=0.5),
    "uniform": NoiseLaw(uniform, _from_halves(uniform), overshoot=0.516),
}


def torch_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """A generator on ``device`` seeded from ``rng``, since torch's CPU seeds keep only 32 bits."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


def draw_uniforms(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Independent float32 uniforms on (-1, 1), never 0 and never an end."""
    words = torch.empty(shape, dtype=torch.int32, device=generator.device)
    return as_uniforms(words.random_(-(2**31), 2**31, generator=generator))


def as_uniforms(words: Tensor) -> Tensor:
    """`to_uniform` for tensors, with all 24 bits of a float32."""
    return (words.int() >> 7 | 1).float() * 2.0**-24
