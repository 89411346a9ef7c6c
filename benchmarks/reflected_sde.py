"""`sdeint` without autograd, against Euler's method with clipping in torch and in JAX.

The peers clip, which is of weak order ½. Ours is the default call, whose bridge rule is of order 1.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from timing import Row, against, in_turns

import graphon_mv as gmv

DT = 1e-3
#: f and g on the box (0, 1), as functions of the array library and the state.
MODELS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "Ornstein-Uhlenbeck": (lambda _, y: 0.3 - y, lambda xp, y: xp.full_like(y, 0.5)),
    "linear noise": (lambda _, y: 0.3 - y, lambda _, y: 0.1 + 0.5 * y),
    "Wright-Fisher": (lambda _, y: 0.3 - y, lambda xp, y: xp.sqrt(y - y * y)),
    # g vanishes on one wall and not on the other.
    "capped square root": (lambda _, y: 0.3 - y, lambda xp, y: xp.sqrt(y)),
}


def _sde(model: str, xp: ModuleType) -> SimpleNamespace:
    f, g = MODELS[model]
    methods = {"f": lambda t, y: f(xp, y), "g": lambda t, y: g(xp, y)}
    return SimpleNamespace(noise_type="diagonal", sde_type="ito", **methods)


def plain_torch(sde: Any, y: torch.Tensor, steps: int) -> torch.Tensor:
    for k in range(steps):
        noise = sde.g(k * DT, y) * torch.randn_like(y) * math.sqrt(DT)
        y = (y + sde.f(k * DT, y) * DT + noise).clamp(0, 1)
    return y


def torch_in_place(sde: Any, y: torch.Tensor, steps: int) -> torch.Tensor:
    noise, root = torch.empty_like(y), math.sqrt(DT)
    for k in range(steps):
        f, g = sde.f(k * DT, y), sde.g(k * DT, y)
        y = torch.add(y, f, alpha=DT).addcmul_(g, noise.normal_(), value=root).clamp_(0, 1)
    return y


def jax_scan(sde: Any, y0: torch.Tensor, steps: int) -> Callable[[], Any]:
    def step(y: Any, key: Any) -> tuple[Any, None]:
        noise = sde.g(0, y) * jax.random.normal(key, y.shape, y.dtype) * math.sqrt(DT)
        return jnp.clip(y + sde.f(0, y) * DT + noise, 0, 1), None

    run = jax.jit(lambda y, key: jax.lax.scan(step, y, jax.random.split(key, steps))[0])
    start = jnp.asarray(y0.numpy())
    return lambda: run(start, jax.random.key(0)).block_until_ready()


def run(quick: bool) -> Iterator[Row]:
    for model in MODELS:
        for paths, steps in (1, 2000), (30, 2000), (1000, 2000), (400_000, 200):
            sde, y0, steps = _sde(model, torch), torch.rand(paths, 1), steps // (1 + 3 * quick)
            runs = {
                "ours": partial(gmv.sdeint, sde, y0, [0, steps * DT], box=(0, 1), dt=DT, rng=0),
                "plain torch": partial(plain_torch, sde, y0, steps),
                "torch in place": partial(torch_in_place, sde, y0, steps),
            }
            if paths > 1000:
                runs["JAX"] = jax_scan(_sde(model, jnp), y0, steps)
            seconds = {name: s / steps for name, s in in_turns(runs, 2 if quick else 3).items()}
            job = f"`sdeint`, {model}, a step of {paths:,} path" + "s" * (paths > 1)
            yield from against(job, seconds.pop("ours"), seconds)
