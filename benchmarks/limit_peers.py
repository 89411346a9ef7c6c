"""The ripple workload as an expert would write it without us: Euler steps in float32.

Each function returns a callable that runs the model and gives Γ, packed. The solvers have no
walls, so they integrate Y on the line and read X = fold(Y).
"""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import torch
import torchsde

import graphon_mv as gmv

SIGMA, SIZE = 0.25, 32
ROWS, COLUMNS = np.triu_indices(SIZE)
INDEX = np.zeros((SIZE, SIZE), dtype=np.int64)
INDEX[ROWS, COLUMNS] = INDEX[COLUMNS, ROWS] = np.arange(len(ROWS))
START = gmv.ripple((ROWS + 0.5) / SIZE, (COLUMNS + 0.5) / SIZE).astype(np.float32)

Run = Callable[[], np.ndarray]


def drift(x: Any) -> Any:
    """1 - 3Γ²/m in each cell, for JAX arrays and tensors alike."""
    gamma = x.mean(1)[INDEX]
    return (1 - 3 / SIZE * (gamma @ gamma))[ROWS, COLUMNS][:, None]


def sawtooth(y: Any) -> Any:
    """Its size is fold(y), and its sign the fold's slope."""
    return y - 2 * (y / 2).round()


def jax_scan(particles: int, dt: float, steps: int) -> Run:
    def step(x: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        noise = jax.random.normal(key, x.shape)
        return abs(sawtooth(x + dt * drift(x) + SIGMA * dt**0.5 * noise)), None

    @jax.jit
    def solve(key: jax.Array) -> jax.Array:
        x = jnp.tile(START[:, None], particles)
        return jax.lax.scan(step, x, jax.random.split(key, steps))[0].mean(1)

    return lambda: np.asarray(solve(jax.random.key(0)))


class _Antithetic(diffrax.UnsafeBrownianPath):
    def evaluate(self, *arguments: Any, **options: Any) -> jax.Array:
        half = super().evaluate(*arguments, **options)
        return jnp.concatenate([half, -half], axis=1)


def diffrax_euler(
    particles: int, dt: float, times: list[float], antithetic: bool = False, seed: int = 0
) -> Run:
    def field(t: jax.Array, y: jax.Array, _: None) -> jax.Array:
        return jnp.sign(sawtooth(y)) * drift(abs(sawtooth(y)))

    @jax.jit
    def solve(key: jax.Array) -> jax.Array:
        y = jnp.tile(START[:, None], particles)
        if antithetic:
            path = _Antithetic((len(y), particles // 2), key)
        else:
            path = diffrax.UnsafeBrownianPath(y.shape, key)
        noise = diffrax.ControlTerm(
            lambda t, y, _: lineax.DiagonalLinearOperator(jnp.full_like(y, SIGMA)), path
        )
        return diffrax.diffeqsolve(
            diffrax.MultiTerm(diffrax.ODETerm(field), noise),
            diffrax.Euler(),
            0.0,
            times[-1],
            dt,
            y,
            saveat=diffrax.SaveAt(ts=times, fn=lambda t, y, _: abs(sawtooth(y)).mean(1)),
            adjoint=diffrax.ForwardMode(),
            max_steps=None,
        ).ys

    compiled = solve.lower(jax.random.key(seed)).compile()
    return lambda: np.asarray(compiled(jax.random.key(seed)))


class _Folded:
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        saw = sawtooth(y)
        return saw.sign() * drift(saw.abs())

    def g(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return y.new_tensor(SIGMA).expand_as(y)


class _FreshIncrements(torchsde.BaseBrownian):
    """Euler asks for each interval once, so the default Brownian tree would be wasted work."""

    dtype, device, levy_area_approximation = torch.float32, torch.device("cpu"), "none"
    shape = ()

    def __call__(self, start: torch.Tensor, end: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.empty(self.shape).normal_(std=float(end - start) ** 0.5)

    def __repr__(self) -> str:
        return "fresh increments"


def torchsde_euler(particles: int, dt: float, steps: int) -> Run:
    def run() -> np.ndarray:
        y = torch.from_numpy(START)[:, None].repeat(1, particles)
        bm = _FreshIncrements()
        bm.shape = y.shape
        ys = torchsde.sdeint(_Folded(), y, [0.0, dt * steps], bm=bm, method="euler", dt=dt)
        return sawtooth(ys[-1]).abs().mean(1).numpy()

    return run


def torch_loop(particles: int, dt: float, steps: int) -> Run:
    def run() -> np.ndarray:
        x = torch.from_numpy(START)[:, None].repeat(1, particles)
        noise = torch.empty_like(x)
        for _ in range(steps):
            x.add_(dt * drift(x)).add_(noise.normal_(std=SIGMA * dt**0.5))
            x.abs_().sub_(1).abs_().neg_().add_(1)
        return x.mean(1).numpy()

    return run
