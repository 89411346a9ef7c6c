"""What does a typical graph look like if it has too few triangles for its edges, or too many?

It looks like the graphon that minimises E h(W), h(p) = p log p + (1 - p) log(1 - p), at those
densities. Penalties hold the edges near ½ and the triangles near a target, and the flow finds a
local minimum. Independent edges would give a triangle density of ⅛.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import graphon_mv as gmv


def main(
    targets: Sequence[float] = (0.03, 0.125, 0.25), resolution: int = 16, time: float = 6
) -> list[np.ndarray]:
    size = 2.5 * len(targets) + 0.8, 3.1
    figure, axes = plt.subplots(1, len(targets), figsize=size, layout="constrained")
    minima = []
    for target, ax in zip(targets, axes, strict=True):
        penalty = (gmv.edge() - 0.5) ** 2 + (gmv.triangle() - target) ** 2
        # The entropy's slope is infinite at 0 and 1, so the box and the start stay clear of them.
        problem = gmv.Problem(
            gmv.entropy() + 200 * penalty,
            lambda x, y: 0.01 + 0.98 * gmv.ripple(x, y),
            sigma=0,
            box=(0.01, 0.99),
        )
        flow = gmv.gradient_flow(problem, time, resolution=resolution, tolerance=1e-3)
        last = flow.gamma.values[-1]
        order = gmv.vertex_order(last)
        minima.append(last[np.ix_(order, order)])

        densities = f"edges {gmv.edge()(last):.3f}, triangles {gmv.triangle()(last):.3f}"
        print(f"Target {target}: {densities}, with blocks of values {np.unique(last.round(2))}.")
        gmv.plot.kernel(minima[-1], colorbar=ax is axes[-1], ax=ax)
        ax.set_title(densities, fontsize="medium")
        ax.label_outer()
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/edge_triangle_entropy.png", dpi=300)
    return minima


if __name__ == "__main__":
    main()
