"""The reference: Richardson's extrapolation over ever finer volumes, with its own error."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from stress.solver.fixed_volumes import FixedVolumes
from stress.solver.labels import Labels
from stress.solver.model import Blocks, added_drift
from stress.solver.moving_volumes import MovingVolumes, Points
from stress.solver.places import on_blocks
from stress.solver.time_steps import StalledError, integrate

_NODES = 12, 18, 27, 40, 60


@dataclass(frozen=True)
class Reference:
    """The limit at one set of places.

    Attributes
    ----------
    values
        ``gamma``, ``std``, ``local_time_lo`` and ``local_time_hi`` over (time, place), ``bins``
        over (time, place, bin), and ``objective``, ``edges`` and ``triangles`` over time.
    scales
        The error in each that counts as much as the whole box does in Γ.
    errors
        The estimated error of each, as a share of its scale.
    """

    places: object
    values: dict
    scales: dict
    errors: dict | None = None

    def gaps(self, found):
        """How far each of ``found`` is off at the worst time, as a share of its scale."""
        gaps = {name: found[name] - self.values[name] for name in found}
        sizes = {n: abs(gap) if gap.ndim == 1 else self.places.norm(gap) for n, gap in gaps.items()}
        return {name: float(np.max(size / self.scales[name])) for name, size in sizes.items()}

    @property
    def error(self):
        return max(self.errors.values())


def solve(case, places=None, *, goal=2e-7, enough=1e-4, method=None, nodes=_NODES[:4]):
    """A `Reference` for each of ``places``; by default one, for a block start's own blocks.

    The volumes are refined towards an error of ``goal``. If that ends above ``enough``, the other
    kind is tried too. A function start then gets more ``nodes``, until its error is ``enough``.
    """
    places = places or [on_blocks(case.start)]
    tracers = [np.concatenate(part) for part in zip(*(p.tracers for p in places), strict=True)]
    labels, found = Labels(case, nodes[0], tracers), []
    for kind in [method] if method else _kinds(case, labels):
        with suppress(StalledError):
            found.append((*_refine(case, labels, places, kind, goal), kind))
            if _worst(found[-1][0]) <= enough:
                break
    if not found:
        raise StalledError
    best, raw, level, kind = min(found, key=lambda run: _worst(run[0]))
    if isinstance(case.start, Blocks):
        return best

    # The labels' error hardly depends on the volumes, so it is measured on coarser ones.
    level, first = max(level - 1, 1), best
    before = base = raw[level]
    for size in nodes[1:]:
        run = _run(case, Labels(case, size, tracers), places, kind, level, goal)
        moved, before = _with_errors(run, before), run
        best = [
            replace(
                a,
                values={n: v + b.values[n] - c.values[n] for n, v in a.values.items()},
                errors={n: error + b.errors[n] for n, error in a.errors.items()},
            )
            for a, b, c in zip(first, moved, base, strict=True)
        ]
        if _worst(moved) <= enough:
            break
    return best


def _kinds(case, labels):
    """The discretisations, the likelier first. Fixed volumes suit a law that is nowhere sharp."""
    sigma = min(case.noise.levels) * (1 - case.noise.swing)
    if not max(case.noise.levels):
        return [Points]
    if len(case.profile.polynomial) > 1:
        return [FixedVolumes]
    inside = np.linspace(*case.box, 7)[1:-1]
    force, _, added = case.coefficients(0, 0, labels.fields(labels.values))
    speed = np.abs(force).max() + np.abs(case.energy.slope(inside)).max()
    speed += max(abs(added_drift(row, case.box, z)[0]) for row in added for z in inside)
    spread = sigma * np.sqrt(min(t for t in case.times if t))
    is_smooth = speed * case.width < 300 * sigma**2 and spread > case.width / 50
    return [FixedVolumes, MovingVolumes] if is_smooth else [MovingVolumes, FixedVolumes]


def _refine(case, labels, places, kind, goal):
    """The best extrapolation, whose error is its distance from the one before; and the runs."""
    runs, extrapolated, best = [], [], None
    for level in range(len(kind.sizes)):
        try:
            runs.append(_run(case, labels, places, kind, level, goal))
        except StalledError:
            if best is None:
                raise
            break
        if level:
            pairs = zip(runs[-1], runs[-2], strict=True)
            extrapolated.append(runs[-1] if kind is Points else [_richardson(*p) for p in pairs])
        if level > 1:
            best = _with_errors(extrapolated[-1], extrapolated[-2], kind.floor)
            if kind is MovingVolumes and case.bins:
                # A tail past the last quantile converges slowly: errors of twice the gap were seen.
                for reference in best:
                    reference.errors["bins"] *= 3
            # Moving volumes converge slowly past this, and no engine is asked for more there.
            # The first two extrapolations of a general case were seen to agree by accident.
            is_early = level == 2 and case.is_general and goal < 1e-6
            # A user's drift may carry a far tail to the other wall, and only the finest see that.
            is_early |= kind is MovingVolumes and case.is_general
            if not is_early and _worst(best) <= max(goal, 2e-5 * (kind is MovingVolumes)):
                break
    return best, runs, len(runs) - 1


def _richardson(fine, coarse):
    return replace(fine, values={n: v + (v - coarse.values[n]) / 3 for n, v in fine.values.items()})


def _with_errors(fine, coarse, floor=0):
    return [
        replace(a, errors={name: gap + floor for name, gap in a.gaps(b.values).items()})
        for a, b in zip(fine, coarse, strict=True)
    ]


def _worst(references):
    return max(reference.error for reference in references)


def _run(case, labels, places, kind, level, goal):
    volumes, energy = kind(case, kind.sizes[level]), case.objective
    # Each level takes shorter steps too, so that the gap between two shows their error as well.
    loosest = {FixedVolumes: 10 * goal, MovingVolumes: max(goal, 2e-5), Points: goal}[kind]
    # With 10·goal, general cases were off by up to four times their estimated error.
    loosest /= 10 if case.is_general and kind is FixedVolumes else 1
    states = integrate(case, labels, volumes, loosest / (8 if kind is Points else 3) ** level)
    means = np.array([volumes.mean(state) for state in states])
    variances = [
        volumes.expect(state, lambda z, mean=mean: (z - mean[:, None]) ** 2)
        for state, mean in zip(states, means, strict=True)
    ]
    potential = np.array([volumes.expect(state, energy.potential) for state in states])
    atoms = {f"local_time_{w}": np.array(states)[..., k] for k, w in [(-2, "lo"), (-1, "hi")]}

    densities, _, square, _ = labels.contractions(means)
    objective = energy.motifs(*densities) + labels.integral(labels.kernel(potential))
    totals = {"objective": objective, "edges": densities[0], "triangles": densities[2]}
    slopes = _slopes(case, labels, means, square)
    scales = {n: np.maximum(case.width * max(slopes[n], 1), abs(v)) for n, v in totals.items()}
    scales |= {"gamma": case.width, "std": case.width, "bins": 1}

    references, first = [], 0 if isinstance(case.start, Blocks) else labels.first_tracer
    for where in places:
        mixing, own = where.mixing, slice(first, first := first + where.mixing.shape[1])
        values = {name: v[:, own] @ mixing.T for name, v in (atoms | {"gamma": means}).items()}
        apart = (means[:, None, own] - values["gamma"][..., None]) ** 2
        variance = ((np.array(variances)[:, None, own] + apart) * mixing).sum(axis=2)
        values["std"] = np.sqrt(variance.clip(0))
        if case.bins:
            edges = np.linspace(*case.box, case.bins + 1)[1:-1]
            below = np.array([mixing @ volumes.below(state[own], edges) for state in states])
            values["bins"] = np.diff(below, prepend=0, append=1)
        walls = {name: np.maximum(case.width, where.norm(values[name])) for name in atoms}
        references.append(Reference(where, values | totals, scales | walls))
    return references


def _slopes(case, labels, means, square):
    """The L² norm of each total's derivative at Γ, at the first or the last time."""
    m, w, to_fine = labels.size, labels.weights, labels.to_fine.T
    force = labels.fields(means)[:, 0, labels.index[0]] @ to_fine
    derivative = force + case.energy.slope(labels.kernel(means)[:, :m].clip(*case.box))
    squares = {
        "objective": labels.integral(derivative**2),
        "edges": np.ones(1),
        "triangles": 9 * square[:, :m, :m] ** 2 @ w @ w,
    }
    return {name: np.sqrt(value[[0, -1]].max()) for name, value in squares.items()}
