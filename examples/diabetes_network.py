"""Does the limit predict noisy SGD on a real regression, as three hidden layers widen?

The noise-free flow is a tempting guess, since the noise has mean 0. But the walls turn it into a
force, and the study tells the two apart.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from sklearn.datasets import load_diabetes

import graphon_mv as gmv


def main(
    widths: tuple[int, ...] = (16, 8, 16), rows: int = 442, time: float = 2, **options: object
) -> dict[str, xr.Dataset]:
    inputs, targets = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    network = gmv.nn.mlp(inputs[:rows], targets[:rows], depth=3, sigma=0.5)
    times = np.linspace(0, time, 5)
    limit = gmv.nn.limit(network, times, widths=widths, rng=0)
    flow = gmv.nn.limit(network, times, widths=widths, noise=False, rng=0)

    studies = {}
    for name, claim in ("limit", limit), ("noise-free flow", flow):
        study = gmv.nn.convergence_study(network, times, limit=claim, rng=0, **options)
        print(f"Against the {name}: {study.attrs['verdict']}. {study.attrs['reason']}")
        print(study[["rate", "floor_bound", "verdict"]].to_pandas())
        studies[name] = study

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    gmv.plot.losses(studies["limit"], ax=axes[0])
    for (name, study), ax in zip(studies.items(), axes[1:], strict=True):
        gmv.plot.gaps(study, ax=ax).set_title(f"against the {name}")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/diabetes_network.png", dpi=200)
    return studies


if __name__ == "__main__":
    main()
