"""A drawn case as the package's `Problem`."""

import math

import graphon_mv as gmv
from stress.solver.model import Blocks, Drift, Energy, Profile, horner


def problem(case):
    terms = None if case.is_general and case.objective == Energy() else objective(case.objective)
    added = None if case.drift == Drift() else drift(case)
    start, box = initial(case.start), case.box
    return gmv.Problem(terms, start, sigma=general_sigma(case), box=box, drift=added)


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
    return lambda t, gamma: _at(noise, t)


def general_sigma(case):
    """A number or a function, with no more arguments than it needs."""
    profile = case.profile
    if profile == Profile() or not max(case.noise.levels):
        return sigma(case.noise)

    def of_graphon(t, gamma):
        coupled = profile.coupling and profile.coupling * _degree(_unit(case, gamma))
        return _at(case.noise, t) * (1 + coupled)

    if len(profile.polynomial) == 1:
        return of_graphon
    return lambda t, x, gamma: of_graphon(t, gamma) * profile(_unit(case, x))


def drift(case):
    given, (jump, at) = case.drift, case.energy.kink
    bend, corner = given.bend

    def function(t, x, gamma):
        u, unit = _unit(case, x), _unit(case, gamma)
        value = horner(given.polynomial(unit @ unit / len(unit), _degree(unit)), u)
        value = value + bend * (u - corner).abs() if bend else value
        value = case.width * _at(given.schedule, t) * value
        return value - jump * (x - at).sign() if jump else value

    return function


def _at(schedule, t):
    t = float(t)
    return schedule.level(t) * (1 + schedule.swing * math.sin(schedule.frequency * t))


def _unit(case, values):
    return (values - case.box[0]) / case.width


def _degree(unit):
    degrees = unit.mean(dim=1)
    return (degrees[:, None] + degrees) / 2
