"""An objective's value on a block model, with its gradient in the values and the widths.

`by_autograd` serves any objective. On a few blocks its cost is all in torch's calls, and a search
makes some 10⁴ evaluations. So `evaluate` writes each small motif out as a polynomial, which is 5
to 50 times faster, and applies the chain rule to the rest.
"""

import math
from functools import cache, lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import factorial

from graphon_mv.checks import Array
from graphon_mv.extremal.block_model import areas, cells_of
from graphon_mv.objectives.entrywise import Entrywise
from graphon_mv.objectives.evaluation import Entries
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.functional import Functional
from graphon_mv.objectives.motifs import plan
from graphon_mv.objectives.motifs.canonical_form import arcs_of, are_twins
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.motifs.nodes import NON_EDGE
from graphon_mv.objectives.motifs.plan import Edges
from graphon_mv.objectives.motifs.tiling import tiling
from graphon_mv.objectives.objective import AtMean, Complement, Objective, Power, Product, Sum

#: Past this many factors in a motif's polynomial, torch's contraction is faster.
_MOST_FACTORS = 2**20
#: This stands for a factor 0, so that a monomial divided by one factor is still its derivative.
_ZERO = 1e-110


class Evaluator:
    """Objectives at packed block models, whose values are in the objectives' own units.

    ``work`` adds up the cost so far, in microseconds as fitted to timings on one core. It is a
    count, so a search that stops by it gives the same result on a busy machine.
    """

    def __init__(self, box: tuple[float, float]) -> None:
        self._box, self.work = box, 0.0
        self._motifs: dict[tuple[Edges, int], _Polynomial | None] = {}
        self.keep_off_walls(np.finfo(float).eps)

    def keep_off_walls(self, share: float) -> None:
        """Read slopes this far inside the box, since the entropy has none on a wall."""
        gap = share * max(map(abs, self._box))
        self._inside = self._box[0] + gap, self._box[1] - gap

    def __call__(self, objective: Objective, x: Array, size: int) -> Array:
        """The gradient in ``x``, and then the value."""
        match objective:
            case Sum():
                total = np.zeros(len(x) + 1)
                total[-1] = objective.constant
                for scale, term in objective.terms:
                    total += scale * self(term, x, size)
                return total
            case Product():
                left, right = (self(part, x, size) for part in objective.parts)
                return np.append(
                    left[-1] * right[:-1] + right[-1] * left[:-1], left[-1] * right[-1]
                )
            case Power():
                base, power = self(objective.parts[0], x, size), objective.exponent
                return np.append(power * base[-1] ** (power - 1) * base[:-1], base[-1] ** power)
            case AtMean():
                return self(objective.parts[0], x, size)
            case Complement() if objective.features == (IDENTITY,):
                result = self(objective.parts[0], np.append(1 - x[:-size], x[-size:]), size)
                result[: -size - 1] *= -1
                return result
            case Entrywise():
                return self._entrywise(objective, x, size)
            case HomDensity() if polynomial := self._polynomial(objective.edges, size):
                return objective.copies * self._motif(polynomial, x, size)
        return self.by_autograd(objective, x, size)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def by_autograd(self, objective: Objective, x: Array, size: int) -> Array:
        """The same for any objective. A `functional` gets equal blocks."""
        point = torch.tensor(
            np.append(x[:-size].clip(*self._inside), x[-size:]), requires_grad=True
        )
        parts = list(objective.walk())
        widths = None if any(isinstance(part, Functional) for part in parts) else point[-size:]
        matrix = point[torch.tensor(cells_of(size).index)]
        value = objective.value_at(Entries({IDENTITY: matrix}), widths) + 0 * point[0]
        works = [w for p in parts if isinstance(p, HomDensity) for w in plan.density(p.edges)[1]]
        self.work += 300 * len(parts) + sum(3e-4 * tiling(w, 1, size).operations for w in works)
        return np.append(torch.autograd.grad(value, point)[0].numpy(), value.item())

    def _polynomial(self, edges: Edges, size: int) -> "_Polynomial | None":
        if (edges, size) not in self._motifs:
            found = self._motifs[edges, size] = _polynomial(edges, size)
            self.work += 0.1 * found.factors.size if found else 0
        return self._motifs[edges, size]

    def _motif(self, polynomial: "_Polynomial", x: Array, size: int) -> Array:
        factors = np.concatenate([x, 1 - x[:-size]])
        factors[np.abs(factors) < _ZERO] = _ZERO
        monomials = factors.take(polynomial.factors).prod(0) * polynomial.counts
        result = polynomial.exponents @ monomials / factors
        result[: len(x) - size] -= result[len(x) :]
        value = monomials.sum()
        result[len(x)] = value if abs(value) > _ZERO**0.9 else 0  # So that 0/0 is no number.
        self.work += 25 + 1.5e-3 * polynomial.factors.size
        return result[: len(x) + 1]

    def _entrywise(self, objective: Entrywise, x: Array, size: int) -> Array:
        (feature,), index, widths = objective.features, cells_of(size).index, x[-size:]
        rows = feature(torch.from_numpy(x[:-size])).numpy()[index] @ widths
        slopes = feature.slope(torch.from_numpy(x[:-size].clip(*self._inside))).numpy()
        self.work += 80
        return np.concatenate([slopes * areas(widths), 2 * rows, [rows @ widths]])


