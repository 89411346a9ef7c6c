"""From a block model to a local optimum, by SciPy's SLSQP."""

import numpy as np
from scipy import optimize

from graphon_mv.checks import Array
from graphon_mv.extremal.block_model import BlockModel, areas
from graphon_mv.extremal.conditions import Point, examine, margin
from graphon_mv.extremal.program import Program

#: A block thinner than this is empty, rows closer than this are equal, and so is a value to a wall.
_EMPTY, _TWINS, _ON_WALL = 1e-10, 1e-5, 1e-13
#: At this residual, f is about its square from the optimum.
_CONVERGED = 3e-7
#: The price of breaking a constraint by one unit.
_PENALTY = 1e5
#: The violation below which multipliers mean something, and that below which a projection succeeds.
_ROUGHLY_MET, _NEARLY_MET = 1e-2, 1e-4
#: Iterations in one round.
_ITERATIONS = 30


def descend(
    program: Program,
    model: BlockModel,
    rival: Point | None = None,
    *,
    rounds: int = 8,
    residual: float = _CONVERGED,
) -> Point:
    """A local optimum near ``model``, with no empty or equal blocks.

    Each round of SLSQP gets fresh scales and multipliers, and holds a value on its wall unless the
    multipliers pull it off. So a model of zeros and ones costs no more than its widths. The rounds
    end early once their progress cannot catch a ``rival``, whose multipliers are the first guess.
    """
    point, pulled, points = rival or examine(program, model), None, []
    for _ in range(rounds):
        multipliers = point.multipliers * (point.violation < _ROUGHLY_MET)
        point = _solve(program, model, np.append(1, -multipliers), pulled)
        points.append(point)
        if point.merit < np.inf and point.residual < residual:
            break
        if len(points) > 1:
            gain = abs(points[-2].lagrangian - point.lagrangian)
            is_stuck = not point.violation < max(_NEARLY_MET, 0.7 * points[-2].violation)
            is_behind = rival is not None and point.lagrangian - 10 * gain > rival.merit
            if is_stuck or is_behind or gain < 1e-16:
                break
        model, pulled = point.model, np.abs(point.residuals) > residual / 10
    if point.merit == np.inf:  # A density that must be 0 gets there slowly, but rounding is exact.
        rounded = (examine(program, _tidied(program, point.model, r)) for r in (1e-3, 0.05, 0.5))
        if met := next((each for each in rounded if each.merit < np.inf), None):
            points += [met, _solve(program, met.model, np.append(1, -met.multipliers))]
        if point.violation < _NEARLY_MET and (rival is None or point.lagrangian < rival.merit):
            points.append(project(program, point.model))
    return min(reversed(points), key=lambda each: each.merit)


def project(program: Program, model: BlockModel) -> Point:
    """A model near this one that meets the constraints, if there is one. It ignores f."""
    return _solve(program, model, np.zeros(1 + len(program.lo)))


def polish(program: Program, point: Point) -> Point:
    """The same optimum to full accuracy, with its widest blocks first."""
    polished = descend(program, point.model, point, rounds=3, residual=1e-10)
    model = (polished if polished.merit <= point.merit + margin(point.merit) else point).model
    order = np.argsort(-model.widths.round(6), kind="stable")
    return examine(program, model.taken(order, model.widths[order]))


def _solve(
    program: Program, model: BlockModel, weights: Array, pulled: Array | None = None
) -> Point:
    return examine(program, _tidied(program, _slsqp(program, model, weights, pulled)))


def _tidied(program: Program, model: BlockModel, reach: float = _ON_WALL) -> BlockModel:
    """Round the values within ``reach`` of a wall, drop empty blocks and merge equal ones."""
    model = model.rounded(reach)
    if not program.has_equal_blocks:
        kept = np.flatnonzero(model.widths > max(_EMPTY, reach / 100))
        model = model.taken(kept, model.widths[kept])
        while model.distances().min() < _TWINS:
            model = model.with_closest_merged()
    return model.rounded(_ON_WALL)


