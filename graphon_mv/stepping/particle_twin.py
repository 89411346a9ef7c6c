"""The twin of `particle_loop`'s tasks."""

from typing import Any

import numpy as np
import torch

from graphon_mv.checks import Array
from graphon_mv.stepping.noise.draws import Draws
from graphon_mv.stepping.noise.lattice import lattice_noise
from graphon_mv.stepping.noise.laws import fill_gaussian
from graphon_mv.stepping.particle_loop import (
    BLOCK,
    LOCAL_TIME_LO,
    MEAN,
    NARROW,
    VARIANCE,
    WIDE,
    State,
    rows_together,
)
from graphon_mv.stepping.walls import WallRule


class ParticleTwin:
    """It moves ``rows`` of ``particles``: on a lattice, if a replica's ``cells`` are given."""

    def __init__(
        self, rule: WallRule, scheme: Any, key: int, rows: int, particles: int, cells: int | None
    ) -> None:
        self._rule, self._scheme, self._key, self._cells = rule, scheme, key, cells
        self._place = np.arange(rows)[:, None], 0
        together = min(rows_together(particles), rows)
        begins = np.arange(0, particles, BLOCK)[:, None]
        streams, size = (begins, ~begins if rule.uses_spread else None), min(BLOCK, particles)
        self._draws = Draws(fill_gaussian, key, -(-rows // together), together * size, streams)
        self._padded = len(begins) * size

    def __call__(self, state: State, tables: Any, step: int, *_: Any) -> float:
        x, summary, gradient, sigma, drift_scale, noise_scale = state
        real, (rows, particles) = x.dtype, x.shape
        if self._cells is None:
            noise = self._draws.at(step).reshape(2, -1, self._padded)[:, :rows, :particles]
        else:
            noise = lattice_noise(x, summary[MEAN], summary[VARIANCE], self._cells, self._key, step)
        pull = gradient.astype(real if gradient.shape[1] > 1 else np.float64) * -drift_scale
        level = sigma.astype(np.float64)[:, None] * noise_scale
        given = (torch.from_numpy(part.astype(real)) for part in (x, pull, level, noise))
        moved = self._scheme(self._rule.step, tables, self._place, *given)
        end, up, down = (part.numpy() for part in moved)
        x[:], centre = end, summary[MEAN].astype(real)
        shifts = end - centre[:, None]
        shift, square = np.zeros((2, rows))
        lanes = NARROW if tables is None else WIDE
        for sums in _block_sums(np.stack([shifts, shifts * shifts, up, down]), lanes):
            means = sums.astype(np.float64) * (1 / particles)
            shift, square = shift + means[0], square + means[1]
            summary[LOCAL_TIME_LO:] += means[2:]
        summary[MEAN] = (centre + shift).clip(0, 1)
        summary[VARIANCE] = np.maximum(square - shift * shift, 0)
        return 0.0


def _block_sums(values: Array, lanes: int) -> list[Array]:
    """The sums over each block of the last axis, with the additions in the loop's order."""
    sums = []
    for begin in range(0, values.shape[-1], BLOCK):
        block = values[..., begin : begin + BLOCK]
        whole = block.shape[-1] // WIDE * WIDE
        sums.append(_by_lanes(block[..., :whole], lanes) + _by_lanes(block[..., whole:], NARROW))
    return sums


def _by_lanes(values: Array, count: int) -> Array:
    """Each lane adds up its own terms in turn, and then the lanes are added by halves."""
    lanes = np.zeros((*values.shape[:-1], count), values.dtype)
    for start in range(0, values.shape[-1], count):
        terms = values[..., start : start + count]
        lanes[..., : terms.shape[-1]] += terms
    while half := lanes.shape[-1] // 2:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]
