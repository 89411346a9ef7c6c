"""Does minibatch SGD, with no added noise, converge to the same flow as gradient descent?

Each step estimates the triangle's gradient from one vertex. That error has order 1 in every entry,
but it is multiplied by τ = 1/n and not by √τ, so it should average out like n^(-½).
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import xarray as xr

import graphon_mv as gmv


def main(sizes: Sequence[int] = (16, 32, 64, 128, 256), replicas: int = 16) -> xr.Dataset:
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.ripple, sigma=0, box=(0, 1))
    times = [0.5, 1, 2]
    flow = gmv.gradient_flow(problem, times, resolution=sizes[-1], tolerance=1e-4)
    # One sampled vertex moves all entries together, so the gap varies much between replicas.
    study = gmv.convergence_study(
        problem, times, sizes=sizes, batch=1, replicas=replicas, limit=flow, rng=0
    )
    print(f"SGD {study.attrs['verdict']}. {study.attrs['reason']}")

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    n = sizes[-1]
    run = gmv.pnsgd(problem, times, n=n, step=1 / n, batch=1, rng=1)
    gmv.plot.kernel(run, colorbar=False, ax=axes[0])
    gmv.plot.kernel(flow, ax=axes[1]).set_title(f"gradient flow,  $t$ = {times[-1]}")
    gmv.plot.gaps(study, ax=axes[2])
    axes[1].label_outer()
    axes[2].set_box_aspect(1)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/sgd_convergence.png", dpi=300)
    return study


if __name__ == "__main__":
    main()
