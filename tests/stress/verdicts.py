"""The power of `convergence_study`'s verdict, on drawn problems with true and wrong claims.

    python tests/stress/verdicts.py [--seeds FIRST STOP] [--default-sizes]

Each seed gives a problem, its true limit, and up to four wrong ones: for another σ, another
coefficient, another clock, and a shift. Each wrong one is scaled to be off by exactly 0.01 RMS at
its worst time, or by 0.004 at the default sizes. The exit status is 1 if a target is missed.
The verdict's thresholds were set on the seeds below 2000.
"""

import argparse
import sys
from collections import Counter
from unittest import mock

import numpy as np

import graphon_mv as gmv
from graphon_mv.limit.calls.solve import solve_block_model
from graphon_mv.studies.common import algorithm
from graphon_mv.studies.common.interpolation import interpolated
from graphon_mv.studies.convergence import evidence, study
from graphon_mv.studies.convergence.default_limit import default_limit

e, t = gmv.edge(), gmv.triangle()
DEFAULT_SIZES, OFF = [32, 64, 128, 256, 512], {False: 0.01, True: 0.004}
SMALL_SIZES = [[16, 32, 64, 128]] * 3 + [[32, 64, 128], [12, 25, 50, 100]]


def draw_objective(rng):
    """Two parts whose sum is the objective, and a box."""
    a, b = rng.uniform(0.6, 1.4, 2)
    box = [(0, 1), (0, 1), (0, 1), (-1, 1), (0, 0.5), (-0.5, 1)][rng.integers(6)]
    return [
        (a * t, -b * e, box),
        (gmv.cycle(4) + a / 2 * gmv.star(2), -0.8 * b * e, box),
        (a * gmv.star(2), -b * e / 2, box),
        (3 * a * (e - 0.4) ** 2, b * t / 2, box),
        (a * gmv.entrywise(lambda w: (w - 0.3) ** 2), -b * t / 2, box),
        (a * gmv.entropy() / 2 + t, -b * e, (0.05, 0.95)),
        (-a * t / 2, b * e / 2, box),
    ][rng.integers(7)]


def draw_start(rng, box):
    lo, width = box[0], box[1] - box[0]
    k, values = rng.uniform(1, 5), rng.uniform(0, 1, (3, 3))
    blocks = gmv.StepGraphon(
        lo + width * (values + values.T) / 2, rng.multinomial(47, [1 / 3] * 3) / 47
    )
    return [
        lambda x, y: lo + width * gmv.ripple(x, y),
        lambda x, y: lo + width * x * y,
        lambda x, y: lo + width * (0.5 + 0.4 * np.cos(k * (x - y))),
        lo + width * values[0, 0],
        blocks,
        gmv.StepGraphon(lo + width * np.array([[0, 1], [1, 0.3]]), [0.3, 0.7]),
        gmv.Bernoulli(lambda x, y: (x + y) / 2) if box == (0, 1) else blocks,
    ][rng.integers(7)]


