"""Does gradient descent on triangle - edge find the densest graph without triangles?

By Mantel's theorem it has ⌊n²/4⌋ edges, and is complete bipartite with balanced parts.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np

import graphon_mv as gmv


def main(n: int = 64, starts: int = 16) -> nx.Graph:
    uniform_entries = gmv.Quantile(lambda u, x, y: u)
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), uniform_entries, sigma=0, box=(0, 1))
    times = np.r_[0, np.geomspace(0.05, 200, 120)]
    runs = gmv.pnsgd(problem, times, n=n, step=0.05, replicas=starts, rng=0)

    # Unbalanced bipartite graphs are local minima, so keep the best of several starts.
    best = runs.isel(replica=runs.objective.isel(time=-1).argmin("replica").item())
    first, last = best.weights.values[[0, -1]]
    graph = gmv.to_networkx(last.round())
    print(
        f"The best of {starts} starts has {graph.number_of_edges()} edges and "
        f"{sum(nx.triangles(graph).values()) // 3} triangles. Mantel's bound is {n**2 // 4} edges."
    )

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    order = np.ix_(*[gmv.vertex_order(last)] * 2)
    gmv.plot.strip((times[[0, -1]], [first[order], last[order]]), ax=axes[:2])
    gmv.plot.edge_triangle(best, label="descent", ax=axes[2])
    axes[2].set(xlim=(0.25, 0.75), ylim=(-0.02, 0.7), box_aspect=1)
    axes[2].legend(frameon=False, fontsize="small", loc="upper left")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/mantel.png", dpi=300)
    return graph


if __name__ == "__main__":
    main()
