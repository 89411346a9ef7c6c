"""Does the limit predict the training of a linear layer on minibatches, with a loss in torch?

An input is a random function f(v) = Σₖ ξₖ·√2·cos(kπv), for k = 1, 2, 3 and standard normal ξ.
The layer gives ∫ W(u, v) f(v) dv. The target is the same with each ξₖ multiplied by a gain.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import xarray as xr

import graphon_mv as gmv

GAINS = torch.tensor([0.2, -0.15, 0.1], dtype=torch.float64)
DATA = torch.from_numpy(np.random.default_rng(0).standard_normal((500, 3)))


def loss(w: torch.Tensor, data: torch.Tensor = DATA) -> torch.Tensor:
    """The mean squared error. Everything is built from len(w), so it suits any size."""
    labels = (torch.arange(len(w), dtype=w.dtype) + 0.5) / len(w)
    modes = 2**0.5 * torch.cos(torch.pi * torch.arange(1, 4)[:, None] * labels)
    return ((data @ (modes @ w) / len(w) - (data * GAINS) @ modes) ** 2).mean()


def minibatch_gradient(w: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """An unbiased estimate of DR = n²·∇R from eight samples."""
    batch = DATA[rng.integers(len(DATA), size=8)]
    return len(w) ** 2 * torch.func.grad(loss)(w, batch)


def main(n: int = 256, resolution: int = 32) -> tuple[xr.Dataset, xr.Dataset]:
    problem = gmv.Problem(gmv.functional(loss), 0, sigma=0.2, box=(-1, 1))
    times = np.linspace(0, 2, 17)
    limit = gmv.solve_limit(problem, times, resolution=resolution, tolerance=1e-4)
    run = gmv.pnsgd(problem, times, n=n, step=1 / n, gradient=minibatch_gradient, rng=0)
    print(
        f"The loss falls from {run.objective[0].item():.3f} to {run.objective[-1].item():.4f}, "
        f"within {abs(run.objective - limit.objective).max().item():.4f} of the limit's curve."
    )

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    gmv.plot.kernel(run, cmap="RdBu_r", colorbar=False, ax=axes[0])
    gmv.plot.kernel(limit, cmap="RdBu_r", ax=axes[1])
    axes[2].plot(times, limit.objective, label="limit")
    axes[2].plot(times, run.objective, "o", color="0.3", markersize=3, label=f"PNSGD, $n$ = {n}")
    axes[2].set(xlabel="$t$", ylabel="loss on all the data", ylim=0)
    axes[2].legend(frameon=False)
    axes[1].label_outer()
    axes[2].set_box_aspect(1)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/linear_regression.png", dpi=300)
    return limit, run


if __name__ == "__main__":
    main()
