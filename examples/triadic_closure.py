"""Triadic closure: ties form between vertices with common neighbours, and all ties decay.

    dX = (2(1 - X)·Γ∘Γ + 0.1(1 - X) - 0.6X) dt + ½√(X(1 - X)) dB

This drift is the gradient of no objective, so the problem has none.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from torch import Tensor

import graphon_mv as gmv


def closure(t: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    common_neighbours = gamma @ gamma / len(gamma)
    return (2 * common_neighbours + 0.1) * (1 - x) - 0.6 * x


def noise(t: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    return 0.5 * (x * (1 - x)).sqrt()


def main(
    start: Any = gmv.ripple, sizes: Sequence[int] = (16, 32, 64, 128, 256)
) -> tuple[xr.Dataset, xr.Dataset]:
    problem, times = gmv.Problem(None, start, drift=closure, sigma=noise, box=(0, 1)), [0.5, 1, 2]
    limit = gmv.solve_limit(problem, times, observe={"triangles": gmv.triangle()}, rng=0)
    for t, triangles in zip(times, limit["triangles"].values, strict=True):
        print(f"At t = {t:g} the triangle density is {triangles:.3f}.")
    study = gmv.convergence_study(problem, times, sizes=sizes, rng=0)
    print(f"The finite system {study.attrs['verdict']}. {study.attrs['reason']}")

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    run = gmv.pnsgd(problem, times, n=sizes[-1], step=1 / sizes[-1], rng=0)
    gmv.plot.kernel(limit, time=1, colorbar=False, ax=axes[0])
    gmv.plot.kernel(run, time=1, ax=axes[1])
    gmv.plot.gaps(study, ax=axes[2]).set_title(study.attrs["verdict"])
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/triadic_closure.png", dpi=300)
    return limit, study


if __name__ == "__main__":
    main()
