"""A constant start stays constant in the limit. At which σ does a finite system turn bipartite?

Each pair (n, σ) is one task on a local Dask cluster, which needs the extra graphon-mv[dask].
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from dask.distributed import Client, LocalCluster

import graphon_mv as gmv

SIGMAS = np.linspace(0.16, 0.36, 11)


def last_triangles(n: int, sigma: float, rng: np.random.Generator) -> xr.DataArray:
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), 0.5, sigma=sigma, box=(0, 1))
    observe = {"triangles": gmv.triangle()}
    runs = gmv.pnsgd(problem, 50, n=n, step=0.02, replicas=16, observe=observe, rng=rng)
    return runs.triangles.squeeze("time")


def main(
    sizes: Sequence[int] = (12, 24, 48), sigmas: Sequence[float] = SIGMAS, workers: int = 2
) -> xr.DataArray:
    # Even with no dashboard the scheduler serves HTTP. Port 0 lets it take any free one.
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, scheduler_kwargs=scheduler, **local) as cluster,
        Client(cluster) as client,
    ):
        grid = {"n": sizes, "sigma": sigmas}
        triangles = gmv.sweep(last_triangles, grid, executor=client.get_executor(), rng=0).triangles

    # The constant state has a triangle density near 0.18, and the bipartite one far less.
    mostly_bipartite = triangles.median("replica") < 0.12
    highest = triangles.sigma.where(mostly_bipartite).max("sigma")
    found = ", ".join(f"{highest.sel(n=n).item():.2f} for n = {n}" for n in sizes)
    print(f"By t = 50 most runs are bipartite up to σ = {found}.")

    figure, ax = plt.subplots(figsize=(4.8, 3.4), layout="constrained")
    for n in sizes:
        low, middle, high = triangles.sel(n=n).quantile([0.25, 0.5, 0.75], "replica")
        ax.plot(sigmas, middle, "o-", markersize=3, label=f"$n$ = {n}")
        ax.fill_between(sigmas, low, high, alpha=0.2)
    ax.set(xlabel=r"$\sigma$", ylabel="triangle density at $t$ = 50", ylim=0)
    ax.locator_params(nbins=5)
    ax.legend(title="median, quartiles", frameon=False, loc="upper left", alignment="left")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/dask_sweep.png", dpi=300)
    return highest


if __name__ == "__main__":
    main()
