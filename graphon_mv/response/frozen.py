"""Each cell's law at rest under any drift and noise, while the mean field is held fixed."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.equilibrium.relaxation import Laws, relaxation_on
from graphon_mv.limit.fokker_planck.equation import Equation
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.objectives.features import Feature


class Frozen(ABC):
    """The laws for given moments, and the *forces* through which those moments act on them."""

    #: The laws' own moments, of shape (cells, features).
    image: Tensor

    @abstractmethod
    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each cell."""

    @abstractmethod
    def forces(self, classes: CellClasses, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        """From moments to forces of shape (cells, forces), on cells with their parent's laws."""

    @abstractmethod
    def responses(self) -> Tensor:
        """The derivative of `image` in the forces: (cells, features, forces)."""

    @abstractmethod
    def laws(self, kept: int) -> Laws:
        """The linearised laws, with at least the ``kept`` slowest modes of each."""


class Densities(Frozen):
    """Where σ > 0, p ∝ exp(∫b/D)/D. The forces are the coefficients of log p."""

    def __init__(self, classes: CellClasses, moments: Tensor, basis: Basis) -> None:
        self._nodes = nodes = relaxation_on(basis, classes.problem.box)
        drift, self._diffusion = coefficients_at(classes, moments, nodes.x)
        coefficients = nodes.log_density(drift, self._diffusion)
        log_p, self._slope = coefficients @ nodes.values[1:], coefficients @ nodes.slopes[1:]
        self._masses = (log_p + nodes.weights.log()).softmax(dim=1)
        self._log_p = log_p - (log_p + nodes.weights.log()).logsumexp(dim=1, keepdim=True)
        self._features = torch.stack([phi(nodes.x) for phi in classes.field.features], dim=1)
        self.image = self._masses @ self._features

    def mean_of(self, feature: Feature) -> Tensor:
        return self._masses @ feature(self._nodes.x)

    def forces(self, classes: CellClasses, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        nodes = self._nodes
        return lambda moments: nodes.log_density(*coefficients_at(classes, moments, nodes.x))

    def responses(self) -> Tensor:
        deviations = self._features.T - self.image[:, :, None]
        return (deviations * self._masses[:, None]) @ self._nodes.values[1:].T

    def laws(self, kept: int) -> Laws:
        law = self._log_p, self._slope, self._diffusion
        return self._nodes.laws(*law, self._features, self._nodes.values[1:].T, kept)


class Series(Frozen):
    """The Fokker-Planck engine's laws, which can hold an atom where σ vanishes at a wall.

    The forces are the rates of their coefficients, less the first: the mass, which never changes.
    """

    def __init__(self, classes: CellClasses, moments: Tensor, basis: Basis, error: float) -> None:
        self._settings = basis, error
        self._equation = equation = Equation(classes, *self._settings)
        self._free = free = slice(1, len(basis.decay))
        self._state = state = moments.new_zeros(classes.count, len(equation.decay))
        state[:, 0] = 1 / basis.mass[0, 0]
        matrices = equation.matrices(equation.at(0, state, None, moments)).mT
        self._decay, self._read = matrices[:, free, free], equation.transport.moments[free].T
        self._inverse = torch.linalg.inv_ex(-self._decay).inverse
        # This is the time in which Γ forgets the start, over that in which the drift or noise acts.
        times = (self._read[0] @ self._inverse).norm(dim=1) / self._read[0].norm()
        if not (times * self._decay[:, :3, :3].abs().amax(dim=(1, 2))).max() < 1e8:
            raise EngineLimitError(
                "An entry never forgets its start, as when both walls absorb, so a state at rest "
                "is one of a continuum.",
                "Follow a perturbed start by solve_limit.",
            )
        state[:, free] = (self._inverse @ matrices[:, free, :1])[:, :, 0] * state[:, :1]
        self.image = state @ equation.transport.moments

    def mean_of(self, feature: Feature) -> Tensor:
        return self._state[:, : self._free.stop] @ self._equation.transport.to_mean_of(feature)

    def forces(self, classes: CellClasses, parent: Array | slice) -> Callable[[Tensor], Tensor]:
        equation, state = Equation(classes, *self._settings), self._state[parent]
        return lambda moments: equation.full_rate(equation.at(0, state, None, moments))[
            :, self._free
        ]

    def responses(self) -> Tensor:
        return self._read @ self._inverse

    def laws(self, kept: int) -> Laws:
        drive = torch.eye(self._decay.shape[1], dtype=torch.float64).expand_as(self._decay)
        return Laws(self._decay, drive, self._read.expand(len(drive), -1, -1))


def coefficients_at(classes: CellClasses, moments: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """b and D = σ²/2 at the entries ``x``, each of shape (cells, entries)."""
    diffusion = classes.sigma_at(0, x, moments[0]).square() / 2
    return classes.drift(classes.forces(0, moments), x).expand_as(diffusion), diffusion
