"""What a user's own functions cost in the finite system, and a whole study at a faint noise."""

from functools import partial

import torch
from finite import per_step
from timing import Row, against, once

import graphon_mv as gmv

N, TAU = 512, 1e-3


def turan(w: torch.Tensor) -> torch.Tensor:
    return (w @ w * w).mean() / len(w) - w.mean()


def own_passes(w: torch.Tensor, steps: int) -> None:
    for _ in range(steps):
        leaf = w.detach().requires_grad_()
        torch.autograd.grad(turan(leaf), leaf)


def functional(quick: bool) -> list[Row]:
    """Seconds for a whole step, against the gradient alone, which no autodiff loop can beat."""
    start, rows = gmv.as_step_graphon(gmv.ripple, N).values, []
    problem = gmv.Problem(gmv.functional(turan), start, sigma=0.25, box=(0, 1))
    for dtype in torch.float64, torch.float32:
        runs = {
            "ours": lambda k, dtype=dtype: gmv.pnsgd(problem, k * TAU, step=TAU, dtype=dtype),
            "its forward and backward pass": partial(own_passes, torch.tensor(start, dtype=dtype)),
        }
        each = per_step(runs, 20 if quick else 50, 2 if quick else 4)
        job = f"PNSGD step with a functional, n = {N}, {str(dtype).removeprefix('torch.')}"
        rows += against(job, each.pop("ours"), each)
    return rows


def faint_noise(quick: bool) -> list[list[str]]:
    """Seconds for a default study from a function start, once its loops are compiled."""
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.ripple, sigma=0.01, box=(0, 1))
    study, verdicts = partial(gmv.convergence_study, problem, [0.5, 1, 2], rng=0), []
    study(sizes=[16, 32])
    sizes = {"sizes": [32, 64, 128]} if quick else {}
    seconds = once(lambda: verdicts.append(study(**sizes).attrs["verdict"]))
    job = f"`convergence_study`, ripple, σ = 0.01: {verdicts[0]}"
    return [[job, f"n up to {128 if quick else 512}", f"{seconds:.3g}"]]
