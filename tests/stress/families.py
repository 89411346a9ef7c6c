"""Problems drawn from a seed. The seed's remainders choose the kinds, so any run of 100 has all.

Seeds from `GENERAL` on draw drifts that are no gradient, and noise that depends on the entry.
"""

from dataclasses import replace

import numpy as np

from stress.function_starts import FUNCTION_STARTS
from stress.solver.model import Blocks, Case, Drift, Energy, Noise, Profile

GENERAL = 100_000
_BOXES = (0.0, 1.0), (0.0, 1.0), (0.0, 1.0), (-1.0, 1.0), (0.2, 0.7), (-0.5, 2.0)


def log_uniform(rng, lo, hi):
    """Rounded to three digits, so that a report can be typed in again."""
    return float(f"{np.exp(rng.uniform(np.log(lo), np.log(hi))):.3g}")


def uniform(rng, lo, hi):
    return round(float(rng.uniform(lo, hi)), 4)


def inside(rng, box, lo=0.1, hi=0.9):
    return round(box[0] + (box[1] - box[0]) * rng.uniform(lo, hi), 4)


def motifs(rng, box, strongest):
    """Any polynomial of the four densities."""
    scale = log_uniform(rng, 0.1, strongest) / max(map(abs, box)) ** 2
    edge, star, triangle, cycle = (uniform(rng, -scale, scale) for _ in range(4))
    return Energy(edge, *(c * (rng.random() < 0.7) for c in (star, triangle, cycle)))


def several_states(rng, box, strongest):
    """On constants the drift is a cubic with its three roots in or near the box."""
    roots = [inside(rng, box, lo, lo + 0.4) for lo in (0, 0.3, 0.7)]
    scale = rng.choice([-1, 1]) * log_uniform(rng, 1, 4 * strongest) / (box[1] - box[0]) ** 2
    derivative = scale * np.polynomial.polynomial.polyfromroots(roots)
    return Energy(*(derivative / [1, 2, 3, 4]).round(4).tolist())


def turan(rng, box, strongest):
    scale = log_uniform(rng, 0.5, strongest)
    return Energy(edge=round(-scale * rng.uniform(0.3, 1.5), 4), triangle=scale)


def flat(rng, box, strongest):
    """Little drift or none, so that the noise and the walls decide."""
    return Energy(edge=int(rng.integers(-1, 2)) * log_uniform(rng, 0.005, 0.3))


def entropy(rng, box, strongest):
    """The edge term puts the state at rest close to a wall, where the entropy's slope is steep."""
    weight = log_uniform(rng, 0.2, 2)
    edge, triangle = uniform(rng, -7 * weight, 7 * weight), uniform(rng, -1, 1)
    return Energy(edge, triangle=triangle * (rng.random() < 0.5), entropy=weight)


def well(rng, box, strongest):
    centre = inside(rng, box, -0.1, 1.1)
    return replace(motifs(rng, box, 1), well=(log_uniform(rng, 0.3, 10 * strongest), centre))


def double_well(rng, box, strongest):
    depth = round(log_uniform(rng, 1, 5 * strongest) / (box[1] - box[0]) ** 2, 4)
    wells = depth, inside(rng, box, 0.1, 0.35), inside(rng, box, 0.65, 0.9)
    return replace(motifs(rng, box, 0.3), double_well=wells)


def kink(rng, box, strongest):
    """An L1 penalty whose corner is on a wall, or inside the box."""
    corner = box[rng.integers(2)] if rng.random() < 0.35 else inside(rng, box)
    return replace(motifs(rng, box, 2), kink=(log_uniform(rng, 0.1, 3), corner))


def penalty(rng, box, strongest):
    """A density held at a target. Blocks get strengths up to 10⁶."""
    strength, target = log_uniform(rng, 3, strongest**6 if strongest > 3 else 30), inside(rng, box)
    if rng.random() < 0.6:
        return replace(motifs(rng, box, 2), edge_penalty=(strength, target))
    held = min(strength, 1e4) / max(map(abs, box)) ** 4, round(target**3, 4)
    return replace(motifs(rng, box, 2), triangle_penalty=held)


