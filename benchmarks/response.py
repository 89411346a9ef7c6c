"""Gradients beside one solve and beside finite differences, and variances beside replicas."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import Row, in_turns

import graphon_mv as gmv

EDGE, TRIANGLE = gmv.edge(), gmv.triangle()
#: A variance from this many Gaussian samples has a standard error of 1%.
REPLICAS = 2 * 100**2


def problem(start: object) -> gmv.Problem:
    """σ and a coefficient are parameters, and so is a start that is a tensor."""
    sigma, c = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (0.25, 1.0))
    return gmv.Problem(c * TRIANGLE - EDGE, start, sigma=sigma, box=(0, 1))


def matrix(size: int) -> torch.Tensor:
    return torch.tensor(gmv.as_step_graphon(gmv.ripple, size).values, requires_grad=True)


def gradient(model: gmv.Problem, times: object) -> None:
    TRIANGLE(gmv.differentiable_limit(model, times)).sum().backward()


def gradients(quick: bool) -> list[Row]:
    """The value with its gradient. Against one solve, a ratio above 0.2 is under five solves."""
    jobs = {
        "a constant start": (0.5, 2, 1),
        "ripple, at 21 times": (gmv.ripple, 2, np.linspace(0, 2, 21)),
        "a start of 32×32": (matrix(32), 2 + 32 * 33 // 2, 1),
    }
    rows = []
    for name, (start, count, times) in jobs.items():
        model = problem(start)
        runs = {"ours": gradient, "solve": gmv.solve_fokker_planck}
        took = in_turns(
            {k: partial(run, model, times) for k, run in runs.items()}, 2 if quick else 7
        )
        job = f"Gradient in {count} parameters, from {name}"
        rows.append((job, took["ours"], "one solve", took["solve"]))
        rows.append((job, took["ours"], "differences (scaled up)", (count + 1) * took["solve"]))
    return rows


def variances(quick: bool) -> list[Row]:
    """V for triangles to 1%, on grid labels. The replicas' bias from their step is not counted."""
    observe, replicas, rows = {"triangles": TRIANGLE}, 16 if quick else 128, []
    for name, start in ("a constant", 0.5), ("ripple", gmv.ripple):
        model = gmv.Problem(TRIANGLE - EDGE, start, sigma=0.25, box=(0, 1))
        settings = {"n": 128, "step": 1 / 128, "scheme": "bridge", "keep_weights": False, "rng": 0}
        runs = {
            "ours": partial(
                gmv.fluctuations, model, 1, observe=observe, labels="grid", tolerance=0.01
            ),
            "replicas": partial(
                gmv.pnsgd, model, 1, observe=observe, replicas=replicas, **settings
            ),
        }
        took = in_turns(runs, 1 if quick else 3)
        peer = f"{REPLICAS:,} replicas at n = 128 (scaled up)"
        job = f"Variance to 1%, from {name}"
        rows.append((job, took["ours"], peer, took["replicas"] * REPLICAS / replicas))
    return rows


def memory(quick: bool) -> Iterator[list[str]]:
    """The peak of a new process that takes one gradient, as the steps grow with the horizon."""
    for horizon in (4, 32) if quick else (4, 32, 128):
        command = [sys.executable, __file__, str(horizon)]
        steps, peak = subprocess.check_output(command, text=True).split()
        yield ["Peak memory of a gradient, 32×32", f"{steps} steps", f"{peak} MB"]


if __name__ == "__main__":
    gamma = gmv.differentiable_limit(problem(matrix(32)), float(sys.argv[1]))
    TRIANGLE(gamma).sum().backward()
    # Linux's own count. That of getrusage would start from the parent's peak.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(gamma.attrs["steps"], int(peak) // 1024)
