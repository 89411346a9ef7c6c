"""How much noise can the bipartite minimiser of triangle - edge stand?

The constant state is stable at every σ. The state with two blocks is stable up to a fold, where it
meets an unstable one that lies between the two. Well before that, the constant state has the lower
free energy R + (σ²/2)·E log p, and the blocks are only metastable.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy.interpolate import CubicSpline

import graphon_mv as gmv


def branch_from(start: object) -> xr.Dataset:
    def at(sigma: float) -> gmv.Problem:
        return gmv.Problem(gmv.triangle() - gmv.edge(), start, sigma=sigma, box=(0, 1))

    return gmv.continuation(at, (0.05, 0.4))


def main() -> tuple[float, float]:
    blocks, constant = branch_from(gmv.complete_multipartite(2)), branch_from(0.5)
    constant_energy = CubicSpline(constant.parameter, constant.free_energy)

    def excess(branch: xr.Dataset) -> np.ndarray:
        return branch.free_energy.values - constant_energy(branch.parameter)

    stable = blocks.isel(point=blocks.stable)
    (crossing,) = CubicSpline(stable.parameter, excess(stable)).roots(extrapolate=False)
    fold = blocks.parameter[blocks.fold].item()
    print(f"Two blocks have the lower free energy up to σ = {crossing:.4f}.")
    print(f"They are metastable from there to the fold, at σ = {fold:.6f}.")

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
    gmv.plot.branches(blocks, constant, ax=left)
    gmv.plot.branches(blocks, constant, variable=excess, names=["two blocks", "constant"], ax=right)
    right.set(
        ylabel="free energy, less the constant state's", xlim=(0.24, 0.36), ylim=(-0.01, 0.01)
    )
    left.get_legend().remove()
    for ax in left, right:
        ax.axvspan(crossing, fold, color="0.92", zorder=0)
        ax.set(xlabel=r"$\sigma$")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/phase_diagram.png", dpi=200)
    return crossing, fold


if __name__ == "__main__":
    main()
