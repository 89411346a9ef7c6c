"""`minimize`: its arguments, its refusals and its result."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.box import finite_box
from graphon_mv.errors import (
    InfeasibleError,
    UndefinedError,
    UnsuitableCellsError,
    warn_of_accuracy,
)
from graphon_mv.extremal.basins import Search
from graphon_mv.extremal.block_model import cells_of
from graphon_mv.extremal.conditions import Point, certify, margin
from graphon_mv.extremal.constraints import Constraint, read_constraints
from graphon_mv.extremal.local import polish
from graphon_mv.extremal.program import Program
from graphon_mv.extremal.starts import choose_starts, random_models
from graphon_mv.native.blas_threads import one_blas_thread
from graphon_mv.objectives.objective import Objective
from graphon_mv.results.datasets import grid_coordinates
from graphon_mv.results.provenance import provenance
from graphon_mv.tensors import plain_torch

#: The most blocks of a result, unless the caller says otherwise.
_MOST_BLOCKS = 24
#: The work of the moves for each start, in rough microseconds.
_WORK_PER_START = 1e4
#: A value or a slope of this many times the range of the objective is taken for a pole.
_HUGE = 1e6


@plain_torch()
def minimize(
    objective: Objective,
    *,
    subject_to: Any = (),
    box: tuple[float, float] = (0, 1),
    blocks: int | None = None,
    starts: int = 64,
    rng: checks.Seed = None,
) -> xr.Dataset:
    """The lowest R(W) that a search finds among block models, over their values and widths.

    The result is a graphon that meets the constraints. So its value is an upper bound on the
    minimum, and no proof that nothing is lower. To maximise R, minimise -R.

    Parameters
    ----------
    objective : Objective
        R.
    subject_to : list of pairs
        ``(G, value)`` for G(W) = value, or ``(G, (lo, hi))`` for lo ≤ G(W) ≤ hi, where a side may
        be None. If no graphon is found that meets them all, it raises a `ValueError` that gives
        the least violation.
    box : (float, float)
        The range of the values. The entropy is allowed on all of [0, 1].
    blocks : int, optional
        The most blocks. By default the search adds them while that helps, up to 24. With a
        `functional` it is the number of equal blocks, and must be given.
    starts : int
        The number of starts. The work of the whole search grows in proportion.
    rng : int or numpy.random.Generator, optional
        The seed.

    Returns
    -------
    xarray.Dataset
        ``gamma`` with its ``width``, and its ``objective``. For each ``constraint``, the
        ``constraint_value``, the ``violation``, and the ``multiplier``, which is the slope of the
        minimum in the bound. ``kkt_residual`` and ``vertex_residual`` are 0 where the first-order
        conditions hold. ``hits`` counts the starts that reached the value. ``still_improving``
        says that only the limit on blocks or on work ended the search. It can start a `Problem`.

    Examples
    --------
    >>> razborov = minimize(triangle(), subject_to=[(edge(), 0.7)], rng=0)
    """
    if not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an Objective such as triangle(), got {checks.brief(objective)}. "
            "Call it, with its parentheses, or wrap a function of the matrix in functional()."
        )
    constraints = read_constraints(subject_to)
    program = Program(objective, constraints, finite_box(box))
    most = _MOST_BLOCKS if blocks is None else checks.count("blocks", blocks)
    if program.has_equal_blocks and (blocks is None or most > _MOST_BLOCKS):
        raise UnsuitableCellsError(
            "A functional reads a plain matrix, so minimize cannot vary the widths.",
            f"Pass blocks=, at most {_MOST_BLOCKS}, to search over that many equal blocks, or "
            "subclass Objective.",
        )
    count, seed = checks.count("starts", starts), checks.seed_from(rng)
    generator, work = np.random.default_rng(seed), count * _WORK_PER_START

    # A trial point may leave the objective's domain, and SLSQP a bound by rounding.
    # BLAS's threads gain nothing on such small matrices, and fighting torch's cost eight times.
    with np.errstate(all="ignore"), warnings.catch_warnings(), one_blas_thread:
        warnings.filterwarnings("ignore", "Values in x were outside bounds")
        program.choose_units(random_models(program, 32, most, np.random.default_rng(0)))
        models = choose_starts(program, count, most, generator)
        search = Search(program, most, work, generator)
        if not (outcomes := search.run(models)):
            # The constraints alone may need more blocks than any start has.
            relaxed = program.relaxed()
            nearest = Search(relaxed, most, work, generator).run(models[::4])
            if not (outcomes := search.run([each.point.model for each in nearest[:4]])):
                closest = polish(relaxed, nearest[0].point)
                raise _infeasible(program, constraints, closest, nearest[0].still_improving)
        point, rate = certify(program, polish(program, outcomes[0].point), generator)

    if program.exact_values(point.model)[0] / program.units[0] < -_HUGE or point.residual > _HUGE:
        raise UndefinedError(
            f"{objective} seems to have no minimum: it falls steeply towards a graphon at which it "
            "is undefined.",
            "Add a constraint that keeps each denominator away from 0.",
        )
    if (still_improving := outcomes[0].still_improving) and blocks is None:
        warn_of_accuracy(
            f"minimize was still improving when it stopped, at {point.model.size} blocks. The "
            "optimum may need ever more of them. Raise starts= and blocks= to go further."
        )
    record = outcomes[0].point.merit
    settings: dict[str, Any] = {
        "objective": objective,
        "box": program.box,
        "blocks": blocks,
        "starts": count,
    }
    listed = "; ".join(map(str, constraints)) or None
    return (
        _dataset(program, constraints, point)
        .assign(
            vertex_residual=rate * program.units[0],
            hits=sum(each.point.merit <= record + 100 * margin(record) for each in outcomes),
            still_improving=still_improving,
        )
        .assign_attrs(provenance("minimize", seed=seed, subject_to=listed, **settings))
    )


def _measured(program: Program, constraints: list[Constraint], point: Point) -> tuple[Any, Any]:
    """f and each g, and each violation, as the caller would compute them from the result."""
    values = program.exact_values(point.model)
    gaps = [max(c.lo - g, g - c.hi, 0) for c, g in zip(constraints, values[1:], strict=True)]
    return values, np.array(gaps, dtype=float)


def _infeasible(
    program: Program, constraints: list[Constraint], closest: Point, still_improving: bool
) -> ValueError:
    values, gaps = _measured(program, constraints, closest)
    least = float(np.linalg.norm(gaps))
    if not least:
        return UndefinedError(
            f"{program.terms[0]} is not finite at any graphon found that meets the constraints.",
            "Choose a box and constraints on which it is defined.",
        )
    reached = " and ".join(
        f"{c.objective} = {g:.10g}" for c, g in zip(constraints, values[1:], strict=True)
    )
    error = InfeasibleError(
        f"minimize found no graphon with {' and '.join(map(str, constraints))}. The least "
        f"violation found is {least:.6g}, at {reached}.",
        "It was still falling: raise blocks= and starts=."
        if still_improving
        else "Loosen a constraint, or raise starts= if you know that they can be met.",
    )
    error.violation = least
    return error


def _dataset(program: Program, constraints: list[Constraint], point: Point) -> xr.Dataset:
    model, units = point.model, program.units
    values, gaps = _measured(program, constraints, point)
    gamma, names = program.in_box(model.values), [str(c.objective) for c in constraints]
    variables = {
        "gamma": (("x", "y"), gamma),
        "objective": values[0],
        "constraint_value": ("constraint", values[1:]),
        "violation": ("constraint", gaps),
        "multiplier": ("constraint", point.multipliers * units[0] / units[1:]),
        "kkt_residual": point.residual * units[0],
        # A point mass in each cell, from which a `Problem` starts.
        "law_value": (("cell", "atom"), cells_of(model.size).pack(gamma)[:, None]),
        "law_weight": ("atom", [1.0]),
    }
    return xr.Dataset(
        variables, grid_coordinates(model.widths) | {"constraint": np.array(names, str)}
    )