class _Polynomial(NamedTuple):
    """Σₖ countsₖ·Πᵢ z[factorsᵢₖ], where z lists the values, the widths, and 1 - the values."""

    factors: Array
    counts: Array
    #: The power of each z in each monomial.
    exponents: sparse.csr_array


@cache
def _twins(edges: Edges) -> tuple[tuple[int, ...], ...]:
    """The vertices of a motif, in classes within which any two may be exchanged."""
    arcs = arcs_of(edges)
    classes = (tuple(v for v in sorted(arcs) if are_twins(arcs, u, v)) for u in arcs)
    return tuple(dict.fromkeys(classes))


@lru_cache(maxsize=32)
def _polynomial(edges: Edges, size: int) -> _Polynomial | None:
    """A monomial for each way to put the vertices into blocks, or None if there are too many.

    Twins take their blocks in rising order, and equal monomials are collected.
    """
    classes = _twins(edges)
    ways = [math.comb(size + len(twins) - 1, len(twins)) for twins in classes]
    if not edges or math.prod(ways) * len(edges) > _MOST_FACTORS:
        return None
    cells, orders = cells_of(size), np.ones(math.prod(ways))
    blocks: dict[int, Array] = {}
    for twins, picks in zip(classes, np.indices(ways).reshape(len(ways), -1), strict=True):
        rising = np.array(list(combinations_with_replacement(range(size), len(twins))))
        repeats = (rising[..., None] == np.arange(size)).sum(1)
        orders *= (factorial(len(twins)) / factorial(repeats).prod(1))[picks]
        blocks |= zip(twins, rising[picks].T, strict=True)
    rows = [cells.count + block for block in blocks.values()]
    for u, v, times in edges:
        offset = cells.count + size if times == NON_EDGE else 0
        rows += [cells.index[blocks[u], blocks[v]] + offset] * abs(times)
    table = np.sort(np.stack(rows, axis=1).astype(np.int32), axis=1)
    keys = table.view(f"V{table.itemsize * len(rows)}").ravel()
    _, first, same = np.unique(keys, return_index=True, return_inverse=True)
    factors = table[first].T.astype(np.intp, order="C")
    places = factors.ravel(), np.tile(np.arange(len(first)), len(rows))
    shape = 2 * cells.count + size, len(first)
    exponents = sparse.csr_array((np.ones(factors.size), places), shape=shape)
    return _Polynomial(factors, np.bincount(same, orders), exponents)
