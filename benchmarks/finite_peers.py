"""PNSGD for triangle - edge as an expert would write it without us, in float32.

Each function returns a callable that takes some steps from ``start``, of shape (replicas, n, n).
Noise is drawn for the upper triangle only, and spread over the matrix by one gather.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch

SIGMA, TAU = 0.25, 1e-3
SCALE = SIGMA * TAU**0.5

Run = Callable[[int], object]


def _symmetric_index(n: int) -> np.ndarray:
    index, upper = np.zeros((n, n), dtype=np.int32), np.triu_indices(n)
    index[upper] = index.T[upper] = np.arange(len(upper[0]))
    return index


def torch_loop(start: np.ndarray, batch: bool = False, autodiff: bool = False) -> Run:
    replicas, n, _ = start.shape
    cells = n * (n + 1) // 2
    offsets = cells * np.arange(replicas, dtype=np.int32)[:, None, None]
    index = torch.from_numpy(_symmetric_index(n) + offsets).flatten()

    def run(steps: int) -> torch.Tensor:
        w, noise = torch.tensor(start), torch.empty(replicas * cells)
        moved = torch.empty_like(w)
        for k in np.random.default_rng(0).integers(n, size=steps).tolist():
            # The edge term's drift, τ, rides in the noise's mean.
            torch.index_select(noise.normal_(TAU, SCALE), 0, index, out=moved.view(-1))
            if autodiff:
                leaf = w.detach().requires_grad_()
                (slope,) = torch.autograd.grad((leaf @ leaf * leaf).sum() / n, leaf)
                moved.sub_(slope, alpha=TAU)
            elif batch:
                moved.addcmul_(w[:, k, :, None], w[:, k, None, :], value=-3 * TAU)
            else:
                moved.baddbmm_(w, w, alpha=-3 * TAU / n)
            w.add_(moved).clamp_(0, 1)
        return w

    return run


def jax_loop(start: np.ndarray, batch: bool = False, autodiff: bool = False) -> Run:
    replicas, n, _ = start.shape

    @jax.jit
    def solve(w: jax.Array, index: jax.Array, steps: int) -> jax.Array:
        def step(k: int, w: jax.Array) -> jax.Array:
            for_noise, for_batch = jax.random.split(jax.random.fold_in(jax.random.key(0), k))
            noise = jax.random.normal(for_noise, (replicas, n * (n + 1) // 2))
            if autodiff:
                slope = jax.grad(lambda w: (w @ w * w).sum() / n)(w)
            elif batch:
                row = w[:, jax.random.randint(for_batch, (), 0, n)]
                slope = 3 * row[:, :, None] * row[:, None, :]
            else:
                slope = 3 / n * (w @ w)
            spread = jax.lax.optimization_barrier(noise)[:, index]
            return jnp.clip(w + TAU * (1 - slope) + SCALE * spread, 0, 1)

        return jax.lax.fori_loop(0, steps, step, w)

    arguments = jnp.asarray(start), jnp.asarray(_symmetric_index(n))
    return lambda steps: solve(*arguments, steps).block_until_ready()


def numpy_descent(start: np.ndarray, tau: float, steps: int) -> np.ndarray:
    w, rate = start, 3 * tau / len(start)
    for _ in range(steps):
        w = np.minimum(np.maximum(w + tau - rate * (w @ w), 0), 1)
    return w
