"""How far does the triangle density of a finite system stray from its limit?

It is Gaussian, with the variance V/n². Independent entries would give several times more: the mean
field pulls each fluctuation back.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy.stats import norm

import graphon_mv as gmv


def main(n: int = 64, replicas: int = 2000) -> xr.Dataset:
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), 0.5, sigma=0.25, box=(0, 1))
    observe, times = {"triangles": gmv.triangle()}, np.linspace(0, 2, 17)
    study = gmv.fluctuation_study(
        problem, times, observe=observe, sizes=[n], step=1 / 128, replicas=replicas, rng=0
    )
    last = study.isel(time=-1).squeeze()
    # The derivative of the triangle density at a constant graphon p is 3p².
    limit = gmv.solve_fokker_planck(problem, times[-1]).squeeze()
    naive = 2 * limit.variance * (3 * limit.gamma**2) ** 2
    print(
        f"At t = 2, V = {last.entry_variance:.5f}, where independent entries give {naive:.3f}. "
        f"At n = {n} the variance is {last.ratio:.2f} ± {last.ratio_stderr:.2f} times V/n²."
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(8.5, 3.2), layout="constrained")
    runs = gmv.pnsgd(
        problem, times, n=n, step=1 / 128, scheme="bridge", replicas=8, observe=observe, rng=1
    )
    gmv.plot.band(study, run=runs, ax=left)
    scaled, x = n * (last.value - last.value.mean()), np.linspace(-0.8, 0.8, 201)
    right.hist(scaled, 30, density=True, alpha=0.5, label=f"{replicas} runs")
    right.plot(x, norm.pdf(x, scale=last.entry_variance.item() ** 0.5), "k", label="predicted")
    right.plot(x, norm.pdf(x, scale=naive.item() ** 0.5), "k--", label="independent entries")
    right.set(xlabel="$n$·(triangles - their mean), at $t$ = 2", ylabel="density")
    right.legend(frameon=False, fontsize="x-small", loc="upper left")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/triangle_clt.png", dpi=300)
    return study


if __name__ == "__main__":
    main()
