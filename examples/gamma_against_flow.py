"""The noise has mean zero, so is Γ just the gradient flow?

The walls say otherwise: dΓ/dt = -DR(Γ) + (σ²/2)·(p(lo) - p(hi)), where p is the density of X.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import graphon_mv as gmv


def main(
    sigmas: Sequence[float] = (0.25, 0.18, 0.12, 0.08, 0.05, 0.03), resolution: int = 32
) -> list[float]:
    objective, times = gmv.triangle() - gmv.edge(), np.linspace(0, 4, 9)
    problems = [gmv.Problem(objective, gmv.ripple, sigma=sigma, box=(0, 1)) for sigma in sigmas]
    settings = {"resolution": resolution, "tolerance": 1e-4}
    flow = gmv.gradient_flow(problems[0], times, **settings)  # It ignores σ.
    limits = [gmv.solve_limit(problem, times, **settings) for problem in problems]
    gaps = [gmv.compare(limit, flow).l2.max().item() for limit in limits]
    print(
        f"The largest L² gap between Γ and the flow is {gaps[0]:.2g} at σ = {sigmas[0]}, "
        f"and {gaps[-1]:.2g} at σ = {sigmas[-1]}."
    )

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    gmv.plot.kernel(flow, colorbar=False, ax=axes[0]).set_title("gradient flow,  $t$ = 4")
    gmv.plot.kernel(limits[0], ax=axes[1]).set_title(
        rf"$\Gamma$,  $\sigma$ = {sigmas[0]},  $t$ = 4"
    )
    axes[2].plot(sigmas, gaps, "o-", markersize=4)
    axes[2].set(xlabel=r"$\sigma$", ylabel="largest $L^2$ gap over time", xlim=0, ylim=0)
    axes[1].label_outer()
    axes[2].set_box_aspect(1)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/gamma_against_flow.png", dpi=300)
    return gaps


if __name__ == "__main__":
    main()
