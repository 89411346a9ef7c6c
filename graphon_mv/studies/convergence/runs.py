"""The tasks of a convergence study: its replicas, and the further runs that look for a floor."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr

from graphon_mv.batch.tasks import task_rng
from graphon_mv.checks import Array
from graphon_mv.comparison import gaps
from graphon_mv.graphons.convert import block_averages
from graphon_mv.graphons.step import block_widths
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.algorithm import Algorithm, as_matrices
from graphon_mv.studies.common.estimates import block_means
from graphon_mv.studies.common.reference import Reference
from graphon_mv.studies.convergence.detail import DETAIL_RUNS, detail_blocks
from graphon_mv.studies.convergence.verdict import Judgement

#: The last bits of an eigenvalue depend on the worker's threads, so a bound keeps only these.
_BITS = 28
#: The further runs may cost this share of what the replicas cost. Small studies, which take
#: seconds, get at least the work of so many runs at n = 128 for each replica.
_BUDGET_SHARE, _LEAST_RUNS = 0.6, 32
#: That suffices for entries spread evenly over the box. Noisier ones, such as the 0s and 1s of a
#: graph, get more in proportion to their variance.
_USUAL_SPREAD = 12**-0.5
#: The shares of that budget after which the study looks whether it can stop.
_ROUNDS = 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1
#: A small study that ends close to a verdict may go on to these multiples of its budget.
_RESERVE = 2, 4
#: A task holds the work of about two runs at n = 128, which dwarfs the cost of starting it, but at
#: most this many runs, which bounds its memory.
_LARGEST_GROUP = 256


def run_replicas(
    run: Callable[..., list[xr.Dataset]],
    task: Callable[[int, int], xr.Dataset],
    sizes: list[int],
    replicas: int,
    are_equal: bool,
) -> tuple[list[xr.Dataset], Array]:
    """The results of ``task(n, k)``, and the place among them of each (n, replica).

    Replicas that ``are_equal`` share one task.
    """
    distinct = 1 if are_equal else replicas
    tasks = {f"n{n}-replica{k}": partial(task, n, k) for n in sizes for k in range(distinct)}
    order = np.arange(len(sizes))[:, None] * distinct + np.arange(replicas) % distinct
    return run("convergence", tasks), order


def replica_task(
    algorithm: Algorithm, reference: Reference, n: int, replica: int, seed: int
) -> xr.Dataset:
    """The gaps of one run at each time, and its block means."""
    run = algorithm.kernels(n, task_rng(seed, n, replica))
    rows = [gaps(*pair) for pair in zip(run, reference.beside(n), strict=True)]
    for row in rows:
        if row["cut_upper"] > row["cut_lower"]:
            fraction, exponent = math.frexp(row["cut_upper"])
            row["cut_upper"] = math.ldexp(math.ceil(math.ldexp(fraction, _BITS)), exponent - _BITS)
    return _summary(algorithm, as_matrices(run)[None], 1, seed).assign(
        {name: ("time", [row[name] for row in rows]) for name in rows[0]}
    )


def group_task(algorithm: Algorithm, n: int, group: int, seed: int) -> xr.Dataset:
    """The block means of several further runs. Their cut norms would cost more than they do."""
    weights = algorithm.matrices(n, group_size(run_work(algorithm, n)), task_rng(seed, n, group, 0))
    return _summary(algorithm, weights, max(DETAIL_RUNS - group * len(weights), 0), seed)


def _summary(algorithm: Algorithm, weights: Array, detailed: int, seed: int) -> xr.Dataset:
    """The block means of all runs, and finer ones of the first ``detailed``."""
    n, dtype = weights.shape[-1], getattr(algorithm, "options", {}).get("dtype")
    weights = algorithm.judged(weights)
    widths, fine = block_widths(None, n), block_widths(None, detail_blocks(n))
    return xr.Dataset(
        {
            "blocks": (("run", "time", "block_x", "block_y"), block_means(weights, widths)),
            "detail": (
                ("detailed_run", "time", "x", "y"),
                block_averages(weights[:detailed], widths, fine).astype(np.float32),
            ),
        },
        {"time": algorithm.times},
        provenance("convergence_study", algorithm.problem, seed=seed, n=n, dtype=dtype),
    )


def group_size(work: float) -> int:
    """The further runs in one task, if each takes this much ``work``."""
    return int(np.clip(2 / work, 1, _LARGEST_GROUP))


def run_work(algorithm: Algorithm, n: int) -> float:
    """The time of one run, in units of a plain run at n = 128."""
    return _work(n, algorithm) / _work(128)


def _work(n: int, algorithm: Algorithm | None = None) -> float:
    """The time of one run with steps of 1/n, in units of one entry's step.

    Fitted to the triangle density on one core: matrix products double an entry's cost at n = 128,
    and a call of a user's Python function costs about as much as a step at n = 90.
    """
    work = n**3 * (1 + n / 128)
    if algorithm is not None and algorithm.calls_python:
        return max(work + n * 2**14, 2**19)  # No such run takes less than a few milliseconds.
    return work + n * 2**7


class Budget:
    """Shares out the further runs between the sizes. It counts work, so it is reproducible.

    ``works`` are those of one run at each size, in the unit of `run_work`. ``spread`` is the
    standard deviation of an entry, as a share of the box's width.
    """

    def __init__(self, sizes: list[int], replicas: int, works: Array, spread: float = 0) -> None:
        self._sizes, self._replicas = sizes, replicas
        self._runs = np.array([group_size(work) for work in works])
        self._costs = np.maximum(self._runs * works, 1)
        self._groups = np.zeros(len(sizes), int)
        shares = replicas * np.clip((spread / _USUAL_SPREAD) ** 2, 1, 4)
        self._least = shares * _LEAST_RUNS
        self._total = max(shares * _BUDGET_SHARE * works.sum(), self._least)

    def settle(
        self, look: Callable[[], Judgement], add: Callable[[list[tuple[int, int]]], None]
    ) -> Judgement:
        """``add`` groups of runs, as `spend` names them, until the verdict is clear or none fit."""
        judgement = look()
        for allowed, is_reserve in self._rounds():
            if judgement.error is None or (is_reserve and not judgement.is_close):
                break
            add(self.spend(allowed, judgement.error))
            judgement = look()
        return judgement

    def _rounds(self) -> list[tuple[float, bool]]:
        """The work that may have been done by the end of each round, and whether it is reserve."""
        reserve = [(k * self._least, True) for k in _RESERVE if k * self._least > self._total]
        return [(share * self._total, False) for share in _ROUNDS] + reserve

    def spend(self, allowed: float, error: Callable[[Array], float]) -> list[tuple[int, int]]:
        """The sizes and numbers of new groups: in turn, the one that lowers ``error`` most cheaply.

        ``error`` takes the number of runs at each size.
        """
        groups: list[tuple[int, int]] = []
        while True:
            counts = self._replicas + self._groups * self._runs
            now = error(counts)
            gains = np.array([now - error(more) for more in counts + np.diag(self._runs)])
            gains *= self._groups @ self._costs + self._costs <= allowed
            k = int((gains / self._costs).argmax())
            # Stop once the whole budget, spent at this rate, would not lower the error by a tenth.
            if not gains[k] / self._costs[k] * max(allowed, self._total) > now / 10:
                return sorted(groups)
            groups.append((self._sizes[k], int(self._groups[k])))
            self._groups[k] += 1
