"""Does projected noisy SGD converge to Γ, whatever the law of its noise?

The cut gap should fall like n^(-½). The L² gap should stay, since each entry stays noisy.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import xarray as xr

import graphon_mv as gmv


def main(sizes: Sequence[int] = (16, 32, 64, 128, 256), replicas: int = 4) -> dict[str, xr.Dataset]:
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.ripple, sigma=0.25, box=(0, 1))
    times = [0.5, 1, 2]
    limit = gmv.solve_limit(problem, times, tolerance=1e-4)
    studies = {
        noise: gmv.convergence_study(
            problem, times, sizes=sizes, replicas=replicas, noise=noise, limit=limit, rng=seed
        )
        for seed, noise in enumerate(["gaussian", "rademacher", "uniform"])
    }
    for noise, study in studies.items():
        print(f"With {noise} noise, PNSGD {study.attrs['verdict']}. {study.attrs['reason']}")

    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    for ax, (noise, study) in zip(axes, studies.items(), strict=True):
        gmv.plot.gaps(study, ax=ax).set_title(f"{noise.capitalize()} noise")
        ax.label_outer()
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/pnsgd_convergence.png", dpi=300)
    return studies


if __name__ == "__main__":
    main()
