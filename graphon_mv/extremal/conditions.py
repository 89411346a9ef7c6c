"""The first-order conditions of an optimum, for the Lagrangian L = f - Σ λₖ·gₖ.

On the model's own blocks they are Karush, Kuhn and Tucker's: DL = 0 except where a value presses
on a wall, and ∂L/∂wᵢ is the same for every block. Among all graphons there is one more: no new
vertex, whatever its row, has a lower ∂L/∂w.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import optimize

from graphon_mv.checks import Array
from graphon_mv.extremal.block_model import BlockModel, areas, cells_of
from graphon_mv.extremal.program import Program

#: The gap within which a constraint is met, and that within which its bound counts as reached.
_MET, _ACTIVE = 1e-10, 1e-7
#: A violation below this is rounding.
_ROUNDING = 2e-14
#: Where many multipliers fit, this weight on their size picks the smallest.
_RIDGE = 1e-9
#: Above this residual no multipliers fit, as where the gradient of a constraint vanishes.
_NO_FIT = 1e-3
#: The width of a new vertex: it changes no density, and its gradient is still exact.
_VERTEX = 1e-30


@dataclass(frozen=True)
class Point:
    """A block model, and how near it is to an optimum. All is in the program's units."""

    model: BlockModel
    #: f, and then each g.
    values: Array
    multipliers: Array
    #: What is left of the gradient of L, weighted so that its norm is the one of L².
    residuals: Array
    #: How far each g is above its bounds, or below if negative.
    gaps: Array
    is_met: bool
    #: The cost of one evaluation.
    work: float

    @property
    def violation(self) -> float:
        """How far the constraints are from holding."""
        return float(np.abs(self.gaps).sum())

    @property
    def lagrangian(self) -> float:
        """What f would be if the gaps were closed, to first order."""
        return self.values[0] - self.multipliers @ self.gaps

    @cached_property
    def merit(self) -> float:
        """f, plus more than the gaps can have gained. It is infinite unless they are met.

        If g grows as the power p of a step, a gap gains p·λ times its size. This allows p = 30.
        Where no λ exists, f may gain a root of the gap, as t does if the 4-cycles are near e⁴.
        """
        merit = self.values[0] + 30 * np.abs(self.multipliers) @ np.abs(self.gaps)
        merit += 10 * max(self.violation - _ROUNDING, 0) ** 0.75
        return merit if self.is_met and np.isfinite(merit) else np.inf

    @property
    def residual(self) -> float:
        """How far the Karush-Kuhn-Tucker conditions are from holding."""
        return float(np.linalg.norm(self.residuals))


def margin(merit: float) -> float:
    """Merits that differ by less than this are equal, to the accuracy of a local solve."""
    return 1e-12 + 1e-10 * abs(merit)


def examine(program: Program, model: BlockModel, vertices: Sequence[Array] = ()) -> Point:
    """Fit the multipliers by least squares, so that the rows ``vertices`` too lower L least."""
    x, size = model.packed(), model.size
    begun = program.evaluator.work
    values, gradients = program(x, size)
    work = program.evaluator.work - begun
    shares = x[:-size]
    weights = np.append(
        areas(model.widths) ** -0.5, np.sqrt(model.widths) * (not program.has_equal_blocks)
    )
    if program.is_steep:  # Fisher's metric, in which the entropy's slope is 0 on the walls.
        weights[:-size] *= np.sqrt(4 * shares * (1 - shares) + 1e-12)
    gradients[:, -size:] -= (gradients[:, -size:] @ model.widths)[:, None]
    rates = [_vertex_rates(program, model, row)[0] for row in vertices]
    gradients = np.nan_to_num(
        np.column_stack([gradients * weights, *rates]), nan=0, posinf=0, neginf=0
    )

    # Each bound that is reached, a wall's too, has a multiplier of one sign.
    walls = np.concatenate([(shares == 0) * 1 - (shares == 1), np.zeros(size), np.ones(len(rates))])
    pick = np.eye(len(values) - 1)
    nearest = values[1:].clip(program.lo, program.hi)
    signs = np.vstack([pick[nearest < program.lo + _ACTIVE], -pick[nearest > program.hi - _ACTIVE]])
    multipliers = np.zeros(len(pick))
    if len(signs):
        normals = np.vstack([signs @ gradients[1:], np.diag(walls)[walls != 0]])
        matrix = np.vstack([normals.T, _RIDGE * np.eye(len(signs), len(normals))])
        target = np.append(gradients[0], np.zeros(len(signs)))
        fitted, _ = optimize.nnls(matrix, target, maxiter=50 * len(normals))
        multipliers = fitted[: len(signs)] @ signs
    residuals = gradients[0] - multipliers @ gradients[1:]
    residuals[residuals * walls > 0] = 0
    gaps = program.gaps(values)
    is_met = bool((np.abs(gaps) <= np.where(program.is_exact, 0, _MET)).all())
    return Point(model, values, multipliers, residuals[: len(x)], gaps, is_met, work)


