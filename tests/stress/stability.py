"""Growth rates and bifurcations of drawn problems, against finite volumes on a split grid.

Run it as ``python -m stress.stability 0:40``, for those seeds.
"""

import sys
import warnings

import numpy as np
import torch

import graphon_mv as gmv
from stress.spectrum import growth_rates

#: What the finite volumes themselves are good for, relative to a rate above 1.
ALLOWED = 1e-3


def draw(seed):
    """A problem for each σ, and its drift and noise as `growth_rates` takes them."""
    rng = np.random.default_rng(seed)
    triangles, stars, squares, swirl = rng.uniform([0, -1, -0.5, -2], [1.5, 1, 0.7, 2])
    edges = 3 * triangles * rng.uniform(0.2, 0.45) + stars + squares
    swirl, slope = swirl * (seed % 3 > 0), rng.uniform(0, 1) * (seed % 3 > 1)
    objective = triangles * gmv.triangle() + stars * gmv.star(2) - edges * gmv.edge()
    objective += 1.5 * squares * gmv.entrywise(2) ** 2
    widths = [0.5, 0.5] if seed % 2 else [1 / 3, 2 / 3]
    low, high = rng.uniform(0.05, 0.3, 2), rng.uniform(0.7, 0.95)
    start = gmv.StepGraphon([[low[0], high], [high, low[1]]], widths)

    def added(t, x, gamma):
        degrees = gamma.mean(1)
        return swirl * (x - 0.5) * torch.sin(3 * (degrees[:, None] + degrees))

    def noise(level, x, gamma):
        return level * (1 + slope * (x - gamma.mean()))

    def make(level):
        sigma = (lambda t, x, gamma: noise(level, x, gamma)) if slope else level
        return gmv.Problem(
            objective, start, sigma=sigma, box=(0, 1), drift=added if swirl else None
        )

    def drift(x, mean_of):
        gamma = mean_of(lambda x: x)
        force = 3 * triangles * gamma @ gamma / len(gamma) - edges
        force = force + stars * (gamma.mean(1)[:, None] + gamma.mean(1))
        return added(0, x, gamma) - force - 6 * squares * mean_of(torch.square).mean() * x

    return make, drift, lambda level: lambda x, mean_of: noise(level, x, mean_of(lambda x: x))


def errors(seed):
    """The worst errors of the rates at each bifurcation, and at a drawn point of the branch."""
    make, drift, noise = draw(seed)
    branch = gmv.continuation(make, (0.25, 0.5))
    events = np.flatnonzero(branch.fold | branch.branch_point | branch.hopf)
    drawn = np.random.default_rng(seed).integers(branch.sizes["point"])
    for k in {drawn, *events}:
        level = branch.parameter[k].item()
        found = gmv.stability(make(level), branch.isel(point=k))
        labels = (np.arange(size := 4 if seed % 2 else 6) + 0.5) / size
        gamma = gmv.as_step_graphon(found.gamma)(labels[:, None], labels)
        push, theirs, doubts = growth_rates(drift, noise(level), gamma, (0, 1), volumes=24)
        ours = found.growth_rate.values + 1j * found.frequency.values
        gaps = (np.abs(ours[:, None] - theirs) - doubts * (doubts > ALLOWED)).min(axis=1) / np.abs(
            ours
        ).clip(1)
        leading = abs(branch.growth_rate[k].item() - theirs[0].real) / max(1, abs(ours[0]))
        is_right = branch.stable[k].item() == (theirs[0].real < 0) or abs(theirs[0]) < ALLOWED
        yield max(gaps.max(), leading, np.abs(push).max()) if is_right else np.inf, len(events)


def main():
    warnings.simplefilter("error")
    worst = 0
    for seed in range(*map(int, (sys.argv[1:] or ["0:24"])[0].split(":"))):
        error, events = max(errors(seed), default=(0, 0))
        print(f"seed {seed}: {events} bifurcations, error {error:.1e}", flush=True)
        worst = max(worst, error)
    return int(not worst <= ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
