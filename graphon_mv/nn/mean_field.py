"""A network as a mean field for the limit engines: each entry of each parameter is one cell.

The engines know one box, so every entry P is held as z = (P - centre)/radius ∈ [-1, 1]. The walls
of a *bounded* kernel are those of that box. Any other entry is *free*: it follows an ODE, and its
radius is so large that it never comes near a wall.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.dynamics import Diffusion, Drift
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Law
from graphon_mv.limit.fokker_planck.legendre import gauss_rule
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.start import Start as CellStart
from graphon_mv.nn.kinds import Edges, Parameter
from graphon_mv.nn.network import Start
from graphon_mv.objectives.entrywise import entrywise
from graphon_mv.objectives.features import Feature, power
from graphon_mv.objectives.objective import Sum
from graphon_mv.problem import Problem

_BOX = -1.0, 1.0
#: Brownian motion strays this many σ√T from its start by the time T with probability 4·10⁻⁹.
_STRAYS = 6


class WallFelt(Exception):
    """The kernel named in ``args`` was taken as free, but its entries can reach a wall."""


class OutOfRoom(Exception):
    """A free parameter has come near the walls, which it must never feel."""


class NetworkField(MeanField):
    """The drift -rate·(n·∂R/∂P + decay·P) of every entry, by one backward pass at the moments.

    Its cells form no symmetric matrix. So it sets the attributes that the engines read, and none of
    the tables by which `MeanField` and `Cells` pack one.

    Parameters
    ----------
    bounded
        The kernels whose law has to be followed. Without features and walls, the mean of any other
        follows the same ODE whatever its noise and spread are. `WallFelt` says if that fails.
    room
        The radius of a free parameter, in its `units`.
    offsets
        What the loss sees added to some of its arguments.

    Attributes
    ----------
    free : slice
        The free cells, which come last.
    units : dict
        The size in which each parameter's errors count: 1, or the RMS of its start if that is
        larger, and at most half the width of its box.
    """

    def __init__(
        self,
        start: Start,
        horizon: float,
        bounded: Collection[str],
        room: float,
        offsets: Mapping[str, Tensor],
    ) -> None:
        self.network, self._origin, self._offsets = start.network, start, offsets
        self.units = {name: _unit(each) for name, each in start.trained.items()}
        kernels = {name: kernel for name, kernel in start.edges.items() if name in bounded}
        self._parts: dict[str, _Part] = {}
        count = 0
        for name, each in (kernels | start.trained).items():
            centre, radius = each.start, room * self.units[name]
            if name in kernels:
                lo, hi = kernels[name].box
                centre, radius = torch.full_like(centre, (lo + hi) / 2), (hi - lo) / 2
            self._parts[name] = _Part(each, slice(count, count + centre.numel()), centre, radius)
            count += centre.numel()
        self.free = slice(sum(kernel.start.numel() for kernel in kernels.values()), count)
        self._safe = {
            name: _safe_range(kernel, horizon)
            for name, kernel in start.edges.items()
            if name not in kernels
        }

        values, spreads, sigmas, self._decay_forces = torch.zeros(4, count, dtype=torch.float64)
        measures = np.zeros((count, len(self._parts)))
        on_unit_box: dict[str, Feature] = {}
        for k, (name, part) in enumerate(self._parts.items()):
            each, cells, radius = part.parameter, part.cells, part.radius
            measures[cells, k] = (radius / self.units[name]) ** 2 / each.start.numel()
            if name in kernels:
                values[cells] = ((each.start - part.centre) / radius).ravel()
                spreads[cells], sigmas[cells] = (
                    size / radius for size in (kernels[name].spread, kernels[name].sigma)
                )
                self._decay_forces[cells] = each.rate * each.decay / 2
                for key, feature in kernels[name].features.items():
                    on_unit_box[key] = _OnUnitBox(feature, sum(kernels[name].box) / 2, radius)
        self.sigmas = sigmas
        terms = [*on_unit_box.values(), *[power(2)] * bool(self._decay_forces.any())]
        self.problem = _UnitProblem(terms, _Uniform(values.numpy(), spreads.numpy()), sigmas)
        self.cells = _Entries(measures)
        self.start = CellStart(self.problem, self.cells)
        self.drift, self.device = self.problem.drift, torch.device("cpu")
        self.entrywise, self.features = self.drift.entrywise, self.drift.features
        #: For each argument of the loss that moves: its parameter, and its row of the moments.
        self._reads = {name: (part, 0) for name, part in self._parts.items()}
        for name, kernel in kernels.items():
            for key in kernel.features:
                self._reads[key] = self._parts[name], self.features.index(on_unit_box[key])

    def tensors(self, moments: Tensor) -> dict[str, Tensor]:
        """The loss's arguments, for ``moments`` of shape (features, cells)."""
        p = {}
        for name, (part, row) in self._reads.items():
            value = moments[row, part.cells].reshape(part.centre.shape)
            value = value if row else torch.add(part.centre, value, alpha=part.radius)
            p[name] = value + self._offsets[name] if name in self._offsets else value
        return self._origin.frozen | p

    def partials(self, moments: Tensor) -> Tensor:
        if moments.ndim == 3:
            return torch.stack([self.partials(each) for each in moments.unbind(1)], dim=1)
        p = self.tensors(moments)
        for name, (lo, hi) in self._safe.items():
            if p[name].min() < lo or p[name].max() > hi:
                raise WallFelt(name)
        partials = torch.zeros_like(moments)
        for name, gradient in self.network.gradients(p, self._reads).items():
            part, row = self._reads[name]
            each, force = part.parameter, partials[row, part.cells].view(part.centre.shape)
            # A feature's slope in z holds the radius once more than the identity's does.
            force.add_(gradient, alpha=each.rate * each.scale / part.radius ** (2 if row else 1))
            if each.decay and not row:
                # In a bounded kernel, the part of the decay that varies with z is the feature z².
                mean = p[name] if part.cells.start >= self.free.start else part.centre
                force.add_(mean, alpha=each.rate * each.decay / part.radius)
        if power(2) in self.features:
            partials[self.features.index(power(2))] = self._decay_forces
        return partials

    unbuffered_partials = partials

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        return self.sigmas.expand_as(gamma).contiguous()

    def values(
        self, observed: Mapping[str, Any], mean_of: Callable[[Feature], Tensor]
    ) -> dict[str, Tensor]:
        """The loss alone, since what else is observed need not be continuous."""
        moments = torch.stack([mean_of(feature) for feature in self.features], dim=1)
        with torch.no_grad():
            return {"loss": torch.stack([self.network.value(self.tensors(m)) for m in moments])}

    def slope(self, objective: Any, gammas: Array) -> float:
        return 0.0  # However steep the loss is, the tolerance holds for it.


