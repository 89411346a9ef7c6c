"""A drawn case as the package's `Problem`."""

import math

import graphon_mv as gmv
from stress.solver.model import Blocks


def problem(case):
    return gmv.Problem(
        objective(case.energy), initial(case.start), sigma=sigma(case.noise), box=case.box
    )


def objective(energy):
    e, t = gmv.edge(), gmv.triangle()
    (ke, e0), (kt, t0) = energy.edge_penalty, energy.triangle_penalty
    (kw, centre), (kd, a, b), (kk, corner) = energy.well, energy.double_well, energy.kink
    terms = [
        (energy.star, gmv.star(2)),
        (energy.triangle, t),
        (energy.cycle, gmv.cycle(4)),
        (ke, (e - e0) ** 2),
        (kt, (t - t0) ** 2),
        (energy.entropy, gmv.entropy()),
        (kw, gmv.entrywise(lambda z: (z - centre) ** 2)),
        (kd, gmv.entrywise(lambda z: (z - a) ** 2 * (z - b) ** 2)),
        (kk, gmv.entrywise(lambda z: (z - corner).abs())),
    ]
    return sum((weight * term for weight, term in terms if weight), start=energy.edge * e)


def initial(start):
    """The package gets a function start as a bare function, which tells nothing of its jumps."""
    if isinstance(start, Blocks):
        graphon = gmv.StepGraphon(start.values, start.widths)
    else:
        graphon = start.__call__
    return gmv.Bernoulli(graphon) if start.bernoulli else graphon


def sigma(noise):
    if not noise.breaks and not noise.swing:
        return noise.levels[0]

    def schedule(t, gamma):
        return noise.level(float(t)) * (1 + noise.swing * math.sin(noise.frequency * float(t)))

    return schedule