def _slsqp(program: Program, model: BlockModel, weights: Array, pulled: Array | None) -> BlockModel:
    """One run, over the widths, the values off the walls, and those that are ``pulled``.

    With ``weights`` (1, -λ) it minimises f - λ·c + Σ(a + b) subject to c = 0, where
    c = g - s + (a - b)/penalty for targets s in [lo, hi] and slacks a, b ≥ 0. The slacks keep the
    subproblems solvable where gradients are parallel, as those of all densities are at a constant
    graphon. The term λ·c changes no solution. Without it, the line search crawls along curved
    constraints: the Maratos effect.
    """
    x, size = model.packed(), model.size
    shares, widths = x[:-size], model.widths.clip(1e-6)
    is_inside = (shares > 0) & (shares < 1)
    moving = np.flatnonzero(is_inside if pulled is None else is_inside | pulled[:-size])
    sliding = np.arange(0 if program.has_equal_blocks else size)
    free = np.append(moving, len(shares) + sliding)
    if not (count := len(free)):
        return model
    # In these scales the norm is that of L², and a thin block moves as fast as a wide one.
    scales = np.append(areas(widths)[moving], 1 / widths[sliding]) ** 0.5
    start, highest = x[free], np.where(free < len(shares), 1, np.inf)
    # A steep value is sin²θ. The entropy's curvature in θ stays moderate up to the walls.
    angles = slice(len(moving) if program.is_steep else 0)
    start[angles] = np.arcsin(start[angles].clip(1e-12, 1 - 1e-12) ** 0.5)
    highest[angles] = np.pi / 2

    # y lists the model's variables, the targets of the inequalities, a, and b.
    pick, ranged = np.eye(len(program.lo)), program.lo < program.hi
    extra = np.hstack([-pick[:, ranged], pick / _PENALTY, -pick / _PENALTY])
    slacks = np.zeros(2 * len(pick))
    # The rows are the objective, each c, and the sum of the widths.
    linear = np.zeros((len(pick) + 2, count + extra.shape[1]))
    linear[1:-1, count:] = extra
    prices = np.append(np.zeros(count + ranged.sum()), slacks + 1)
    linear[-1, len(moving) : count] = 1 / scales[len(moving) :]
    offsets = np.concatenate([[0], np.where(ranged, 0, program.lo), [1]])
    equalities = slice(1, None if len(sliding) else -1)
    known: dict[bytes, tuple[Array, Array]] = {}

    def move_to(y: Array) -> Array:
        """Put ``y`` into x, and give dx/dy."""
        z, slopes = np.maximum(y[:count], 0) / scales, 1 / scales
        if program.is_steep:
            slopes[angles] *= np.sin(2 * z[angles])
            z[angles] = np.sin(z[angles]) ** 2
        x[free] = np.minimum(z, 1)
        return slopes

    def at(y: Array) -> tuple[Array, Array]:
        if (key := y.tobytes()) not in known:
            slopes = move_to(y)
            own, gradients = program(x, size)
            values, rows = linear @ y - offsets, linear.copy()
            values[:-1] += own
            rows[:-1, :count] = gradients[:, free] * slopes
            values[0], rows[0] = weights @ values[:-1] + prices @ y, weights @ rows[:-1] + prices
            if not np.isfinite(values[0] + rows[0].sum()):  # The line search backs away.
                values, rows = np.append(1e10, 0 * offsets[1:]), linear
            known.clear()
            known[key] = values, rows
            program.evaluator.work += 60 + 1e-3 * len(y) ** 3
        return known[key]

    targets = program(x, size)[0][1:].clip(program.lo, program.hi)[ranged] if ranged.any() else []
    result = optimize.minimize(
        lambda y: at(y)[0][0],
        np.concatenate([start * scales, np.nan_to_num(targets), slacks]),
        jac=lambda y: at(y)[1][0].copy(),
        method="SLSQP",
        bounds=optimize.Bounds(
            np.concatenate([np.zeros(count), program.lo[ranged], slacks]),
            np.concatenate([highest * scales, program.hi[ranged], slacks + np.inf]),
        ),
        constraints={
            "type": "eq",
            "fun": lambda y: at(y)[0][equalities],
            "jac": lambda y: at(y)[1][equalities],
        },
        options={"ftol": 1e-14, "maxiter": _ITERATIONS},
    )
    move_to(result.x)
    is_sound = np.isfinite(x).all() and x[-size:].sum() > 0.5
    return BlockModel.unpacked(x, size) if is_sound else model
