"""Glauber dynamics for the edge-triangle exponential random graph: a chain on simple graphs.

The graph A has a weight proportional to exp(-n²·R(A)). At rate 1 each pair of vertices redraws its
edge from its law given the rest. The claim is that A converges to the solution of

    Γ′ = logistic(-2·DR(Γ)) - Γ.

The chain is no run of `pnsgd`, so the study gets it as ``simulate``, and needs no problem.
"""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy.special import expit
from torch import Tensor

import graphon_mv as gmv

EDGES, TRIANGLES = -0.5, 0.8
R = EDGES * gmv.edge() + TRIANGLES * gmv.triangle()
START = gmv.StepGraphon([[0.2, 0.7], [0.7, 0.4]])


def glauber(n: int, times: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """The exact chain, one update after another."""
    labels = (np.arange(n) + 0.5) / n
    upper = np.triu(rng.random((n, n)) < START(labels[:, None], labels), 1)
    # A set of neighbours is the bits of one integer, so common ones take a single AND.
    rows = [
        int.from_bytes(np.packbits(row, bitorder="little"), "little") for row in upper | upper.T
    ]
    # An edge with k common neighbours adds 2·EDGES + 6·TRIANGLES·k/n to n²·R.
    chance = expit(-2 * EDGES - 6 * TRIANGLES * np.arange(n) / n).tolist()
    pairs, path = np.triu_indices(n, 1), []
    for duration in np.diff(times, prepend=0):
        drawn = rng.integers(len(pairs[0]), size=rng.poisson(duration * len(pairs[0])))
        updates = (
            pairs[0][drawn].tolist(),
            pairs[1][drawn].tolist(),
            rng.random(len(drawn)).tolist(),
        )
        for i, j, u in zip(*updates, strict=True):
            if (u < chance[(rows[i] & rows[j]).bit_count()]) != rows[i] >> j & 1:
                rows[i] ^= 1 << j
                rows[j] ^= 1 << i
        packed = np.array([bytearray(row.to_bytes(n // 8 + 1, "little")) for row in rows])
        path.append(np.unpackbits(packed, axis=1, count=n, bitorder="little"))
    return path


def mean_field(t: Tensor, x: Tensor, gamma: Tensor) -> Tensor:
    return (-2 * R.derivative(gamma)).sigmoid() - x


def main(sizes: Sequence[int] = (32, 64, 128, 256)) -> xr.Dataset:
    times = [0.5, 1, 2]
    equation = gmv.Problem(None, START, drift=mean_field, sigma=0, box=(0, 1))
    limit = gmv.solve_limit(equation, times, tolerance=1e-5)
    study = gmv.convergence_study(None, times, sizes=sizes, simulate=glauber, limit=limit, rng=0)
    print(f"The chain {study.attrs['verdict']}. {study.attrs['reason']}")

    figure, axes = plt.subplots(1, 3, figsize=(9.5, 3), layout="constrained")
    [graph] = glauber(sizes[-1], np.array([1.0]), np.random.default_rng(0))
    gmv.plot.kernel(limit, time=1, colorbar=False, ax=axes[0])
    gmv.plot.kernel(graph, ax=axes[1]).set_title("The graph at t = 1")
    gmv.plot.gaps(study, ax=axes[2]).set_title(study.attrs["verdict"])
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/glauber.png", dpi=300)
    return study


if __name__ == "__main__":
    main()
