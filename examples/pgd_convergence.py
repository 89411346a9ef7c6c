"""Does projected gradient descent converge to the gradient flow on graphons, and how fast?

The step is τ = 1/n, so the errors of the grid and of the step should both fall like 1/n.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import xarray as xr

import graphon_mv as gmv


def main(sizes: Sequence[int] = (8, 16, 32, 64, 128)) -> xr.Dataset:
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.ripple, sigma=0, box=(0, 1))
    times = [0.5, 1, 2]
    # On a finer grid than any matrix, so that the gap includes the matrices' coarseness.
    flow = gmv.gradient_flow(problem, times, resolution=4 * sizes[-1], tolerance=1e-4)
    study = gmv.convergence_study(problem, times, sizes=sizes, limit=flow)
    print(f"PGD {study.attrs['verdict']}. {study.attrs['reason']}")

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    n = sizes[1]
    gmv.plot.kernel(gmv.pnsgd(problem, times, n=n, step=1 / n), colorbar=False, ax=axes[0])
    gmv.plot.kernel(flow, ax=axes[1]).set_title(f"gradient flow,  $t$ = {times[-1]}")
    gmv.plot.gaps(study, ax=axes[2])
    axes[1].label_outer()
    axes[2].set_box_aspect(1)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/pgd_convergence.png", dpi=300)
    return study


if __name__ == "__main__":
    main()
