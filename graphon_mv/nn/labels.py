"""The labels of a layer's neurons: points of [0, 1]^d."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array

KINDS = "sobol", "random", "grid"


def draw_labels(kind: str, widths: Sequence[int], dims: Sequence[int], seed: int) -> list[Tensor]:
    """For each layer, float64 labels of shape (width, d), strictly inside the unit cube.

    With one seed, the Sobol or random labels of a wider layer begin with those of a narrower one.
    """
    draw = {"sobol": _sobol, "random": _random, "grid": _grid}[checks.choice("labels", kind, KINDS)]
    return [
        torch.from_numpy(draw(width, dim, np.random.default_rng([seed, layer])))
        for layer, (width, dim) in enumerate(zip(widths, dims, strict=True))
    ]


def _sobol(width: int, dim: int, rng: np.random.Generator) -> Array:
    engine = torch.quasirandom.SobolEngine(dim, scramble=True, seed=int(rng.integers(2**63)))
    # Its points are multiples of 2⁻³⁰, and the first is rounded to float32, so may be 0 or 1.
    return engine.draw(width, dtype=torch.float64).clamp(2**-31, 1 - 2**-31).numpy()


def _random(width: int, dim: int, rng: np.random.Generator) -> Array:
    return rng.random((width, dim)).clip(min=2**-54)


def _grid(width: int, dim: int, rng: np.random.Generator) -> Array:
    side = round(width ** (1 / dim))
    if side**dim != width:
        raise ValueError(
            f"labels='grid' in {dim} dimensions needs a width that is a power k^{dim}, got {width}."
            " Use labels='sobol'."
        )
    return (np.indices([side] * dim).reshape(dim, -1).T + 0.5) / side
