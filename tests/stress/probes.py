"""The probe on drawn functions of (t, x, gamma): ``PYTHONPATH=tests python -m stress.probes``.

Each seed draws an honest function, and a twin with one faulty term of a drawn weight.
"""

import argparse
import math
import time

import numpy as np
import torch

import graphon_mv as gmv
from graphon_mv.errors import RefusalError
from graphon_mv.limit.probe.refusals import refuse_along_path
from stress.families import log_uniform
from stress.run import seed_range


def _pairs(values):
    return values[:, None] * values


def _labels(g):
    return torch.linspace(0, 1, len(g), dtype=g.dtype)


AVERAGES = [
    lambda g: g.mean(),
    lambda g: g @ g / len(g),
    lambda g: g @ g @ g / len(g) ** 2,
    lambda g: _pairs(g.mean(0)),
    lambda g: torch.minimum(g.mean(0)[:, None], g.mean(0)),
    lambda g: (g @ g) / len(g) / (0.1 + _pairs(g.mean(0)).sqrt()),
    lambda g: gmv.triangle()(g),
    lambda g: torch.linalg.eigvalsh(g)[-1] / len(g),
    lambda g: _pairs(g @ _labels(g) / len(g)),
    lambda g: g.float() @ g.float() / len(g),
]
LINKS = [
    lambda z, c: z,
    lambda z, c: torch.sigmoid(12 * (z - c)),
    lambda z, c: (z - c).abs(),
    lambda z, c: (z - c).relu() ** 2,
    lambda z, c: 1.0 * (z > c),
    lambda z, c: (z + 0.01).sqrt(),
    lambda z, c: torch.cos(9 * z + c) ** 2,
]
CLOCKS = [
    lambda t: 1,
    lambda t: 1,
    lambda t: t / (1 + t),
    lambda t: math.sin(2 * t) ** 2,
    lambda t: 1 if t > 1 else 0,
]
#: Each takes a link too.
FAULTS = {
    "entry": lambda link, x, g: link(g),
    "entry times x": lambda link, x, g: x * link(g),
    "average of entries": lambda link, x, g: (g * link(g)).mean(),
    "degree of entries": lambda link, x, g: _pairs((g * link(g)).mean(0)),
    "mean of x": lambda link, x, g: link(x).mean(),
    "product of x": lambda link, x, g: link(x) @ link(x) / len(g),
    "sum": lambda link, x, g: link(x) * (g @ g),
}


def draw(seed):
    """An honest function on the unit box, its faulty twin, and words for the fault."""
    rng = np.random.default_rng([seed, 1414])

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def link():
        function, corner = pick(LINKS), rng.uniform(0.1, 0.7)
        return lambda z: function(z, corner)

    terms = [(pick(CLOCKS), link(), link(), pick(AVERAGES)) for _ in range(rng.integers(1, 3))]
    name, weight = list(FAULTS)[seed % len(FAULTS)], log_uniform(rng, 1e-3, 1)
    fault_clock, fault_link = pick(CLOCKS), link()

    def honest(t, x, g):
        return sum(clock(t) * own(x) * outer(mean(g)) for clock, own, outer, mean in terms)

    def faulty(t, x, g):
        return honest(t, x, g) + weight * fault_clock(t) * FAULTS[name](fault_link, x, g)

    return honest, faulty, f"{name} of weight {weight}"


def is_refused(function, seed):
    """After a run from one drawn graphon to another, as the drift or as σ by turns."""
    ends = np.random.default_rng(seed).random((2, 3))
    parts = {"sigma": 0.2, ("drift", "sigma")[seed % 2]: function}
    problem = gmv.Problem(None, ends[0][[[0, 1], [1, 2]]], box=(0, 1), **parts)
    try:
        refuse_along_path(problem, problem.cells(), np.array([2.0]), ends[1:])
    except RefusalError:
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="?", type=seed_range, default=range(100), help="as 0:100")
    seeds, alarms, misses, seconds = parser.parse_args().seeds, 0, 0, []
    for seed in seeds:
        (honest, faulty, words), began = draw(seed), time.process_time()
        if is_refused(honest, seed):
            alarms += 1
            print(f"seed {seed}: a false alarm")
        seconds.append(time.process_time() - began)
        if not is_refused(faulty, seed):
            misses += 1
            print(f"seed {seed}: missed the {words}")
    quantiles = ", ".join(f"{s:.2f}" for s in np.quantile(seconds, [0.5, 0.9, 1]))
    print(f"{len(seeds)} pairs: {alarms} false alarms and {misses} misses.")
    print(f"An honest function took {quantiles} CPU seconds (median, 90%, most).")
    raise SystemExit(bool(alarms or misses))


if __name__ == "__main__":
    main()
