"""PNSGD against hand-written and autodiff loops in torch and JAX, on triangle - edge."""

from functools import partial

import finite_peers as peers
import numpy as np
import torch
from timing import Row, against, in_turns

import graphon_mv as gmv

OBJECTIVE = gmv.triangle() - gmv.edge()

#: n, replicas, batch, and the steps to time.
JOBS = [
    (2048, 1, None, 20),
    (1024, 1, None, 100),
    (256, 1, None, 2000),
    (64, 64, None, 1000),
    (32, 64, None, 2000),
    (256, 1, 1, 5000),
]


def per_step(runs: dict[str, peers.Run], steps: int, rounds: int) -> dict[str, float]:
    """Seconds a step, without what a run of no steps costs."""
    jobs = {(name, k): partial(run, k) for name, run in runs.items() for k in (0, steps)}
    took = in_turns(jobs, rounds)
    return {name: (took[name, steps] - took[name, 0]) / steps for name in runs}


def steps(quick: bool) -> list[Row]:
    """Seconds for one float32 step."""
    rows = []
    for n, replicas, batch, count in JOBS[quick:]:
        count //= 5 if quick else 1
        matrix = gmv.as_step_graphon(gmv.ripple, n).values
        problem = gmv.Problem(OBJECTIVE, matrix, sigma=peers.SIGMA, box=(0, 1))
        settings = {"step": peers.TAU, "replicas": replicas, "batch": batch, "dtype": torch.float32}
        ours = {"ours": lambda k, p=problem, s=settings: gmv.pnsgd(p, k * peers.TAU, **s)}
        start = np.tile(matrix.astype(np.float32), (replicas, 1, 1))
        others = {
            f"{name}, {'autodiff' if autodiff else 'by hand'}": loop(start, bool(batch), autodiff)
            for name, loop in (("torch", peers.torch_loop), ("JAX", peers.jax_loop))
            for autodiff in (False, True)[: 1 + (n >= 1024)]
        }
        job = f"PNSGD step, n = {n}" + f", {replicas} replicas" * (replicas > 1)
        each = per_step(ours | others, count, 2 if quick else 5)
        rows += against(job + ", batch=1" * bool(batch), each.pop("ours"), each)
    return rows


def descent(quick: bool) -> list[Row]:
    """Seconds for the poster's gradient descent, where all the time is overhead."""
    start = gmv.as_step_graphon(gmv.ripple, 7).values
    problem = gmv.Problem(OBJECTIVE, start, sigma=0, box=(0, 1))
    runs = {
        "ours": partial(gmv.pnsgd, problem, 6.6, step=1e-4),
        "bare NumPy loop": partial(peers.numpy_descent, start, 1e-4, 66_000),
    }
    took = in_turns(runs, 1 if quick else 5)
    return against("PGD, n = 7, 66,000 iterations", took.pop("ours"), took)