ENERGIES = motifs, several_states, entropy, well, kink, turan, double_well, flat, penalty


def noise(rng, kind, sigma, times):
    horizon = times[-1]
    other = float(np.clip(round(sigma * log_uniform(rng, 0.15, 7), 4), 0.002, 3))
    if kind == "jumps":
        breaks = np.sort(rng.uniform(0.02, 0.98, rng.integers(1, 4))) * horizon
        return Noise(((sigma, other) * 2)[: len(breaks) + 1], tuple(breaks.round(7).tolist()))
    if kind == "pulse":
        length = horizon * (1 / 2000 if rng.random() < 0.3 else log_uniform(rng, 1 / 2000, 0.05))
        # It ends shortly before a saved time, so that it is not forgotten by then.
        end = round(max(rng.choice(times) * (1 - log_uniform(rng, 0.002, 0.5)), 2 * length), 7)
        loud = min(round(sigma * log_uniform(rng, 3, 30), 4), 3)
        return Noise((sigma, loud, sigma), (round(end - length, 9), end))
    if kind == "oscillation":
        frequency = round(2 * np.pi * log_uniform(rng, 1, 40) / horizon, 4)
        return Noise((sigma,), swing=uniform(rng, 0.3, 0.9), frequency=frequency)
    return Noise((sigma,))


NOISES = "constant", "jumps", "constant", "pulse", "constant", "oscillation", "constant"


def blocks(rng, box):
    """One to four blocks: equal, unequal or tiny; inside, on the walls, or Bernoulli."""
    size, kind = rng.choice([1, 1, 2, 2, 2, 3, 3, 4]), rng.random()
    widths = np.ones(size) if rng.random() < 0.3 else rng.uniform(0.1, 1, size).round(2)
    if size > 1 and rng.random() < 0.25:
        widths[rng.integers(size)] = 10.0 ** -rng.integers(2, 13)
    bernoulli = bool(kind < 0.25 and box[0] <= 0 and box[1] >= 1)
    lo, hi = (0, 1) if bernoulli else box
    values = rng.uniform(lo, hi, (size, size)).round(4)
    if kind > 0.65:
        values = np.where(rng.random((size, size)) < 0.6, rng.choice(box, (size, size)), values)
    values = np.triu(values) + np.triu(values, 1).T
    return Blocks(values.tolist(), tuple((widths / widths.sum()).tolist()), bernoulli)


def closure(rng):
    """Edges form at random and by triadic closure, and decay: inward on both walls."""
    closing, forming, decay = (log_uniform(rng, lo, 30 * lo) for lo in (0.3, 0.02, 0.1))
    return Drift((forming, -forming - decay), (closing, -closing))


def selection(rng):
    """It is 0 on both walls, so a wall without noise absorbs."""
    gain = float(rng.choice([-1, 1])) * log_uniform(rng, 0.3, 10)
    cost = round(gain * uniform(rng, 0, 4), 4)
    return Drift((0, gain, -gain), (0, -cost, cost))


def feedback(rng):
    """It does not read the entry, and may point out of the box."""
    scale = log_uniform(rng, 0.2, 5)
    level, square, degree = (round(scale * uniform(rng, lo, lo + 2), 4) for lo in (-0.3, -3, -1))
    return Drift((level,), (square,), (degree,))


def cubic(rng):
    scale = log_uniform(rng, 0.3, 8)
    return Drift(*(tuple(uniform(rng, -scale, scale) for _ in range(n)) for n in (4, 2, 3)))


def bent(rng):
    bend = float(rng.choice([-1, 1])) * log_uniform(rng, 0.5, 6)
    return replace(closure(rng), bend=(bend, uniform(rng, 0.15, 0.85)))


def threshold(rng):
    """`draw` adds a jump in the entry."""
    return closure(rng)


def gradient(rng):
    """No drift but the objective's."""
    return Drift()


DRIFTS = closure, selection, feedback, cubic, bent, threshold, gradient
PROFILES = {
    "wright_fisher": lambda rng: Profile((0, 1, -1), 0.5),
    "additive": lambda rng: Profile(),
    "linear": lambda rng: Profile((log_uniform(rng, 0.05, 1), 1)),
    "square_root": lambda rng: Profile(((0, 1), (1, -1))[rng.integers(2)], 0.5),
    "proportional": lambda rng: Profile(((0, 1), (1, -1))[rng.integers(2)]),
    "degrees": lambda rng: Profile(coupling=uniform(rng, -0.8, 2)),
}


