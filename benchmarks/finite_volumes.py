"""The ripple workload by finite volumes in diffrax: what a numerical analyst would write."""

import math
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import graphon_mv as gmv

DIFFUSION = 0.25**2 / 2


def solver(size: int, volumes: int, times: list[float]) -> Callable[[], np.ndarray]:
    """Central fluxes and Heun's steps at 90% of their stability limit, in float32."""
    rows, columns = np.triu_indices(size)
    index = np.zeros((size, size), dtype=np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    centres = ((np.arange(volumes) + 0.5) / volumes).astype(np.float32)
    start = gmv.ripple((rows + 0.5) / size, (columns + 0.5) / size).clip(centres[0], centres[-1])
    masses = (1 - volumes * np.abs(centres[:, None] - start)).clip(0).astype(np.float32)

    def field(t: jax.Array, p: jax.Array, _: None) -> jax.Array:
        gamma = (centres @ p)[index]
        drift = (1 - 3 / size * (gamma @ gamma))[rows, columns]
        flux = drift * (volumes / 2) * (p[1:] + p[:-1]) - DIFFUSION * volumes**2 * (p[1:] - p[:-1])
        return -jnp.diff(jnp.pad(flux, ((1, 1), (0, 0))), axis=0)

    @jax.jit
    def solve(p: jax.Array) -> jax.Array:
        dt = times[0] / math.ceil(times[0] * 2 * DIFFUSION * volumes**2 / 0.9)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Heun(),
            0.0,
            times[-1],
            dt,
            p,
            saveat=diffrax.SaveAt(ts=times, fn=lambda t, p, _: (centres @ p)[index]),
            adjoint=diffrax.ForwardMode(),
            max_steps=None,
        ).ys

    return lambda: np.asarray(solve(masses))
