"""Induced densities beside torch autograd, and `minimize` beside SLSQP from random starts."""

import time
from functools import partial
from itertools import combinations

import numpy as np
import torch
from scipy import optimize
from scipy.special import logit, xlogy
from timing import Row, in_turns
from torch import Tensor

import graphon_mv as gmv

#: The edges of each graph, and the sizes.
GRAPHS = {
    "the paw": ([(0, 1), (0, 2), (1, 2), (2, 3)], (16, 64)),
    "the bull": ([(0, 1), (0, 2), (1, 2), (0, 3), (1, 4)], (8, 32)),
    "6 vertices, no symmetry": ([(0, 1), (1, 2), (2, 3), (3, 4), (1, 5), (2, 5)], (8, 24)),
}
#: The edge density, the triangle density if the entropy is minimised, and the minimum.
OPTIMA = {
    "Fewest triangles at e = 0.77": (0.77, None, 0.419028630),
    "Entropy at (0.6, 0.217)": (0.6, 0.217, -0.670758605),
}
#: The peer is stopped after this many seconds.
_PATIENCE = 10


def by_autograd(edges: list[tuple[int, int]], matrix: Tensor) -> Tensor:
    """DR, up to a factor, through one ``einsum`` that opt_einsum orders."""
    leaf = matrix.detach().requires_grad_()
    pairs, rest = list(combinations(range(1 + np.max(edges)), 2)), 1 - leaf
    equation = ",".join("abcdef"[u] + "abcdef"[v] for u, v in pairs) + "->"
    total = torch.einsum(equation, *(leaf if pair in edges else rest for pair in pairs))
    gradient = torch.autograd.grad(total, leaf)[0]
    return gradient + gradient.T


def one_start(e: float, t: float | None, size: int, rng: np.random.Generator) -> float:
    """SLSQP over values and widths, with gradients in closed form. Infinite if it fails."""
    rows, columns = np.triu_indices(size)
    index = np.empty((size, size), int)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    twice = 2.0 - (rows == columns)

    def density(kind: str, x: np.ndarray) -> tuple[float, np.ndarray]:
        w, widths = x[index], x[-size:]
        if kind == "triangle":
            paths = w * widths @ w
            local, slope, order = w * paths, 3 * paths, 3
        elif kind == "entropy":
            local, slope, order = xlogy(w, w) + xlogy(1 - w, 1 - w), logit(w), 2
        else:
            local, slope, order = w, np.ones_like(w), 2
        at_vertex = local @ widths
        in_values = slope[rows, columns] * twice * widths[rows] * widths[columns]
        return at_vertex @ widths, np.append(in_values, order * at_vertex)

    targets = {"edge": e} | ({} if t is None else {"triangle": t})
    ones = np.append(0 * twice, np.ones(size))
    constraints = {
        "type": "eq",
        "fun": lambda x: [ones @ x - 1, *(density(k, x)[0] - v for k, v in targets.items())],
        "jac": lambda x: [ones, *(density(k, x)[1] for k in targets)],
    }
    gap = 0 if t is None else 1e-9
    found = optimize.minimize(
        partial(density, "triangle" if t is None else "entropy"),
        np.append(rng.random(len(rows)), rng.dirichlet(np.ones(size))),
        jac=True,
        method="SLSQP",
        bounds=[(gap, 1 - gap)] * len(ones),
        constraints=constraints,
        options={"ftol": 1e-14, "maxiter": 500},
    )
    return found.fun if np.abs(constraints["fun"](found.x)).max() < 1e-9 else np.inf


def peer_seconds(e: float, t: float | None, least: float, patience: float) -> float:
    """The time to find ``least`` with a chance of 95%, from the rate of hits on 2 to 6 blocks."""
    rng, begun, tried, hits = np.random.default_rng(0), time.perf_counter(), 0, 0
    while time.perf_counter() - begun < patience:
        hits += abs(one_start(e, t, 2 + tried % 5, rng) - least) < 1e-7
        tried += 1
    # With no hit, one is granted, so the time is a lower bound.
    return -np.log(0.05) * (time.perf_counter() - begun) / max(hits, 1)


def run(quick: bool) -> list[Row]:
    """(job, our seconds, peer's name, peer's seconds)."""
    rows, generator = [], torch.Generator().manual_seed(0)
    for name, (edges, sizes) in GRAPHS.items():
        for n in sizes:
            noise = torch.rand(n, n, dtype=torch.float64, generator=generator)
            matrix = (noise + noise.T) / 2
            ours = partial(gmv.induced_density(edges).derivative, matrix)
            peer = partial(by_autograd, edges, matrix)
            torch.testing.assert_close(ours() / ours().norm(), peer() / peer().norm())
            ours_took, peer_took = in_turns({0: ours, 1: peer}, 1 if quick else 5).values()
            rows.append((f"Induced DR of {name}, n = {n}", ours_took, "torch autograd", peer_took))
    for name, (e, t, least) in OPTIMA.items():
        objective = gmv.triangle() if t is None else gmv.entropy()
        constraints = [(gmv.edge(), e)] + ([] if t is None else [(gmv.triangle(), t)])
        ours = partial(gmv.minimize, objective, subject_to=constraints, rng=0)
        assert abs(ours().objective - least) < 1e-7
        peer_took = peer_seconds(e, t, least, _PATIENCE / (4 if quick else 1))
        rows.append((name, in_turns({0: ours}, 1)[0], "SLSQP from random starts", peer_took))
    return rows
