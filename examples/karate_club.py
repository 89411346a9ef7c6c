"""Can a gradient flow from the friendships in Zachary's karate club tell how the club split?

Ties range from -1 (hostile) to 1 (friendly). Raising the triangle density makes a friend's friend a
friend. A penalty on the squared degrees, star(2), keeps everyone from joining one side.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np

import graphon_mv as gmv


def main(penalty: float = 1, tolerance: float = 1e-4) -> list[int]:
    club = nx.karate_club_graph()
    friendships = gmv.from_networkx(club, weight=None)  # Its own weights go up to 7.
    problem = gmv.Problem(penalty * gmv.star(2) - gmv.triangle(), friendships, sigma=0, box=(-1, 1))
    times = [0, 1.5, 6]
    ties = gmv.gradient_flow(problem, times, tolerance=tolerance).gamma.values

    predicted = ties[-1, 0] > 0  # Node 0 is the instructor, Mr. Hi.
    joined = np.array([club.nodes[member]["club"] == "Mr. Hi" for member in club])
    missed = np.flatnonzero(predicted != joined).tolist()
    print(f"The flow places {len(club) - len(missed)} of {len(club)} members, and misses {missed}.")

    figure, axes = plt.subplots(1, 4, figsize=(10.5, 2.8), layout="constrained")
    order = np.argsort(~joined, kind="stable")
    gmv.plot.strip((times, ties[:, order][:, :, order]), cmap="RdBu_r", ax=axes[:3])
    nx.draw(
        club,
        nx.spring_layout(club, weight=None, seed=1),
        ax=axes[3],
        node_size=50,
        node_color=np.where(predicted, "C1", "C2"),
        edgecolors=np.where(predicted == joined, "none", "black"),
        linewidths=1.5,
        edge_color="0.75",
    )
    axes[3].set_title("predicted sides (ring: wrong)", fontsize="medium")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/karate_club.png", dpi=300)
    return missed


if __name__ == "__main__":
    main()
