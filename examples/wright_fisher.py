"""Wright-Fisher edges, with selection against those that lie in many triangles.

    dX = 4X(1 - X)(1 - 3Γ∘Γ) dt + ½√(X(1 - X)) dB

The noise vanishes at 0 and 1, so each edge is lost or fixed for good. The finite system converges
to Itô's reading of the equation. Stratonovich's adds σσ′/2 to the drift, and is another limit.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import xarray as xr
from torch import Tensor

import graphon_mv as gmv

START = [[0.2, 0.7], [0.7, 0.4]]


def selection(t: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    return 4 * x * (1 - x) * (1 - 3 * gamma @ gamma / len(gamma))


def genetic_drift(t: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    return 0.5 * (x * (1 - x)).sqrt()


def stratonovich(t: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    return selection(t, x, gamma) + (1 - 2 * x) / 16


def main(sizes: Sequence[int] = (16, 32, 64, 128, 256)) -> dict[str, xr.Dataset]:
    problem = gmv.Problem(None, START, drift=selection, sigma=genetic_drift, box=(0, 1))
    rival = gmv.Problem(None, START, drift=stratonovich, sigma=genetic_drift, box=(0, 1))
    times, studies = [0.5, 1, 2], {}
    figure, axes = plt.subplots(1, 2, figsize=(6.5, 3.2), sharey=True, layout="constrained")
    for ax, name, claim in zip(axes, ["Itô", "Stratonovich"], [problem, rival], strict=True):
        limit = gmv.solve_limit(claim, times, tolerance=2e-4, rng=0)
        study = gmv.convergence_study(problem, times, sizes=sizes, limit=limit, rng=0)
        print(f"Against {name}'s limit: {study.attrs['verdict']}. {study.attrs['reason']}")
        gmv.plot.gaps(study, ax=ax).set_title(f"{name}: {study.attrs['verdict']}")
        ax.label_outer()
        studies[name] = study
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/wright_fisher.png", dpi=300)
    return studies


if __name__ == "__main__":
    main()
