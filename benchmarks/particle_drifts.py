"""Particle steps whose drift or noise depends on the entry, against Euler steps in a JAX scan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from limit_peers import COLUMNS, INDEX, ROWS, SIGMA, SIZE, START, Run, drift, sawtooth
from timing import Row, against, in_turns

import graphon_mv as gmv

PARTICLES, DT, WALL = 2048, 2**-8, 0.01


def closure(x: Any, common: Any) -> Any:
    """Triadic closure, for JAX arrays and tensors alike. ``common`` is Γ∘Γ."""
    return 2 * (1 - x) * common + 0.1 * (1 - x) - 0.6 * x


def entropy_step(x: jax.Array, noise: jax.Array) -> jax.Array:
    free = x + DT * (drift(x) - jnp.log(x / (1 - x))) + SIGMA * noise
    return WALL + (1 - 2 * WALL) * abs(sawtooth((free - WALL) / (1 - 2 * WALL)))


def closure_step(x: jax.Array, noise: jax.Array, sigma: Callable[[Any], Any]) -> jax.Array:
    gamma = x.mean(1)[INDEX]
    common = (gamma @ gamma / SIZE)[ROWS, COLUMNS][:, None]
    return abs(sawtooth(x + DT * closure(x, common) + sigma(x) * noise))


def jax_scan(step: Callable[[jax.Array, jax.Array], jax.Array], steps: int) -> Run:
    def body(x: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        return step(x, DT**0.5 * jax.random.normal(key, x.shape)), None

    @jax.jit
    def solve(key: jax.Array) -> jax.Array:
        x = jnp.tile(0.1 + 0.8 * START[:, None], PARTICLES)
        return jax.lax.scan(body, x, jax.random.split(key, steps))[0].mean(1)

    return lambda: np.asarray(solve(jax.random.key(0)))


def start(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 0.1 + 0.8 * gmv.ripple(x, y)


ENTROPY = gmv.Problem(
    gmv.triangle() - gmv.edge() + gmv.entropy(), start, sigma=SIGMA, box=(WALL, 1 - WALL)
)
JOBS = {"the entropy": (ENTROPY, entropy_step)}
for name, sigma in {
    "½√(x(1 − x))": lambda x: 0.5 * (x * (1 - x)) ** 0.5,
    "0.1 + x/4": lambda x: 0.1 + x / 4,
}.items():
    model = gmv.Problem(
        None,
        start,
        drift=lambda t, x, gamma: closure(x, gamma @ gamma / len(gamma)),
        sigma=lambda t, x, gamma, sigma=sigma: sigma(x),
        box=(0, 1),
    )
    JOBS[f"a user's drift and σ = {name}"] = model, partial(closure_step, sigma=sigma)


def run(quick: bool) -> list[Row]:
    """Seconds for 528 × 2048 particles to take one step, set-up and results included."""
    steps, rows = 64 if quick else 512, []
    settings = {"particles": PARTICLES, "replicas": 1, "dt": DT, "sampling": "independent"}
    for terms, (problem, step) in JOBS.items():
        ours = partial(gmv.simulate_limit, problem, DT * steps, resolution=SIZE, rng=0, **settings)
        theirs = jax_scan(step, steps)
        gap = np.sqrt(np.mean((ours().gamma.values[0, ROWS, COLUMNS] - theirs()) ** 2))
        assert gap < 0.01, f"The two solve different equations: they are {gap:.2g} apart."
        took = in_turns({"ours": ours, "JAX scan": theirs}, 2 if quick else 4)
        job = f"Step of 1,081,344 particles, with {terms}"
        rows += against(job, took["ours"] / steps, {"JAX scan": took["JAX scan"] / steps})
    return rows
