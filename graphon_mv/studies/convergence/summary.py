"""One task of a convergence study: a run, reduced to what the verdict needs."""

import math

import xarray as xr

from graphon_mv.batch.tasks import task_rng
from graphon_mv.comparison import gaps
from graphon_mv.graphons.step import difference
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.algorithm import Pnsgd, UserAlgorithm
from graphon_mv.studies.common.estimates import block_means
from graphon_mv.studies.common.reference import Reference
from graphon_mv.studies.convergence.rounding import at_grid_labels

#: The last bits of an eigenvalue depend on the worker's threads, so a bound keeps only these.
_BITS = 28


def summarise_run(
    algorithm: Pnsgd | UserAlgorithm, reference: Reference, n: int, replica: int, seed: int
) -> xr.Dataset:
    """The gaps at each time, and block means of the difference from Γ at the matrix's labels."""
    run = algorithm.kernels(n, task_rng(seed, n, replica))
    rows, blocks = [], []
    for matrix, gamma in zip(run, reference.beside(n), strict=True):
        row = gaps(matrix, gamma)
        if row["cut_upper"] > row["cut_lower"]:
            row["cut_upper"] = _rounded_up(row["cut_upper"])
        rows.append(row)
        seen = at_grid_labels(gamma, n, algorithm.problem.initial) if algorithm.on_grid else gamma
        blocks.append(block_means(*difference(matrix, seen)))
    return xr.Dataset(
        {name: ("time", [row[name] for row in rows]) for name in rows[0]}
        | {"block_difference": (("time", "block_x", "block_y"), blocks)},
        {"time": algorithm.times},
        provenance("convergence_study", algorithm.problem, seed=seed, n=n, replica=replica),
    )


def _rounded_up(bound: float) -> float:
    fraction, exponent = math.frexp(bound)
    return math.ldexp(math.ceil(math.ldexp(fraction, _BITS)), exponent - _BITS)