def draw(seed, default_sizes):
    """The problem, the study's settings, and the claims by name."""
    rng = np.random.default_rng(seed)
    first, second, box = draw_objective(rng)
    start, width = draw_start(rng, box), box[1] - box[0]
    sigma = float(np.exp(rng.uniform(np.log(0.08), np.log(0.6))) * min(width, 1))
    times = np.array([[0.5, 1], [1], [0.25, 0.5], [0.5, 1, 2], [0.3, 0.7]][rng.integers(5)])
    settings = {} if default_sizes else {"sizes": SMALL_SIZES[rng.integers(5)]}
    kind = rng.choice(
        ["plain", "quiet", "minibatch", "rademacher", "bridge", "own", "schedule"],
        p=[0.52, 0.1, 0.08, 0.07, 0.05, 0.1, 0.08],
    )
    sigma *= kind not in ("quiet", "minibatch")

    def model(noise=sigma, share=1.0):
        level = (lambda t, gamma: noise * (1 + t / 2)) if kind == "schedule" else noise
        return gmv.Problem(first + share * second, start, sigma=level, box=box)

    def own(n, times, rng):
        return gmv.pnsgd(problem, times, n=n, step=1 / n, rng=rng).weights.to_numpy()

    problem = model()
    settings |= {
        "minibatch": {"batch": 4},
        "rademacher": {"noise": "rademacher"},
        "bridge": {"scheme": "bridge"},
        "own": {"simulate": own},
    }.get(kind, {})
    sizes, sign = settings.get("sizes", DEFAULT_SIZES), rng.choice([-1, 1])
    plain = algorithm.Pnsgd(problem, times, {n: 1 / n for n in sizes}, {})
    true = default_limit(plain, sizes, seed)
    widths, coarse = true.width.to_numpy(), 16 if problem.initial.widths is None else None

    def solve(problem, times):
        """A wrong claim needs only the shape of its error, which a coarse grid gives."""
        limit = solve_block_model(problem, times, resolution=coarse, tolerance=1e-3, rng=0)
        kernels = map(gmv.StepGraphon, limit.gamma.to_numpy())
        return np.array([(interpolated(k, len(widths)) if coarse else k).values for k in kernels])

    base = solve(problem, times)
    errors = {
        "sigma": solve(model(sigma * 1.15**sign or 0.2 * width), times) - base,
        "coefficient": solve(model(share=1 + 0.03 * sign), times) - base,
        "clock": solve(problem, times * (1 + 0.05 * sign)) - base,
        "shift": sign * np.ones_like(base),
    }
    limits = {"true": true}
    for name, error in errors.items():
        if (size := np.sqrt((error**2 @ widths @ widths).max())) > 1e-3:
            limits[name] = true.assign(gamma=true.gamma + error * OFF[default_sizes] / size)
    return problem, times, settings, limits, kind


def remembered(module, name, key=lambda *_: None):
    """Make a function that does not see the claim keep its results, for all studies of one seed."""
    function, kept = getattr(module, name), {}

    def call(*arguments):
        if key(*arguments) not in kept:
            kept[key(*arguments)] = function(*arguments)
        return kept[key(*arguments)]

    return mock.patch.object(module, name, call)


def studies(seed, default_sizes):
    problem, times, settings, limits, kind = draw(seed, default_sizes)
    kind_of_algorithm = algorithm.UserAlgorithm if kind == "own" else algorithm.Pnsgd
    with (
        remembered(study, "steps_for"),
        remembered(evidence, "clipping_shifts"),
        remembered(evidence, "rounding_shifts"),
        remembered(study, "group_task", lambda _, n, group, seed: (n, group)),
        remembered(kind_of_algorithm, "kernels", lambda _, n, rng: str(rng.bit_generator.seed_seq)),
    ):
        return kind, {
            name: gmv.convergence_study(problem, times, limit=limit, rng=seed, **settings)
            for name, limit in limits.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs=2, type=int, default=[2000, 2100])
    parser.add_argument("--default-sizes", action="store_true")
    options, true, wrong, covered = parser.parse_args(), Counter(), Counter(), 0
    for seed in range(*options.seeds):
        kind, results = studies(seed, options.default_sizes)
        verdicts = (f"{name}: {r.verdict} ({r.floor_bound:.4f})" for name, r in results.items())
        print(seed, kind, *verdicts, sep="  ", flush=True)
        true[results.pop("true").verdict] += 1
        wrong.update(result.verdict for result in results.values())
        off = OFF[options.default_sizes]
        covered += sum(result.floor_bound.item() >= off for result in results.values())
    print(f"True claims: {dict(true)}\nWrong claims: {dict(wrong)}")
    print(f"floor_bound was at least the error in {covered} of {wrong.total()} wrong claims.")
    return not (
        wrong["converges"] < 0.02 * wrong.total()
        and true["converges"] > 0.85 * true.total()
        and true["does not converge"] < 0.01 * true.total()
    )


if __name__ == "__main__":
    sys.exit(main())
