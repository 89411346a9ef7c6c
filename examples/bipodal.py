"""Which graphon has the most entropy at given edge and triangle densities, and does SGD find it?

At each of these points the search, free to use many blocks, ends with two: it is bipodal. Then
penalties take the constraints' place. With little noise, the limit of PNSGD settles near the
optimum, from a start that has the right widths and other values.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import graphon_mv as gmv

POINTS = (0.5, 0.1), (0.3, 0.01), (0.3, 0.1), (0.6, 0.217), (0.6, 0.3), (0.8, 0.505)
EDGE, TRIANGLE = gmv.edge(), gmv.triangle()


def settle(optimum: xr.Dataset, sigma: float) -> np.ndarray:
    """Γ at rest, under the augmented Lagrangian, of which the optimum is a minimum."""
    objective = gmv.entropy()
    for density, target, multiplier in zip(
        (EDGE, TRIANGLE), optimum.constraint_value.values, optimum.multiplier.values, strict=True
    ):
        objective += 200 * (density - target) ** 2 - multiplier * density
    start = gmv.StepGraphon([[0.05, 0.9], [0.9, 0.3]], optimum.width)
    problem = gmv.Problem(objective, start, sigma=sigma, box=(0.01, 0.99))
    return gmv.solve_limit(problem, [10]).gamma.values[-1]


def main(
    points: Sequence[tuple[float, float]] = POINTS, sigmas: Sequence[float] = (0.4, 0.2, 0.1, 0.05)
) -> tuple[list[xr.Dataset], list[float]]:
    figure = plt.figure(figsize=(2.3 * len(points) + 1, 6.5), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[3, 2])
    plane, approach = top.subplots(1, 2)
    optima = []
    for (e, t), ax in zip(points, bottom.subplots(1, len(points), squeeze=False)[0], strict=True):
        optimum = gmv.minimize(gmv.entropy(), subject_to=[(EDGE, e), (TRIANGLE, t)], rng=0)
        optima.append(optimum)
        widths = optimum.width.values.round(4)
        print(f"At ({e}, {t}) the least is {optimum.objective:.9f}, on blocks of widths {widths}.")
        gmv.plot.edge_triangle(optimum, ax=plane)
        gmv.plot.kernel(optimum, colorbar=len(optima) == len(points), ax=ax)
        ax.set_title(f"$e$ = {e}, $t$ = {t}", color=plane.lines[-1].get_color())

    gaps = [np.abs(settle(optima[0], sigma) - optima[0].gamma.values).max() for sigma in sigmas]
    print(f"At σ = {sigmas[-1]}, the limit settles {gaps[-1]:.1e} from the first optimum.")
    approach.loglog(sigmas, gaps, "o-")
    approach.set_xticks(sigmas, map(str, sigmas))
    approach.set_xticks([], minor=True)
    approach.set(xlabel="σ", ylabel=f"largest gap from Γ to the optimum at {points[0]}")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/bipodal.png", dpi=300)
    return optima, gaps


if __name__ == "__main__":
    main()
