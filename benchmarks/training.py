"""A step of nn.train against the loops that an expert would write in torch and in JAX.

The network has three hidden layers of one width, and so two noisy kernels. All of it is float32.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from finite import per_step
from timing import Row, against

import graphon_mv as gmv

SIGMA, TAU, BATCH = 0.5, 1e-3, 32
SCALE = SIGMA * TAU**0.5
X = np.random.default_rng(0).normal(size=(442, 10)).astype(np.float32)
Y = np.tanh(X[:, 0] * X[:, 1])

Run = Callable[[int], object]


def init(u: torch.Tensor, v: torch.Tensor, w: torch.Tensor) -> dict:
    edges = partial(gmv.nn.Edges, spread=0.5, sigma=SIGMA, box=(-1, 1))
    return {
        "U": gmv.nn.Neurons(torch.special.ndtri(u) / 3),
        "W1": edges(0.5 * torch.cos(3 * (v - u[:, 0]))),
        "W2": edges(0.5 * torch.cos(3 * (w - v[:, 0]))),
        "a": gmv.nn.Neurons(torch.special.ndtri(w[:, 0])),
    }


def loss(p: dict, x, y, tanh: Callable = torch.tanh):  # noqa: ANN001, ANN201  # Also for JAX.
    h = tanh(x @ p["U"].T)
    h = tanh(3 / h.shape[1] * (h @ p["W1"].T))
    h = tanh(3 / h.shape[1] * (h @ p["W2"].T))
    return (((h * p["a"]).mean(1) - y) ** 2).mean() / 2


def torch_autograd(start: dict[str, np.ndarray]) -> Run:
    n, x, y = len(start["a"]), torch.tensor(X), torch.tensor(Y)

    def run(steps: int) -> object:
        p = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
        noise = torch.empty(n, n)
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            gradients = torch.autograd.grad(loss(p, x[rows], y[rows]), list(p.values()))
            with torch.no_grad():
                for (name, value), g in zip(p.items(), gradients, strict=True):
                    if name.startswith("W"):
                        value.sub_(g, alpha=TAU * n * n).add_(noise.normal_(0, SCALE)).clamp_(-1, 1)
                    else:
                        value.sub_(g, alpha=TAU * n)
        return p

    return run


def torch_by_hand(start: dict[str, np.ndarray]) -> Run:
    """Backpropagation written out, so that no kernel's gradient is ever stored."""
    n, x, y = len(start["a"]), torch.tensor(X), torch.tensor(Y)

    def run(steps: int) -> object:
        u, first, second, a = map(torch.tensor, start.values())
        noise = torch.empty(n, n)
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            h = [torch.tanh(x[rows] @ u.T)]
            for w in first, second:
                h.append(torch.tanh(3 / n * (h[-1] @ w.T)))
            residual = (h[2] @ a / n - y[rows]) / BATCH
            delta = residual[:, None] * a * (1 - h[2] ** 2)
            a.sub_(residual @ h[2], alpha=TAU)
            for w, below in (second, h[1]), (first, h[0]):
                passed = 3 / n * (delta @ w) * (1 - below**2)
                w.addmm_(delta.T, below, alpha=-3 * TAU).add_(noise.normal_(0, SCALE)).clamp_(-1, 1)
                delta = passed
            u.addmm_(delta.T, x[rows], alpha=-TAU)
        return u, first, second, a

    return run


def jax_jitted(start: dict[str, np.ndarray]) -> Run:
    n, x, y = len(start["a"]), jnp.asarray(X), jnp.asarray(Y)

    def step(k: int, p: dict) -> dict:
        for_rows, *keys = jax.random.split(jax.random.fold_in(jax.random.key(0), k), 3)
        rows = jax.random.randint(for_rows, (BATCH,), 0, len(x))
        g = jax.grad(loss)(p, x[rows], y[rows], jnp.tanh)
        moved = {name: p[name] - TAU * n * g[name] for name in ("U", "a")}
        for name, key in zip(("W1", "W2"), keys, strict=True):
            noise = SCALE * jax.random.normal(key, (n, n))
            moved[name] = jnp.clip(p[name] - TAU * n * n * g[name] + noise, -1, 1)
        return moved

    solve = jax.jit(lambda p, steps: jax.lax.fori_loop(0, steps, step, p))
    return lambda steps: jax.block_until_ready(solve(start, steps))


def steps(quick: bool) -> list[Row]:
    """Seconds for one step with minibatches of 32."""
    network, rows = gmv.nn.Network(init, loss, label_dims=(10, 1, 1), data=(X, Y)), []
    for n, count in [(1024, 100), (256, 500)][: 1 if quick else 2]:
        train = partial(gmv.nn.train, network, widths=n, step=TAU, batch=BATCH, dtype=torch.float32)
        start = {name: p.numpy() for name, p in gmv.nn.parameters(train(0, rng=0)).items()}
        runs = {
            "ours": lambda k, train=train: train(k * TAU),
            "torch, autograd": torch_autograd(start),
            "torch, by hand": torch_by_hand(start),
            "JAX, jitted": jax_jitted(start),
        }
        each = per_step(runs, count // 2 if quick else count, 2 if quick else 4)
        rows += against(f"nn.train step, width {n}, batch=32", each.pop("ours"), each)
    return rows