def _safe_range(kernel: Edges, horizon: float) -> tuple[float, float]:
    """The means from which no entry of a kernel reaches a wall by ``horizon``."""
    reach = kernel.spread + _STRAYS * kernel.sigma * math.sqrt(horizon)
    return kernel.box[0] + reach, kernel.box[1] - reach


def _unit(parameter: Parameter) -> float:
    size = max(1, float(parameter.start.square().mean().sqrt()))
    return min(size, np.ptp(parameter.box) / 2) if isinstance(parameter, Edges) else size


@dataclass(frozen=True)
class _Part:
    parameter: Parameter
    cells: slice
    centre: Tensor
    radius: float


@dataclass(frozen=True, repr=False)
class _OnUnitBox(Feature):
    feature: Feature
    centre: float
    radius: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.feature(self.centre + self.radius * x)

    def slope(self, x: Tensor) -> Tensor:
        return self.radius * self.feature.slope(self.centre + self.radius * x)

    def __repr__(self) -> str:
        return repr(self.feature)


class _Entries(Cells):
    """Cells whose norm is the largest of the parameters' RMS errors, each in its own unit."""

    def __init__(self, measures: Array) -> None:
        self.count, self.size, self.tracers = len(measures), math.isqrt(len(measures)), 0
        self.measures, self.areas = measures, np.full(self.count, 1 / self.count)
        self.labels = (np.arange(self.count),) * 2


class _Uniform(Law):
    """Entries that are uniform on ``means ± spreads``. The label x is the number of the cell."""

    def __init__(self, means: Array, spreads: Array) -> None:
        self._means, self._spreads = means[:, None], spreads[:, None]
        self.is_continuous = bool(spreads.any())

    def atoms(self, x: Array, y: Array, nodes: int) -> tuple[Array, Array]:
        z, weights = (part.numpy() for part in gauss_rule(nodes if self.is_continuous else 1))
        return self.quantiles((z + 1) / 2, x, y), np.tile(weights / 2, (len(x), 1))

    def quantiles(self, u: Array, x: Array, y: Array) -> Array:
        return self._means[x] + self._spreads[x] * (2 * u - 1)


class _SigmaOfEachCell(Diffusion):
    """A σ that `NetworkField.sigma` gives. It is no one number, but it never changes."""

    @property
    def constant(self) -> None:
        return None

    @property
    def depends_on_time(self) -> bool:
        return False

    def without_graphon(self, t: float) -> None:
        return None


class _UnitProblem(Problem):
    """What the engines read of a problem: the box, the features, the start and the kind of σ."""

    def __init__(self, features: list[Feature], start: Law, sigmas: Tensor) -> None:
        drift = Drift(Sum([(1, entrywise(feature)) for feature in features], 0), _BOX)
        self._set(drift, start, (_SigmaOfEachCell if sigmas.any() else Diffusion)(0, _BOX))
