"""The neighbours of a local optimum: merge, drop, add, split, notch, nest and flip blocks.

The numbers here are heuristics. They choose what is tried, and each try is then optimised.
"""

from collections.abc import Iterator

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.extremal.block_model import BlockModel, cells_of
from graphon_mv.extremal.conditions import Point, new_vertices
from graphon_mv.extremal.program import Program

#: Moves of one kind are tried on this many blocks or cells.
_EACH = 3
#: Nesting doubles the blocks, so it is tried only if an evaluation is less work than this.
_CHEAP = 2e4


def simpler(point: Point) -> Iterator[BlockModel]:
    """Models with fewer blocks or with more values on the walls, after any unfinished descent."""
    model = point.model
    if point.residual > 1e-6:
        yield model
    rounded = {each.complexity(): each for each in (model.rounded(0.02), model.rounded(0.5))}
    yield from (each for key, each in rounded.items() if key < model.complexity())
    if model.size > 1:
        yield model.with_closest_merged()
        yield model.without(int(model.widths.argmin()))


def richer(program: Program, point: Point, rng: np.random.Generator) -> Iterator[BlockModel]:
    """Models with more blocks, or with other values, the likeliest to improve first."""
    model = point.model
    # A pull that no multiplier balances is blocked at second order, as on a step of a half graph.
    pulls = np.abs(point.residuals[: -model.size])
    for cell in np.argsort(-pulls)[:2]:
        if pulls[cell] > 1e-4:
            yield _notched(model, *(side[cell] for side in cells_of(model.size).upper))
    rows = list(model.values)
    for rate, row in new_vertices(program, point, rng, 5):
        if len(rows) < model.size + 2 and np.abs(rows - row).max(1).min() > 0.05:
            rows.append(row)
            width = 0.3 / (model.size + 1)
            yield model.with_row(row, rng.random(), width).shaken(rng, -1)
            if rate < -1e-6:
                yield model.with_row(row, float(row @ model.widths), width / 100)
    blocks = _unlike_blocks(model, rng)
    for block in blocks:
        within = model.values[block, block]
        for sign in (1, -1) if 0.1 < within < 0.9 else (1 if within > 0.5 else -1,):
            yield _split(model, block, sign, rng)
    if model.size > 1 and point.work < _CHEAP:
        nested = _nested(model, int(model.widths.argmax()))
        values, _ = program(nested.packed(), nested.size)
        if np.append(1, -point.multipliers) @ (values - point.values) < -1e-12:
            yield nested
    for block in blocks:
        values, other = model.values.copy(), rng.integers(model.size)
        values[block, other] = values[other, block] = 1 - values[block, other].round()
        yield model._replace(values=values).shaken(rng, block)
    block = blocks[0]
    row = np.where(rng.random(model.size) < 0.3, rng.random(model.size), model.values[block])
    yield model.with_row(row, rng.random(), 0.5 / model.size).shaken(rng, -1)


def _unlike_blocks(model: BlockModel, rng: np.random.Generator) -> Array:
    """A few blocks, no two of which a symmetry is likely to exchange."""
    looks = np.column_stack([model.widths, model.values @ model.widths, model.values.diagonal()])
    return rng.permutation(np.unique(looks.round(4), axis=0, return_index=True)[1])[:_EACH]


def _split(model: BlockModel, block: int, sign: int, rng: np.random.Generator) -> BlockModel:
    """Two halves of ``block``: cliques that avoid each other for the sign 1, or the reverse."""
    halves = model.divided(block, rng.uniform(0.3, 0.5))
    within = model.values[block, block]
    change = min(within, 1 - within) if 0.1 < within < 0.9 else 1
    pair = np.ix_([block, -1], [block, -1])
    halves.values[pair] = (within + sign * change * np.array([[1, -1], [-1, 1]])).clip(0, 1)
    return halves.shaken(rng, -1)


def _notched(model: BlockModel, first: int, second: int) -> BlockModel:
    """One corner of a cell, moved to the other wall."""
    finer = model.divided(first, 1 / 3)
    if first != second:
        finer = finer.divided(second, 1 / 3)
    corner = model.size, finer.size - 1
    finer.values[corner] = finer.values[corner[::-1]] = 1 - finer.values[corner].round()
    return finer


def _nested(model: BlockModel, block: int) -> BlockModel:
    """A copy of the whole model inside ``block``: one step of an iterated blow-up."""
    blocks = np.append(np.delete(np.arange(model.size), block), [block] * model.size)
    widths = model.widths[blocks]
    widths[-model.size :] *= model.widths
    nested = model.taken(blocks, widths)
    nested.values[-model.size :, -model.size :] = model.values
    return nested
