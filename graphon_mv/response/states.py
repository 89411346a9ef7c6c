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
from typing import NamedTuple, Self

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError, TooLittleNoiseError
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.equilibrium.gibbs import GibbsFamily
from graphon_mv.limit.equilibrium.relaxation import modes_for, relaxation
from graphon_mv.limit.fokker_planck.equation import Equation
from graphon_mv.limit.fokker_planck.legendre import Basis, basis_of
from graphon_mv.limit.fokker_planck.modes import element_cuts
from graphon_mv.limit.linearisation import Linearisation
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.objectives.features import Feature
from graphon_mv.problem import Problem

#: Each level has this many times the polynomials of the one before.
_GROWTH = 1.3
_MOST_MODES = 750
#: Perturbations whose forces are found in one call.
_BATCH = 256


class Laws(NamedTuple):
    """A, U and V, each with the cells on its first axis."""

    decay: Tensor
    drive: Tensor
    read: Tensor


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

    def __init__(
        self, classes: CellClasses, unknowns: Tensor, level: int, tolerance: float
    ) -> None:
        self.classes, self.problem, self.cells = classes, classes.problem, classes.cells
        self.unknowns = unknowns.view(classes.count, -1)
        self.level, self.tolerance, self.spans = level, tolerance, spans_of(self.problem)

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
    def _forces(self, cells: Cells, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        """M ↦ f on ``cells`` with the laws of their ``parent``, for shapes (rows, batch, cells)."""

    def with_unknowns(self, unknowns: Tensor, finer: int = 0) -> Self:
        """Another guess for the same problem, this many levels ``finer``."""
        return type(self)(self.classes, unknowns, self.level + finer, self.tolerance)

    @cached_property
    def coupling(self) -> Tensor:
        """H among the cells, of shape (cells, forces, cells, features)."""
        return self.answers(torch.eye(self.cells.count, dtype=torch.float64), self.cells)

    def answers(self, patterns: Tensor, cells: Cells, parent: Array | None = None) -> Tensor:
        """δf when each moment in turn changes by each row of ``patterns``.

        They are on our own ``cells``, or on parts of them. The shape is that of `coupling`, with
        the patterns on the third axis.
        """
        own = slice(None) if parent is None else parent
        forces, moments = self._forces(cells, own), self.moments[:, None, own]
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

    def _basis(self, modes: float) -> Basis:
        """Sizes come from one short list, so that their bases are kept between calls."""
        size = round(_GROWTH ** (math.ceil(math.log(modes, _GROWTH)) + self.level))
        if size > _MOST_MODES:
            raise TooLittleNoiseError(
                f"sigma is too small beside the drift: {_MOST_MODES} polynomials do not resolve "
                "the law at rest.",
                "Raise sigma, or loosen tolerance.",
            )
        return basis_of(size, element_cuts(self.classes))


class GibbsState(State):
    """A gradient drift and a constant σ. The laws are Gibbs laws, and the forces are DₖF.

    The unknowns are asinh(λₖ·spanₖ/D) for the multipliers λ, which grow like 1/D at a wall.
    """

    trust = 1.0

    def __init__(
        self, classes: CellClasses, unknowns: Tensor, level: int, tolerance: float
    ) -> None:
        super().__init__(classes, unknowns, level, tolerance)
        self.diffusion = _diffusion(self.problem)
        multipliers = self.unknowns.sinh() * (self.diffusion / self.spans)
        #: The multipliers' derivatives in the unknowns.
        self._scales = self.unknowns.cosh() * (self.diffusion / self.spans)
        self._family = GibbsFamily(classes, self.diffusion, multipliers.T, level)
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
        basis = self._basis(modes_for(self._family))
        rates, gains = relaxation(self._family, self.law, basis, 7 + 2 * self.level)
        return Laws(-rates, -gains, gains.mT)

    @cached_property
    def static_laws(self) -> Laws:
        """Every law relaxes at the rate 1. That leaves minus the free energy's Hessian."""
        responses = self.law.covariance / self.diffusion
        decay = -torch.eye(len(self.spans), dtype=torch.float64).expand_as(responses)
        return Laws(decay, decay, responses)

    @cached_property
    def jacobian(self) -> Tensor:
        answers = torch.einsum("cqdk,dkl->cqdl", self.coupling, self.moves * self.spans[:, None])
        return _one_less(answers / self._scales[:, :, None, None])

    @cached_property
    def moves(self) -> Tensor:
        return -self.static_laws.read * self._scales[:, None] / self.spans[:, None]

    def _forces(self, cells: Cells, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        return MeanField(self.problem, cells, probe=False).unbuffered_partials


class GalerkinState(State):
    """Any drift and noise. The laws are the Fokker-Planck engine's, and a force is their rate.

    The unknowns are Mₖ/spanₖ. With them held fixed each law has a rest, whose moments should be M.
    """

    trust = 0.1

    def __init__(
        self, classes: CellClasses, unknowns: Tensor, level: int, tolerance: float
    ) -> None:
        super().__init__(classes, unknowns, level, tolerance)
        self.moments = (self.unknowns * self.spans).T.clone()
        self.moments[0].clamp_(*self.problem.box)
        self._polynomials = basis = self._basis(12)
        self._equation = equation = Equation(classes, basis, tolerance / 100)
        self._size = size = len(basis.decay)
        self._state = self.moments.new_zeros(classes.count, len(equation.decay))
        self._state[:, 0] = 1 / basis.mass[0, 0]
        # The first coefficient is the mass, which never changes.
        generator = equation.matrices(equation.at(0, self._state, None, self.moments)).mT
        self._decay, source = generator[:, 1:size, 1:size], generator[:, 1:size, :1]
        self._read = equation.transport.moments[1:size].T
        self._inverse = torch.linalg.inv_ex(-self._decay).inverse
        self._require_mixing()
        self._state[:, 1:size] = (self._inverse @ source)[:, :, 0] * self._state[:, :1]
        image = self._state @ equation.transport.moments
        self.residual = (self.unknowns - image / self.spans).flatten()

    @classmethod
    def near(cls, classes: CellClasses, moments: Tensor, tolerance: float) -> Self:
        coarse = cls(classes, (moments.T / spans_of(classes.problem)).contiguous(), 0, tolerance)
        while True:
            fine = coarse.with_unknowns(coarse.unknowns, 1)
            if (fine.residual - coarse.residual).abs().max() <= tolerance:
                return coarse
            coarse = fine

    def mean_of(self, feature: Feature) -> Tensor:
        return self._state[:, : self._size] @ self._equation.transport.to_mean_of(feature)

    @cached_property
    def laws(self) -> Laws:
        drive = torch.eye(self._size - 1, dtype=torch.float64).expand_as(self._decay)
        return Laws(self._decay, drive, self._read.expand(len(drive), -1, -1))

    @cached_property
    def jacobian(self) -> Tensor:
        responses = self._read / self.spans[:, None] @ self._inverse
        return _one_less(torch.einsum("clq,cqdk->cldk", responses, self.coupling) * self.spans)

    @cached_property
    def moves(self) -> Tensor:
        return torch.eye(len(self.spans), dtype=torch.float64).expand(self.cells.count, -1, -1)

    def _forces(self, cells: Cells, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        equation, state = self._equation, self._state[parent]
        if cells is not self.cells:
            classes = classes_on(self.problem, cells)
            equation = Equation(classes, self._polynomials, self.tolerance / 100)

        def rates(moments: Tensor) -> Tensor:
            points = (equation.at(0, state, None, each) for each in moments.unbind(1))
            return torch.stack([equation.full_rate(at)[:, 1 : self._size].T for at in points], 1)

        return rates

    def _require_mixing(self) -> None:
        """A law that never forgets its start is one of many at rest, and M does not tell which."""
        times = (self._read[0] / self._read[0].norm() @ self._inverse).norm(dim=1)
        speeds = self._decay[:, :3, :3].abs().amax(dim=(1, 2))
        if not (times * speeds).max() < 1e8:
            raise EngineLimitError(
                "An entry's law does not forget its start, as when both walls absorb or a barrier "
                "is too high to cross, so this state at rest is one of a continuum.",
                "Follow a perturbed start by solve_limit.",
            )


def kind_for(problem: Problem) -> type[State]:
    """The class of state that suits a problem."""
    is_gibbs = problem.drift.is_gradient and problem.diffusion.constant is not None
    return GibbsState if is_gibbs else GalerkinState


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


def _one_less(answers: Tensor) -> Tensor:
    matrix = answers.flatten(2).flatten(0, 1)
    return torch.eye(len(matrix), dtype=matrix.dtype) - matrix
