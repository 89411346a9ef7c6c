"""Starts. Each is a law of the entry X(0) for every pair of labels (x, y)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphon_mv.checks import ROUNDING, Array, brief, is_instance
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.convert import Graphon, GraphonLike, as_graphon
from graphon_mv.graphons.functions import FunctionGraphon, evaluate_symmetric, function_name
from graphon_mv.graphons.step import StepGraphon


class Law(ABC):
    """The law of an entry, given its labels. ``x`` and ``y`` have shape (cells,)."""

    #: If a finite run ended here, the labels of its vertices, of shape (n,) or (replicas, n).
    run_labels: Array | None = None
    #: What to do if its values are outside the box.
    remedy = "Widen the box or rescale the start."
    #: Whether it has infinitely many values, so that `atoms` is only a quadrature of it.
    is_continuous = False
    #: If a limit engine ended here, that run's estimated error.
    error = 0.0
    #: That run's error from the labels. Unless it is 0, the true start varies within the blocks.
    label_error = 0.0
    #: Whether that run's cells held averages.
    is_averaged = False

    @property
    def widths(self) -> Array | None:
        """The blocks on which the law is constant, if it has any."""
        return None

    @abstractmethod
    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        """Values and weights, of shape (cells, atoms), of a quadrature rule for the law.

        The rule is exact for a law with finitely many values. Any other gets ``nodes`` atoms.
        """

    def block_atoms(self) -> tuple[Array, Array]:
        """`atoms` for each pair of the law's own blocks, packed."""
        assert self.widths is not None
        return self.atoms(*Cells(self.widths).labels, 1)

    def means(self, x: Array, y: Array) -> Array:
        """E X(0), of shape (cells,)."""
        values, weights = self.atoms(x, y, 16)
        return np.einsum("ca,ca->c", values, weights)

    def quantiles(self, u: Array, x: Array, y: Array) -> Array:
        """The values at levels ``u`` in (0, 1), of shape (cells, levels)."""
        values, weights = self.atoms(x, y, 1)
        if values.shape[1] == 1:
            return np.broadcast_to(values, (len(values), u.shape[-1]))
        # A quadrature of a sharp density has slightly negative weights.
        totals = np.maximum.accumulate(np.cumsum(weights, axis=1), axis=1).clip(0, 1)
        # Lifting cell k by k makes one sorted list of all the distribution functions.
        cell = np.arange(len(values))[:, None]
        found = np.searchsorted((totals / totals[:, -1:] + cell).ravel(), u + cell)
        first = cell * values.shape[1]
        return values.ravel()[np.clip(found, first, first + values.shape[1] - 1)]

    def for_replicas(self, replicas: int) -> Sequence["Law"]:
        """The start of each of several independent finite systems."""
        return [self] * replicas


class Dirac(Law):
    """Every entry starts at the graphon's value."""

    def __init__(self, graphon: GraphonLike, name: str = "graphon") -> None:
        self._graphon = as_graphon(graphon, name)
        if is_instance(graphon, "networkx", "Graph"):
            self.remedy = (
                "That is an edge's weight: widen the box, or use from_networkx(graph, weight=None)."
            )

    @property
    def graphon(self) -> Graphon:
        """The graphon, for the present values of its parameters."""
        return self._graphon.present() if isinstance(self._graphon, StepGraphon) else self._graphon

    @property
    def widths(self) -> Array | None:
        return graphon.widths if isinstance(graphon := self.graphon, StepGraphon) else None

    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        values = self.graphon(x, y)[:, None]
        return values, np.ones_like(values)

    def means(self, x: Array, y: Array) -> Array:
        graphon = self.graphon
        return graphon.one_sided(x, y) if isinstance(graphon, FunctionGraphon) else graphon(x, y)

    def block_atoms(self) -> tuple[Array, Array]:
        graphon = self.graphon
        assert isinstance(graphon, StepGraphon)
        values = Cells(graphon.widths).pack(graphon.values)[:, None]
        return values, np.ones_like(values)

    def __repr__(self) -> str:
        return repr(self.graphon)


