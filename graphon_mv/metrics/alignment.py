"""Relabellings of two step graphons, as couplings of their blocks."""

from dataclasses import dataclass

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import StepGraphon, common_refinement, require_dense

#: A share of the labels below this is a solver's rounding.
_NEGLIGIBLE = 1e-14


@dataclass(frozen=True, eq=False)
class Alignment:
    """Piece k, of length ``widths[k]``, lies in block ``first[k]`` of A and ``second[k]`` of B.

    Pieces are sorted by ``first``. If no block is split, ``second`` is therefore a permutation,
    and ``B.permuted(second)`` lines up with A.
    """

    first: Array
    second: Array
    widths: Array

    @classmethod
    def of(cls, coupling: Array) -> "Alignment":
        """The pieces of a matrix whose row and column sums are the two graphons' widths."""
        first, second = np.nonzero(coupling > _NEGLIGIBLE)
        return cls(first, second, coupling[first, second])

    @property
    def coupling(self) -> Array:
        """The length that block i of A shares with block j of B, as a matrix."""
        coupling = np.zeros((self.first.max() + 1, self.second.max() + 1))
        np.add.at(coupling, (self.first, self.second), self.widths)
        return coupling

    def apply(self, a: GraphonLike, b: GraphonLike) -> tuple[StepGraphon, StepGraphon]:
        """The two graphons, relabelled so that they have the same blocks."""
        return self._relabel(a, self.first, "a"), self._relabel(b, self.second, "b")

    def _relabel(self, graphon: GraphonLike, blocks: Array, name: str) -> StepGraphon:
        kernel = as_step_graphon(graphon, name=name)
        widths = np.bincount(blocks, self.widths, kernel.size)
        if len(widths) > kernel.size or not np.allclose(widths, kernel.widths):
            raise ValueError(f"{name} has other blocks than those aligned. Pass the same a and b.")
        require_dense(name, len(blocks) ** 2)
        return StepGraphon(kernel.values[blocks][:, blocks], self.widths)


def monotone_coupling(first: Array, second: Array) -> Array:
    """The coupling of two lists of widths that keeps the order of both."""
    widths, rows, columns = common_refinement(first, second)
    coupling = np.zeros((len(first), len(second)))
    np.add.at(coupling, (rows, columns), widths)
    return coupling


def split_rows(coupling: Array, widths: Array, group: Array) -> Array:
    """Share row g of a coupling among the blocks with ``group == g``, splitting few of them."""
    if len(coupling) == len(widths):
        return coupling[group]
    pieces, members = Alignment.of(coupling), np.argsort(group, kind="stable")
    shares, member, piece = common_refinement(widths[members], pieces.widths)
    split = np.zeros((len(widths), coupling.shape[1]))
    np.add.at(split, (members[member], pieces.second[piece]), shares)
    return split


def optimal_transport(first: Array, second: Array, cost: Array) -> tuple[Array, Array]:
    """The cheapest coupling of two lists of widths, and the rows' dual prices."""
    import ot  # It takes a second to load, so only when needed.

    # The solver's tolerances are absolute, so it gets costs between 0 and 1.
    scale = np.ptp(cost) or 1.0
    unit = np.ascontiguousarray((cost - cost.min()) / scale)
    coupling, log = ot.emd(first.copy(), second.copy(), unit, 2**31 - 1, log=True)
    return coupling, log["u"] * scale
