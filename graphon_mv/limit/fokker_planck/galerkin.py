"""The Fokker-Planck equation of each cell, by Legendre-Galerkin with as many modes as it needs.

On z = (x - centre)/radius ∈ [-1, 1], with drift b and diffusion D = σ²/(2·radius²),

    d/dt E ψ(Z) = E[b·ψ′(Z)] - D·∫p′ψ′        for each polynomial ψ.

The walls appear nowhere in this form, because no flux crosses them.
"""

import math

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.error_control import Stepper
from graphon_mv.limit.fokker_planck.boundary_layers import (
    refuse_thin_layers,
    scales,
    too_little_noise,
)
from graphon_mv.limit.fokker_planck.etdrk4 import exponential_step
from graphon_mv.limit.fokker_planck.legendre import Transport, basis_of, project
from graphon_mv.objectives.features import Feature

_LADDER = (8, 12, 16, 20, 26, 32, 40, 50, 64, 80, 100, 128, 160, 200, 256, 320, 400, 512, 640)
#: Past this many modes, only Γ or a density that was asked for can call for more.
_AMPLE = 160
#: Past this many, the exponential of a full matrix costs more than the steps that it saves.
_MOST_MATRIX_MODES = 300


class Galerkin(Stepper):
    """The densities of all classes.

    A row of ``state`` holds E ψₖ(Z), and then ∫E b dt and ∫(2·E[Z·b] + 2D) dt: what E Z and E Z²
    would have gained without walls. The local times make up the difference.

    Parameters
    ----------
    first_time
        The earliest time at which the density is read.
    fewest
        A floor on the first modes.
    sharp
        Whether the density itself must be resolved, at any cost.
    start
        Values and weights of atoms, in place of the problem's start.
    """

    order = 4
    state: Tensor
    #: D: a column, or one number for all classes.
    diffusion: Tensor
    _rate: Tensor
    #: Whether the drift that classes share is in the exponential: dearer steps, but far fewer.
    _shares_drift = False

    def __init__(
        self,
        classes: CellClasses,
        accuracy: float,
        level: int,
        first_time: float,
        *,
        fewest: float = 0,
        sharp: bool = False,
        start: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__(classes, accuracy, level)
        problem = classes.problem
        self.centre, self.radius = sum(problem.box) / 2, problem.width / 2
        self.autonomous, self._sharp = not problem.diffusion.depends_on_time, sharp
        self._tail_limit = 10 * accuracy
        #: ∫D dt in the quietest class: how far the atoms of the start have been smoothed.
        self._smoothing, self.most_modes = 0.0, 0
        #: The tail that those atoms may still leave, which more modes would not cure.
        self._roughness = math.inf

        speed, diffusion = scales(classes, *(start or classes.atoms(16, 1e-3)))
        self.pace = speed + diffusion
        self.step = min(first_time, accuracy**0.4 / self.pace) if self.pace else first_time
        spread = diffusion * min(first_time, 0.5 / speed if speed else math.inf)
        self._use(self._first_rung(spread, fewest))

        self.values, self.weights = start or classes.atoms(2 * self.basis.modes, accuracy)
        legendre = project(
            (self.values - self.centre) / self.radius, self.weights, self.basis.modes
        )
        self._load(legendre, legendre.new_zeros(classes.count, 2))
        self._start_powers = self.density @ self.basis.powers

    @property
    def density(self) -> Tensor:
        """The coefficients in `basis`, of shape (classes, modes)."""
        return self.state[:, :-2]

    @property
    def moments(self) -> Tensor:
        """Mₖ = E φₖ(X), of shape (features, classes)."""
        return (self.density @ self._transport.moments).T

    def mean_of(self, feature: Feature) -> Tensor:
        """E φ(X) in each class, for any feature."""
        field = self.classes.field
        if feature in field.features:
            return self.moments[field.features.index(feature)]
        transport = Transport(self.basis, [feature], field.problem.box, self.accuracy)
        return self.density @ transport.moments[:, 1]

    @property
    def drift(self) -> Tensor:
        """The mean of the drift of X."""
        return self.radius * self._rate[:, -2]

    @property
    def local_times(self) -> tuple[Tensor, Tensor]:
        """E L⁻ and E L⁺, from Itô's formula for Z and Z²."""
        net, total = (self.density @ self.basis.powers - self._start_powers - self.state[:, -2:]).T
        return self.radius * (net - total / 2) / 2, self.radius * (-net - total / 2) / 2

    def attempt(self, step: float) -> float:
        frozen, seen = self.diffusion, []
        exact = self._shares_drift and len(frozen) == 1 and self.basis.modes <= _MOST_MATRIX_MODES
        shared = self._shared_transport() if exact else None

        def rate(share: float, state: Tensor) -> Tensor:
            self._next = state, *self._rates(self.time + share * step, state)
            _, transport, diffusion = self._next
            if shared is not None:
                transport = transport - state @ shared
            if self.autonomous:
                return transport
            seen.append(diffusion)
            return transport - (diffusion - frozen) * self._decay * state

        first, linear = self._rate, -frozen * self._decay
        if shared is not None:
            first, linear = first - self.state @ shared, shared + linear[0].diag()
        _, gap = exponential_step(self.state, first, rate, linear, step, diagonal=shared is None)
        # Ripples too fine to matter must still not pass for a lack of modes.
        ripples = 4 * self._tails_of(gap)[0] / max(self._allowed_tail(), 2e-5) * self.accuracy
        error = max(float(self.classes.norm_from_squares(gap.square_() @ self._norm)), ripples)
        if seen:
            # The gap is blind to a σ that jumps in t, which shows as a bend as large as the change.
            bend = (frozen + seen[3] - seen[0] - seen[1]).abs() - (seen[3] - frozen).abs() / 8
            error += step * max(float(bend.max()), 0)
        return error

    def accept(self, step: float) -> None:
        self._smoothing += step * float(self.diffusion.min())
        self.state, self._rate, self.diffusion = self._next
        if self.steps % 100 == 0:
            self._shares_drift = self._is_held_back_by_shared_drift()
        if self.steps % 200 == 0 and self.time > self.horizon / 100:
            self._look_ahead()
        tail, lower_tail = self._tails_of(self.state)
        fading = 3 * self.basis.modes**0.5 * math.exp(-0.5 * self.basis.modes**2 * self._smoothing)
        self._roughness = min(self._roughness, fading, 30 * tail)
        if tail > self._allowed_tail():
            self._move_to(self._rung + 1)
        elif self._rung and lower_tail < self._tail_limit / 3:
            self._move_to(self._rung - 1)

    def coast(self, duration: float) -> None:
        self.state[:, -2:] += duration * self._rate[:, -2:]

    def outline(self) -> Tensor:
        return self.density @ self.basis.powers

    def _is_held_back_by_shared_drift(self) -> bool:
        """Whether steps have met the stability limit of an explicit drift, which is near D/b²."""
        field, partials = self.classes.field, self.classes.partials(self.moments)
        grid = torch.linspace(*field.problem.box, 17, dtype=torch.float64)
        drifts = field.drift(partials, grid) / self.radius
        speed, own = drifts.abs().max(), (drifts - self.classes.area @ drifts).abs().max()
        gain = 20 if self._shares_drift else 1  # To go on, the dearer steps must be much longer.
        return bool(own < speed / 4 and self.step * speed**2 > gain * self.diffusion.min())

    def _shared_transport(self) -> Tensor:
        """The matrix by which the classes' mean drift acts on a row of ``state``."""
        partials = self.classes.partials(self.moments) @ self.classes.area
        matrix = torch.tensordot(partials, torch.stack(list(self._transport.rates)), 1)
        return torch.nn.functional.pad(matrix, (0, 0, 0, 2))

    def _look_ahead(self) -> None:
        """Give up early if half the present drift would be too much for the noise to come."""
        speed, gamma = float(self._rate[:, -2].abs().max()) / 2, self.moments[0]
        for t in torch.linspace(self.time, self.horizon, 9, dtype=torch.float64).tolist():
            diffusion = float(self.classes.sigma(t, gamma).min() / self.radius) ** 2 / 2
            refuse_thin_layers(self.classes, speed, diffusion, t, self.horizon)

    def _first_rung(self, spread: float, fewest: float) -> int:
        """Modes for an atom after D·t = ``spread``. What they miss is lost, and never shows."""
        digits = -math.log(self.accuracy)
        wanted = math.sqrt(digits / spread) if spread > 0 else math.inf
        wanted = max(wanted, digits * min(len(self.classes.field.features), 2)) * (
            1 + self.level / 4
        )
        affordable = math.inf if self._sharp else _AMPLE if self.classes.count < 10_000 else 32
        modes = max(min(wanted, affordable * 1.6**self.level), fewest * 1.6**self.level)
        return sum(rung < modes for rung in _LADDER[:-1])

    def _tails_of(self, state: Tensor) -> list[float]:
        """The size of the last two Legendre coefficients, on this rung and on the one below."""
        squares = (state[:, :-2] @ self._tails).square_().view(-1, 2, 2).sum(dim=2)
        return self.classes.norm_from_squares(squares).tolist()

    def _allowed_tail(self) -> float:
        limit = self._tail_limit
        if self.basis.modes >= _AMPLE and not self._sharp:
            limit = math.sqrt(limit) / 10
        return limit + self._roughness

    def _rates(self, t: float, state: Tensor) -> tuple[Tensor, Tensor]:
        """The rate of ``state`` but for its decay, and D."""
        density = state[:, :-2]
        moments = (density @ self._transport.moments).T
        partials = self.classes.partials(moments)[..., None]
        rate = (density @ self._transport.rates[0]).mul_(partials[0])
        for k, matrix in enumerate(self._transport.rates[1:], start=1):
            rate.addcmul_(density @ matrix, partials[k])
        if (self.steps and self.autonomous) or not moments.isfinite().all():
            diffusion = self.diffusion
        else:
            diffusion = (self.classes.sigma(t, moments[0])[:, None] / self.radius) ** 2 / 2
            diffusion = diffusion[:1] if (diffusion == diffusion[0]).all() else diffusion
        rate[:, -1:].add_(diffusion, alpha=2)
        return rate, diffusion

    def _use(self, rung: int) -> None:
        """Take the modes of one rung of the ladder. A finer run has a few more on each."""
        if rung == len(_LADDER):
            kink = " (a kink in an entrywise term also does this)" * bool(
                self.classes.field.entrywise
            )
            raise too_little_noise(f"{_LADDER[-1]} modes are too few at t = {self.time:.3g}{kink}")
        rungs = _LADDER[rung], _LADDER[max(rung - 1, 0)]
        modes, lower = (size + self.level * max(2, size // 10) for size in rungs)
        checks.require_memory(
            8 * 12 * self.classes.count * modes,
            f"resolution={self.classes.cells.size}, with {modes} modes in each cell,",
            "Lower it, or loosen tolerance.",
        )
        self._rung, self.basis = rung, basis_of(modes)
        self.most_modes, field = max(self.most_modes, modes), self.classes.field
        self._transport = Transport(self.basis, field.entrywise, field.problem.box, self.accuracy)
        self._decay = torch.cat([self.basis.decay, self.basis.decay.new_zeros(2)])
        # Errors are measured as in the distribution function, where fine ripples count for little.
        self._norm = 1 / (1 + self._decay)
        self._tails = self.basis.to_legendre[:, [modes - 2, modes - 1, lower - 2, lower - 1]]

    def _move_to(self, rung: int) -> None:
        legendre = self.density @ self.basis.to_legendre
        self._use(rung)
        padding = 0, self.basis.modes - legendre.shape[1]
        self._load(torch.nn.functional.pad(legendre, padding), self.state[:, -2:])

    def _load(self, legendre: Tensor, integrals: Tensor) -> None:
        self.state = torch.column_stack([legendre @ self.basis.to_legendre.T, integrals])
        self._rate, self.diffusion = self._rates(self.time, self.state)