def _draw_general(seed, rng):
    family, shape = DRIFTS[seed % len(DRIFTS)], list(PROFILES)[seed % len(PROFILES)]
    box = _BOXES[rng.integers(len(_BOXES))]
    drift, profile, energy = family(rng), PROFILES[shape](rng), Energy()
    if len(profile.polynomial) > 1 and rng.random() < 0.25:
        profile = replace(profile, coupling=uniform(rng, -0.8, 2))
    if family is gradient or rng.random() < 0.3:
        energy = (motifs, well, turan)[rng.integers(3)](rng, box, 1.5)
    if family is threshold:
        energy = replace(energy, kink=(log_uniform(rng, 0.1, 1), inside(rng, box)))
    if seed % 5 == 4:
        maker = FUNCTION_STARTS[seed // 5 % len(FUNCTION_STARTS)]
        start, kind, horizon = maker(rng, box), maker.__name__, log_uniform(rng, 0.1, 2)
    else:
        start, kind, horizon = blocks(rng, box), "blocks", log_uniform(rng, 0.05, 20)
        # A function that takes the graphon as a matrix needs blocks that equal cells refine.
        counts = np.ceil(12 * np.array(start.widths) - 1e-6).clip(1)
        start = replace(start, widths=tuple((counts / counts.sum()).tolist()))
    # Only fixed volumes take noise that depends on the entry, and they need some.
    least = 0.1 if len(profile.polynomial) > 1 or kind != "blocks" else 0.005
    sigma = round(log_uniform(rng, least, 1.5) * (box[1] - box[0]), 4)
    times, bins = _times(rng, horizon), int(rng.choice([0, 0, 7, 16]))
    in_sigma, in_drift = (str(rng.choice(("constant",) * 3 + NOISES)) for _ in range(2))
    if family is gradient:
        in_drift = "constant"
    elif in_drift != "constant":
        drift = replace(drift, schedule=noise(rng, in_drift, 0.5, times))
    case = Case(energy, start, noise(rng, in_sigma, sigma, times), times, box, bins, drift, profile)
    return case, (family.__name__, f"{in_drift}_drift", shape, in_sigma, kind)


def _times(rng, horizon):
    earlier = {round(horizon * log_uniform(rng, 0.03, 0.9), 6) for _ in range(rng.integers(3))}
    return *sorted(earlier), horizon


def draw(seed):
    """The case of this seed, and the names of its kinds."""
    rng = np.random.default_rng([seed, 2718])
    if seed >= GENERAL:
        return _draw_general(seed, rng)
    family, schedule = ENERGIES[seed % len(ENERGIES)], NOISES[seed % len(NOISES)]
    box = _BOXES[rng.integers(len(_BOXES))]
    if family is entropy:
        margin = float(rng.choice([0.001, 0.01, 0.05]))
        box = margin, 1 - margin
    if seed % 5 == 4:
        # The reference follows a thousand atoms here, so the ranges are narrower. At late times
        # the symmetries of these starts would also leave the branch to rounding.
        maker = FUNCTION_STARTS[seed // 5 % len(FUNCTION_STARTS)]
        start, kind, energy = maker(rng, box), maker.__name__, family(rng, box, 2)
        sigma = log_uniform(rng, *((0.002, 0.1) if rng.random() < 0.2 else (0.1, 1.5)))
        horizon = log_uniform(rng, *((3, 12) if rng.random() < 0.1 else (0.1, 3)))
    else:
        start, kind, energy = blocks(rng, box), "blocks", family(rng, box, 10)
        sigma, horizon = log_uniform(rng, 0.002, 3), log_uniform(rng, 0.01, 200)
    times, bins = _times(rng, horizon), int(rng.choice([0, 0, 7, 16]))
    case = Case(energy, start, noise(rng, schedule, sigma, times), times, box, bins)
    return case, (family.__name__, schedule, kind)
