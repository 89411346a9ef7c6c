"""Guesses at a state at rest, in unknowns that suit Newton's method, and their linearisation.

Each cell's law answers the mean field, and the mean field answers the laws' moments. For a small
change v of a cell's law, and δf of the forces on it,

    dv/dt = A·v + U·δf,        δM = V·v,        δf = H·δM,

where A, U and V act within each cell, and H alone couples the cells.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import TooLittleNoiseError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.equilibrium.gibbs import GibbsFamily
from graphon_mv.limit.equilibrium.relaxation import Laws, modes_for, relaxation_on
from graphon_mv.limit.fokker_planck.legendre import Basis, basis_of
from graphon_mv.limit.fokker_planck.modes import element_cuts
from graphon_mv.limit.fokker_planck.nodal import nodes_on_box
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.objectives.features import Feature
from graphon_mv.problem import Problem
from graphon_mv.response.frozen import Densities, Series, coefficients_at

#: Each level has this many times the polynomials of the one before.
_GROWTH = 1.3
_MOST_MODES = 750
#: Perturbations whose forces are found in one call.
_BATCH = 256
#: Where D falls below this share of its largest value, log p would need too many polynomials.
_FADED = 1e-3


class State(ABC):
    """A guess, given by ``unknowns`` of shape (cells, features) that are of order 1.

    A higher ``level`` resolves the laws better. The ``tolerance`` is a share of the box.
    """

    #: Mₖ, of shape (features, cells).
    moments: Tensor
    #: In the units of the unknowns, and flat. It is 0 at rest.
    residual: Tensor
    #: The largest change of an unknown over which the linearisation is of use.
    trust: float
    #: The rate at which the drift or the noise crosses the box, beside which others are small.
    unit: float
    #: Whether σ nearly vanishes somewhere in the box.
    noise_fades = False
    #: Whether U is a multiple of -Vᵀ, and A and H are symmetric, as for Gibbs laws.
    is_reversible = False

    def __init__(
        self, classes: CellClasses, unknowns: Tensor, level: int, tolerance: float
    ) -> None:
        self.classes, self.problem, self.cells = classes, classes.problem, classes.cells
        self.unknowns = unknowns.view(classes.count, -1)
        self.level, self.tolerance, self.spans = level, tolerance, spans_of(self.problem)
        #: The modes of each law that are kept whole.
        self._kept = 7 + 2 * level

    @classmethod
    @abstractmethod
    def near(cls, classes: CellClasses, moments: Tensor, tolerance: float) -> Self:
        """The guess with about these moments."""

    @abstractmethod
    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each cell."""

    @property
    @abstractmethod
    def laws(self) -> Laws:
        """The linearised laws."""

    @property
    def static_laws(self) -> Laws | None:
        """Simpler laws whose growth rates have the same signs, if there are any."""
        return None

    @property
    @abstractmethod
    def jacobian(self) -> Tensor:
        """The residual's derivative in the unknowns."""

    @property
    @abstractmethod
    def moves(self) -> Tensor:
        """The derivative of M/span in each cell's unknowns: (cells, features, features)."""

    @abstractmethod
    def _forces(self, classes: CellClasses, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        """M ↦ f on cells with the laws of their ``parent``, in shapes (rows, batch, cells)."""

    def with_unknowns(self, unknowns: Tensor, finer: int = 0) -> Self:
        """Another guess for the same problem, this many levels ``finer``."""
        return type(self)(self.classes, unknowns, self.level + finer, self.tolerance)

    @cached_property
    def coupling(self) -> Tensor:
        """H among the cells, of shape (cells, forces, cells, features)."""
        return self.answers(torch.eye(self.cells.count, dtype=torch.float64), self.classes)

    def answers(
        self, patterns: Tensor, classes: CellClasses, parent: Array | slice = slice(None)
    ) -> Tensor:
        """δf when each moment in turn changes by each row of ``patterns``.

        They are on our own cells, or on parts of them. The shape is that of `coupling`, with
        the patterns on the third axis.
        """
        forces, moments = self._forces(classes, parent), self.moments[:, None, parent]
        # Two levels take other differences, so that their gap shows the error of those too.
        share = max(math.sqrt(self.tolerance) / 100, 1e-5) / (1 + self.level % 2)
        nudges = (share * self.spans).tolist()

        def at(base: Tensor, k: int) -> Tensor:
            linear = Linearisation(self.problem, forces, base, exact=True, nudge=nudges[k])
            unit = torch.eye(len(nudges), dtype=torch.float64)[k, :, None, None]
            return torch.cat([linear(unit * some) for some in patterns.split(_BATCH)], dim=1)

        lo, hi = self.problem.box
        inward = torch.zeros_like(moments)
        inward[0, moments[0] < lo + nudges[0]] = nudges[0]
        inward[0, moments[0] > hi - nudges[0]] = -nudges[0]
        columns = [at(moments, k) for k in range(1, len(nudges))]
        first = at(moments + inward, 0)
        if inward.any():  # Γ must stay in the box, so the slope at a wall is extrapolated.
            first = 2 * first - at(moments + 2 * inward, 0)
        return torch.stack([first, *columns], dim=3).permute(2, 0, 1, 3)

    def _basis(self, peclet: float) -> Basis:
        """Sizes come from one short list, so that their bases are kept between calls."""
        size = round(_GROWTH ** (math.ceil(math.log(modes_for(peclet), _GROWTH)) + self.level))
        if size > _MOST_MODES:
            raise TooLittleNoiseError(
                f"sigma is too small beside the drift: {_MOST_MODES} polynomials do not resolve "
                "the law at rest.",
                "Raise sigma.",
            )
        return basis_of(size, element_cuts(self.classes))


class GibbsState(State):
    """A gradient drift and a constant σ. The laws are Gibbs laws, and the forces are DₖF.

    The unknowns are asinh(λₖ·spanₖ/D) for the multipliers λ, which grow like 1/D at a wall.
    """

    trust, is_reversible = 1.0, True

    def __init__(
        self, classes: CellClasses, unknowns: Tensor, level: int, tolerance: float
    ) -> None:
        super().__init__(classes, unknowns, level, tolerance)
        self.diffusion = _diffusion(self.problem)
        multipliers = self.unknowns.sinh() * (self.diffusion / self.spans)
        #: The multipliers' derivatives in the unknowns.
        self._scales = self.unknowns.cosh() * (self.diffusion / self.spans)
        self._family = GibbsFamily(classes, self.diffusion, multipliers.T, level)
        self.unit = self.diffusion * (1 + 2 * self._family.peclet) / self.problem.width**2
        self.law = self._family.law(multipliers)
        self.moments = self.law.moments.T
        forces = classes.field.unbuffered_partials(self.moments).T
        self.residual = ((multipliers - forces) / self._scales).flatten()

    @classmethod
    def near(cls, classes: CellClasses, moments: Tensor, tolerance: float) -> Self:
        diffusion = _diffusion(classes.problem)
        law = GibbsFamily(classes, diffusion, classes.partials(moments), 0).nearest(moments)
        unknowns = (law.multipliers * spans_of(classes.problem) / diffusion).asinh()
        return cls(classes, unknowns.contiguous(), 0, tolerance)

    def mean_of(self, feature: Feature) -> Tensor:
        return self.law.masses @ feature(self._family.nodes)

    @cached_property
    def laws(self) -> Laws:
        family, diffusion = self._family, self.diffusion
        nodes = relaxation_on(self._basis(family.peclet), self.problem.box)
        slope = self.problem.drift(self.law.multipliers.T, nodes.x) / diffusion
        log_p, features = family.log_density(self.law, nodes.x), family.features(nodes.x)
        return nodes.laws(log_p, slope, diffusion, features, -features / diffusion, self._kept)

    @cached_property
    def static_laws(self) -> Laws:
        """Every law relaxes at the rate 1. That leaves minus the free energy's Hessian."""
        squares, axes = torch.linalg.eigh(self.law.covariance / self.diffusion)
        read = axes * squares.clamp(min=0).sqrt()[:, None]
        return Laws(-torch.eye(len(self.spans)).to(read).expand_as(read), -read.mT, read)

    @cached_property
    def jacobian(self) -> Tensor:
        answers = torch.einsum("cqdk,dkl->cqdl", self.coupling, self.moves * self.spans[:, None])
        return _identity_minus(answers / self._scales[:, :, None, None])

    @cached_property
    def moves(self) -> Tensor:
        return -self.law.covariance / self.diffusion * self._scales[:, None] / self.spans[:, None]

    def _forces(self, classes: CellClasses, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        return classes.field.unbuffered_partials


class GeneralState(State):
    """Any drift and noise.

    The unknowns are Mₖ/spanₖ. With them held fixed each law has a rest, whose moments should be M.
    """

    trust = 0.1

    def __init__(
        self, classes: CellClasses, unknowns: Tensor, level: int, tolerance: float
    ) -> None:
        super().__init__(classes, unknowns, level, tolerance)
        self.moments = moments = (self.unknowns * self.spans).T.clone()
        moments[0].clamp_(*self.problem.box)
        x = nodes_on_box(classes, torch.linspace(-1, 1, 17, dtype=torch.float64))
        drift, diffusion = coefficients_at(classes, moments, x)
        largest = diffusion.amax(dim=1, keepdim=True)
        self.unit = (
            float(largest.max() / self.problem.width + drift.abs().max()) / self.problem.width
        )
        self.noise_fades = fades = bool((diffusion < _FADED * largest).any())
        speeds = drift.abs() / (largest if fades else diffusion).clamp(min=1e-300)
        basis = self._basis(float(speeds.max()) * self.problem.width / 2)
        if not largest.all():
            raise TooLittleNoiseError("sigma is 0 in some cell at this state.", "Keep it above 0.")
        self._frozen = (
            Series(classes, moments, basis, tolerance / 100)
            if fades
            else Densities(classes, moments, basis)
        )
        self.residual = (self.unknowns - self._frozen.image / self.spans).flatten()

    @classmethod
    def near(cls, classes: CellClasses, moments: Tensor, tolerance: float) -> Self:
        return cls(classes, (moments.T / spans_of(classes.problem)).contiguous(), 0, tolerance)

    def mean_of(self, feature: Feature) -> Tensor:
        return self._frozen.mean_of(feature)

    @cached_property
    def laws(self) -> Laws:
        return self._frozen.laws(self._kept)

    @cached_property
    def jacobian(self) -> Tensor:
        responses = self._frozen.responses() / self.spans[:, None]
        return _identity_minus(
            torch.einsum("clq,cqdk->cldk", responses, self.coupling) * self.spans
        )

    @cached_property
    def moves(self) -> Tensor:
        return torch.eye(len(self.spans), dtype=torch.float64).expand(self.cells.count, -1, -1)

    def _forces(self, classes: CellClasses, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        forces = self._frozen.forces(classes, parent)
        return lambda batch: torch.stack([forces(each).T for each in batch.unbind(1)], dim=1)


def kind_for(problem: Problem) -> type[State]:
    """The class of state that suits a problem."""
    is_gibbs = problem.drift.is_gradient and problem.diffusion.constant is not None
    return GibbsState if is_gibbs else GeneralState


def classes_on(problem: Problem, cells: Cells) -> CellClasses:
    """The mean field of a problem that has been probed, with no two cells held equal."""
    return CellClasses(MeanField(problem, cells, probe=False), 0, merge=False)


def spans_of(problem: Problem) -> Tensor:
    """About how much each feature changes across the box."""
    x = torch.linspace(*problem.box, 12, dtype=torch.float64)
    values = torch.stack([feature(x) for feature in problem.drift.features])
    spans = values.amax(dim=1) - values.amin(dim=1)
    return spans.where(spans > 0, 1)


def _diffusion(problem: Problem) -> float:
    assert problem.diffusion.constant is not None
    return problem.diffusion.constant**2 / 2


def _identity_minus(answers: Tensor) -> Tensor:
    matrix = answers.flatten(2).flatten(0, 1)
    return torch.eye(len(matrix), dtype=matrix.dtype) - matrix
