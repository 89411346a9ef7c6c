"""Starts that are functions of the labels. Each name holds the drawn numbers, for a report."""

from dataclasses import replace

import numpy as np

from stress.solver.model import Function


def _numbers(rng, lo, hi, count):
    return rng.uniform(lo, hi, count).round(3).tolist()


def _stretch(box, shape):
    """``shape``, with values in [0, 1], taken to the box."""
    return lambda x, y: (box[0] + (box[1] - box[0]) * shape(x, y)).clip(*box)


def _level(rng, box, lo, hi):
    """A constant, which may be a wall, or a gentle slope."""
    level, slope = rng.uniform(lo, hi), rng.choice([0, 0.2])
    level = round(level) if not slope and rng.random() < 0.5 else level
    return _stretch(box, lambda x, y: level * (1 - slope) + slope * x * y)


def ripple(x, y):
    return np.exp(-np.hypot(x, y)) * np.cos(2 * np.pi * np.hypot(x, y)) ** 2


def smooth(rng, box):
    a, b, c = _numbers(rng, 0.5, 4, 3)
    shapes = {
        f"waves({a}, {b}, {c})": lambda x, y: (
            0.5 + 0.3 * np.cos(a * (x + y) + c) + 0.2 * np.sin(b * x) * np.sin(b * y)
        ),
        "xy": lambda x, y: x * y,
        f"logistic({2 * a})": lambda x, y: 1 / (1 + np.exp(2 * a * (x + y - b / 3))),
        "ripple": ripple,
    }
    name = rng.choice(list(shapes))
    if box[0] <= 0 and box[1] >= 1 and rng.random() < 0.3:
        return Function(f"Bernoulli of {name}", shapes[name], bernoulli=True)
    return Function(name, _stretch(box, shapes[name]))


def kinked(rng, box):
    (c,) = _numbers(rng, 0.2, 0.8, 1)
    shapes = {
        "min(x, y)": (np.minimum, ()),
        "|x - y|": (lambda x, y: abs(x - y), ()),
        f"|x - {c}| + |y - {c}|": (lambda x, y: (abs(x - c) + abs(y - c)) / 1.6, (c,)),
        f"max(x + y - {c}, 0)": (lambda x, y: np.maximum(x + y - c, 0) / 1.8, ()),
    }
    name = rng.choice(list(shapes))
    return Function(name, _stretch(box, shapes[name][0]), panels=shapes[name][1])


def axis_jumps(rng, box):
    jumps = sorted(set(_numbers(rng, 0.05, 0.95, rng.integers(1, 4))))
    values, slope = rng.random((len(jumps) + 1,) * 2), rng.choice([0, 0.3])
    values = np.triu(values) + np.triu(values, 1).T

    def shape(x, y):
        i, j = (np.searchsorted(jumps, z, side="right") for z in (x, y))
        return (1 - slope) * values[i, j] + slope * (x + y) / 2

    return Function(f"jumps at {jumps}, slope {slope}", _stretch(box, shape), jumps=tuple(jumps))


def curved_jump(rng, box):
    (c,) = _numbers(rng, 0.25, 0.75, 1)
    curves = {
        f"|x - y| > {c}": (lambda x, y: abs(x - y) > c, lambda x: [x - c, x + c], (c, 1 - c)),
        f"x + y > {2 * c}": (lambda x, y: x + y > 2 * c, lambda x: 2 * c - x, (2 * c % 1,)),
        f"xy > {c / 2}": (lambda x, y: x * y > c / 2, lambda x: c / 2 / (x + 1e-300), (c / 2,)),
        f"x² + y² > {1 + c}": (
            lambda x, y: x**2 + y**2 > 1 + c,
            lambda x: np.sqrt(1 + c - x**2),
            (np.sqrt(c),),
        ),
    }
    name = rng.choice(list(curves))
    region, crossings, panels = curves[name]
    outside, inside = rng.permutation([_level(rng, box, 0, 0.4), _level(rng, box, 0.6, 1)])
    return Function(name, outside, panels=panels, region=region, inside=inside, crossings=crossings)


def fine_detail(rng, box):
    """Many periods of a wave, which equal cells can alias, or one narrow band of vertices."""
    periods, kind = int(rng.choice([5, 8, 12, 16, 32])), rng.integers(3)
    a, c = _numbers(rng, 0.15, 0.45, 2)
    if kind == 0:
        wave = Function("", _stretch(box, lambda x, y: 0.5 + a * np.cos(2 * np.pi * (x - y))))
        return replace(wave, name=f"cos {2 * periods}π(x - y)", fold=lambda x: periods * x % 1)
    if kind == 1:
        wave = _stretch(box, lambda x, y: 0.5 + a * np.cos(np.pi * x) * np.cos(np.pi * y))
        name = f"cos {periods}πx·cos {periods}πy"
        return Function(name, wave, fold=lambda x: 1 - abs(periods * x % 2 - 1))
    width = round(0.15 / periods, 4)

    def shape(x, y):
        return a * x * y + 0.27 * sum(np.exp(-(((z - 2 * c) / width) ** 2)) for z in (x, y))

    panels = tuple(np.clip(2 * c + width * np.array([-3.5, -1, 1, 3.5]), 0, 1).tolist())
    return Function(f"a band of width {width} at {2 * c}", _stretch(box, shape), panels=panels)


FUNCTION_STARTS = smooth, kinked, axis_jumps, curved_jump, fine_detail
