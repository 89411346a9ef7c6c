"""How few triangles can a graph with a given density of edges have?

Razborov's answer is a curve of scallops, one for each number of parts in a complete multipartite
graph. The search is told none of that: it gets the triangles, the edges and a seed.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import graphon_mv as gmv


def main(densities: Sequence[float] = tuple(np.linspace(0.51, 0.87, 37))) -> np.ndarray:
    e = np.array(densities)
    optima = [gmv.minimize(gmv.triangle(), subject_to=[(gmv.edge(), x)], rng=0) for x in e]
    found = np.array([optimum.objective.item() for optimum in optima])
    parts = np.array([optimum.sizes["x"] for optimum in optima])
    gap = np.abs(found - gmv.plot.triangle_bounds(e)[0]).max()
    print(f"With {parts.min()} to {parts.max()} blocks, at most {gap:.0e} from Razborov's curve.")

    figure, axes = plt.subplot_mosaic("aaa;bcd", figsize=(8, 6), layout="constrained")
    # The scallops show once Goodman's parabola, which joins their ends, is taken away.
    fine = np.linspace(0.5, 0.88, 800)
    theorem = gmv.plot.triangle_bounds(fine)[0]
    axes["a"].plot(fine, theorem - fine * (2 * fine - 1), color="0.4", label="Razborov's theorem")
    for count in np.unique(parts):
        x, t = e[parts == count], found[parts == count]
        axes["a"].plot(x, t - x * (2 * x - 1), "o", markersize=5, label=f"found: {count} blocks")
    axes["a"].set(xlabel="edge density $e$", ylabel="least triangle density $- e(2e - 1)$")
    axes["a"].legend(frameon=False, fontsize="small", ncols=2)
    for name, k in zip("bcd", np.array([1, 2, 3]) * len(e) // 4, strict=True):
        gmv.plot.kernel(optima[k], colorbar=name == "d", ax=axes[name])
        axes[name].set_title(f"$e$ = {e[k]:.2f}")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/razborov.png", dpi=300)
    return found


if __name__ == "__main__":
    main()