class Bernoulli(Law):
    """Entries are 1 with probability ``graphon(x, y)`` and otherwise 0, the diagonal included.

    This is the start of a sampled graph, whose limit differs from that of its graphon.
    """

    def __init__(self, graphon: GraphonLike) -> None:
        self.mean = Dirac(graphon, "Bernoulli's graphon")

    @property
    def widths(self) -> Array | None:
        return self.mean.widths

    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        return self._atoms(self.mean.graphon(x, y), x, y)

    def block_atoms(self) -> tuple[Array, Array]:
        assert self.widths is not None
        return self._atoms(self.mean.block_atoms()[0][:, 0], *Cells(self.widths).labels)

    def _atoms(self, p: Array, x: Array, y: Array) -> tuple[Array, Array]:
        require_probabilities("Bernoulli's graphon", p, x, y)
        p = p.clip(0, 1)
        # A value that cannot occur is replaced by the other, so that it need not be in the box.
        values = np.stack([p == 1, p > 0], axis=1).astype(np.float64)
        return values, np.stack([1 - p, p], axis=1)

    def __repr__(self) -> str:
        return f"Bernoulli({self.mean!r})"


class Quantile(Law):
    """Entries are ``function(u, x, y)``, for independent u uniform on (0, 1).

    ``function`` takes NumPy arrays, and is symmetric in x and y.
    """

    is_continuous = True

    def __init__(self, function: Callable[[Array, Array, Array], Any]) -> None:
        if not callable(function):
            raise TypeError(f"Quantile takes a function f(u, x, y), got {brief(function)}.")
        self.function = function

    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        from scipy.special import roots_legendre

        levels, weights = roots_legendre(nodes)
        values = self.quantiles((levels + 1) / 2, x, y)
        return values, np.broadcast_to(weights / 2, values.shape)

    def quantiles(self, u: Array, x: Array, y: Array) -> Array:
        return evaluate_symmetric("Quantile's function", self.function, u, x[:, None], y[:, None])

    def __repr__(self) -> str:
        return f"Quantile({function_name(self.function)})"


class Tabulated(Law):
    """Weighted atoms in each cell: the law at which an earlier limit ended."""

    def __init__(self, cells: Cells, values: Array, weights: Array) -> None:
        self.cells = cells
        self.values, self.weights = np.broadcast_arrays(values, weights)

    @property
    def widths(self) -> Array | None:
        return self.cells.widths

    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        cell = self.cells.at(x, y)
        return self.values[cell], self.weights[cell]

    def block_atoms(self) -> tuple[Array, Array]:
        return self.values, self.weights

    def __repr__(self) -> str:
        return f"<the last law of a result on {self.cells.size} blocks>"


class Replicas(Law):
    """The matrices at which the replicas of an earlier finite run ended."""

    def __init__(self, matrices: Iterable[GraphonLike]) -> None:
        self.starts = [Dirac(matrix, "initial") for matrix in matrices]

    @property
    def widths(self) -> Array | None:
        return self.starts[0].widths

    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        raise self._ambiguous()

    def for_replicas(self, replicas: int) -> Sequence[Law]:
        if replicas != len(self.starts):
            raise self._ambiguous()
        return self.starts

    def _ambiguous(self) -> ValueError:
        return ValueError(
            f"initial is a run of {len(self.starts)} replicas. Pick one, as in "
            f"run.isel(replica=0), or go on with all by pnsgd(..., replicas={len(self.starts)})."
        )

    def __repr__(self) -> str:
        return f"<the last matrices of {len(self.starts)} replicas>"


def require_probabilities(name: str, p: Array, x: Array, y: Array) -> None:
    """Refuse values at the labels (x, y) that leave [0, 1] by more than rounding."""
    worst = np.abs(p - 0.5).argmax()
    if abs(p[worst] - 0.5) > 0.5 + ROUNDING:
        raise ValueError(
            f"{name} is {p[worst]:g} at (x, y) = ({x[worst]:g}, {y[worst]:g}), "
            "which is not a probability. Rescale it into [0, 1]."
        )
