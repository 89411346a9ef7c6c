"""Where the search starts: blown-up graphs, constants with thin blocks, and random models."""

from collections.abc import Iterator
from itertools import cycle, islice, product

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.extremal.block_model import BlockModel, symmetric
from graphon_mv.extremal.conditions import margin
from graphon_mv.extremal.local import descend, project
from graphon_mv.extremal.program import Program
from graphon_mv.objectives.motifs.density import HomDensity

#: The sizes of random starts, in turn. Larger models are reached by adding blocks.
_SIZES = 2, 3, 4, 5, 2, 6, 1, 3, 2, 4, 5, 2, 3, 6, 4, 5
#: The largest circulant is Paley's graph on 17 vertices. A graph that is not cheap must beat
#: all smaller ones.
_LARGEST, _CHEAP = 17, 8
#: The work of ranking the graphs, in rough microseconds.
_RANKING = 4e5


def choose_starts(
    program: Program, count: int, most: int, rng: np.random.Generator
) -> list[BlockModel]:
    """``count`` models of up to ``most`` blocks: a quarter each of graphs and of near constants."""
    models = []
    if not program.has_equal_blocks:
        models += _best_graphs(program, count // 4, most, rng)
        models += _near_constants(program, count // 4, most, rng)
    return models + random_models(program, count - len(models), most, rng)


def random_models(
    program: Program, count: int, most: int, rng: np.random.Generator
) -> list[BlockModel]:
    """``count`` models of up to ``most`` blocks, or of that many equal ones if they are tied."""
    if program.has_equal_blocks:
        return [BlockModel.equal(_random_model(most, rng).values) for _ in range(count)]
    return [_random_model(min(size, most), rng) for size in islice(cycle(_SIZES), count)]


def _near_constants(
    program: Program, count: int, most: int, rng: np.random.Generator
) -> Iterator[BlockModel]:
    """The best constant with thin blocks, as in a large deviation from a random graph.

    They meet the constraints first. Otherwise f would flatten them, and the constant is a trap.
    """
    level = descend(program, BlockModel.equal(np.full((1, 1), 0.5))).model.values.item()
    for size in islice(cycle([3, 2, 3, 4]), count):
        model = _random_model(min(size, most), rng, thin=True)
        model.values[0] = model.values[:, 0] = level
        yield project(program, model.shaken(rng)).model if len(program.lo) else model.shaken(rng)


def _best_graphs(
    program: Program, count: int, most: int, rng: np.random.Generator
) -> list[BlockModel]:
    """Up to ``count`` graphs, as models with equal blocks, that nearly solve the program.

    An optimum such as the 5-cycle has a basin too narrow for random values to fall in.
    """
    found: dict[bytes, tuple[BlockModel, float, float]] = {}
    limit, record = program.evaluator.work + _RANKING, np.inf
    for values in _graphs(program, rng):
        model = BlockModel.equal(values)
        if model.size > most or model.distances().min() == 0:
            continue
        if program.evaluator.work > limit:
            break
        seen, _ = program(model.packed(), model.size)
        gap = np.abs(program.gaps(seen)).sum()
        is_record = not gap and seen[0] < record - margin(seen[0])
        record = seen[0] if is_record else record
        if np.isfinite(seen).all() and (is_record or model.size <= _CHEAP):
            found.setdefault(seen.round(12).tobytes(), (model, seen[0], gap))
    # No one price of a gap suits all problems, so the rankings at three prices take turns.
    rankings = [
        sorted(found, key=lambda k: found[k][1] + price * found[k][2]) for price in (1e6, 10, 1)
    ]
    chosen = dict.fromkeys(key for keys in zip(*rankings, strict=True) for key in keys)
    graphs = (found[key] for key in islice(chosen, count))
    return [model.shaken(rng) if gap else model for model, _, gap in graphs]


def _random_model(size: int, rng: np.random.Generator, thin: bool = False) -> BlockModel:
    """Known optima are often symmetric, or have thin blocks, so some of these are and do too."""
    values, widths = symmetric(rng.beta(0.5, 0.5, (size, size))), rng.dirichlet([3] * size)
    kind = 1 if thin else rng.integers(3)
    if kind == 0:
        values = np.where(np.eye(size), *rng.permutation([rng.beta(0.5, 2), rng.beta(2, 0.5)]))
    elif kind == 1:
        widths = np.append(1, 10 ** rng.uniform(-2.5, -0.3, size - 1))
    return BlockModel(values, widths / widths.sum()).shaken(rng)


def _graphs(program: Program, rng: np.random.Generator) -> Iterator[Array]:
    """Adjacency matrices, loops allowed: the motifs themselves, random graphs, and circulants."""
    for motif in (part for part in program.parts if isinstance(part, HomDensity) and part.edges):
        u, v, times = np.transpose(motif.edges)
        own = np.zeros((v.max() + 1,) * 2)
        own[u, v] = own[v, u] = times > 0
        if len(own) <= _CHEAP:
            yield from (own, 1 - own, own + np.eye(len(own)), 1 - own - np.eye(len(own)))
    for size in range(1, _LARGEST + 1):
        steps = np.abs(np.arange(size)[:, None] - np.arange(size))
        steps = np.minimum(steps, size - steps)
        rows = np.array(list(product([0.0, 1.0], repeat=size // 2 + 1)))
        spectra = np.sort(np.fft.fft(rows[:, steps[0]]).real.round(6))
        yield from rows[np.unique(spectra, axis=0, return_index=True)[1]][:, steps]
        if 3 <= size <= 6:
            yield from (symmetric(rng.random((size, size)).round()) for _ in range(10 * size))