def new_vertices(
    program: Program, point: Point, rng: np.random.Generator, tries: int
) -> list[tuple[float, Array]]:
    """Local minima (rate, row) of the rate at which a new vertex changes L, the lowest first.

    The model's own rows have the rate 0.
    """
    model, weights = point.model, np.append(1, -point.multipliers)

    def rate(row: Array) -> tuple[float, Array]:
        rates, gradients = _vertex_rates(program, model, row)
        return weights @ rates, weights @ gradients

    starts = rng.beta(0.3, 0.3, (tries, model.size))
    starts[:2] = [[0], [1]]
    options = {"ftol": 1e-11, "gtol": 1e-8, "maxfun": 40}
    found = [
        optimize.minimize(
            rate, row, jac=True, method="L-BFGS-B", bounds=[(0, 1)] * model.size, options=options
        )
        for row in starts
    ]
    minima = [(each.fun, each.x) for each in found if np.isfinite(each.fun)]
    return sorted([*minima, (0.0, model.values[0])], key=lambda pair: pair[0])


def certify(program: Program, point: Point, rng: np.random.Generator) -> tuple[Point, float]:
    """The point with its final multipliers, and the fastest that a new vertex lowers L.

    On a model of zeros and ones many multipliers fit its own blocks. Each row that lowers L rules
    some out, as a cutting plane.
    """
    rate = np.nan
    rows: list[Array] = []
    for _ in range(0 if program.has_equal_blocks else 8):
        rate, row = new_vertices(program, point, rng, 12)[0]
        if rate > -1e-7:
            break
        refitted = examine(program, point.model, [*rows, row])
        is_same = np.allclose(refitted.multipliers, point.multipliers)
        if is_same or refitted.residual > point.residual + 1e-7:
            break
        point, rows = refitted, [*rows, row]
    if point.residual > _NO_FIT:
        point = replace(point, multipliers=point.multipliers * np.nan)
    elif program.is_steep:
        # A multiplier that holds a value on a wall against an infinite slope is itself infinite.
        # It shows by depending on how near to the wall the slope is read.
        program.evaluator.keep_off_walls(1e-13)
        fitted, others = point.multipliers, examine(program, point.model, rows).multipliers
        is_finite = np.isclose(fitted, others, rtol=0.01, atol=1e-4)
        point = replace(point, multipliers=np.where(is_finite, fitted, np.copysign(np.inf, fitted)))
    return point, abs(rate)


def _vertex_rates(program: Program, model: BlockModel, row: Array) -> tuple[Array, Array]:
    """d/dε of f and each g as a share ε of all vertices takes ``row``; and its gradient in that."""
    size = model.size + 1
    _, gradients = program(model.with_row(row, 0.5, _VERTEX).packed(), size)
    rates = gradients[:, -1] - gradients[:, -size:-1] @ model.widths
    return rates, gradients[:, cells_of(size).index[-1, :-1]] / _VERTEX
