"""PNSGD against hand-written and autodiff loops in torch and JAX, on triangle - edge."""

from functools import partial

import finite_peers as peers
import numpy as np
import torch
from timing import Row, against, seconds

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


def per_step(run: peers.Run, steps: int) -> float:
    """Seconds a step, without what a run of no steps costs."""
    return (seconds(partial(run, steps), 3) - seconds(partial(run, 0), 3)) / steps


def steps(quick: bool) -> list[Row]:
    """Seconds for one float32 step."""
    rows = []
    for n, replicas, batch, count in JOBS[quick:]:
        count //= 5 if quick else 1
        matrix = gmv.as_step_graphon(gmv.ripple, n).values
        problem = gmv.Problem(OBJECTIVE, matrix, sigma=peers.SIGMA, box=(0, 1))
        settings = {"step": peers.TAU, "replicas": replicas, "batch": batch, "dtype": torch.float32}
        ours = per_step(lambda k, p=problem, s=settings: gmv.pnsgd(p, k * peers.TAU, **s), count)
        start = np.tile(matrix.astype(np.float32), (replicas, 1, 1))
        others = {
            f"{name}, {'autodiff' if autodiff else 'by hand'}": loop(start, bool(batch), autodiff)
            for name, loop in (("torch", peers.torch_loop), ("JAX", peers.jax_loop))
            for autodiff in (False, True)[: 1 + (n >= 1024)]
        }
        job = f"PNSGD step, n = {n}" + f", {replicas} replicas" * (replicas > 1)
        theirs = {name: per_step(run, count) for name, run in others.items()}
        rows += against(job + ", batch=1" * bool(batch), ours, theirs)
    return rows


def descent(quick: bool) -> list[Row]:
    """Seconds for the poster's gradient descent, where all the time is overhead."""
    start = gmv.as_step_graphon(gmv.ripple, 7).values
    problem = gmv.Problem(OBJECTIVE, start, sigma=0, box=(0, 1))
    ours = seconds(lambda: gmv.pnsgd(problem, 6.6, step=1e-4), 1 if quick else 3)
    bare = seconds(lambda: peers.numpy_descent(start, 1e-4, 66_000), 3)
    return against("PGD, n = 7, 66,000 iterations", ours, {"bare NumPy loop": bare})
