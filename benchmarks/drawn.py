"""How long `solve_limit` takes on the stress runs' block models, of up to 8 cells a side."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from timing import once

import graphon_mv as gmv

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stress import families, problems


def seconds(seeds: Iterable[int]) -> Iterator[float]:
    for seed in seeds:
        case, kinds = families.draw(seed)
        if "blocks" in kinds:
            problem, density = problems.problem(case), case.bins or False
            run = partial(gmv.solve_limit, problem, case.times, density=density, rng=seed)
            taken = once(run)
            yield min(taken, once(run)) if 1 < taken < 15 else taken  # It may have compiled.


def block_models(quick: bool) -> Iterator[list[str]]:
    for name, first, count in ("gradient", 20_000, 300), ("general", families.GENERAL + 1000, 100):
        taken = np.array(list(seconds(range(first, first + count // (1 + 4 * quick)))))
        yield [
            f"`solve_limit` on {len(taken)} {name} problems, {(taken < 1).mean():.0%} within 1 s",
            "median / 95% / slowest",
            " / ".join(f"{each:.2g}" for each in np.quantile(taken, [0.5, 0.95, 1])),
        ]
