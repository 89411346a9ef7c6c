"""The drift and σ of one step, as functions of the entry alone."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.limit.matrix_layout import ranks
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.objectives.features import Feature

#: The step of the differences for σ²'s derivatives, as a share of the box's width. It is long
#: enough for a σ that is computed in float32.
_NUDGE = 1e-3
#: A user's function is scanned at about this many values in all, which take as long as a few steps,
#: and on a number of equal parts of the box within these bounds.
_SCANNED_VALUES, _SCANNED_PARTS = 2**16, (128, 8192)


@dataclass(frozen=True)
class Frozen:
    """The mean field at the middle ``time`` of a step, for each row of particles.

    Entries are in [0, 1], with shape (rows, k), or (k,) if all rows share them.
    """

    field: MeanField
    time: float
    dt: float
    #: Γ, of shape (replicas, cells).
    gamma: Tensor
    #: DₖF, of shape (features, ...), and σ, each with one value for each row.
    partials: Tensor
    sigma: Tensor
    #: The cell of each row, if rows are tagged particles.
    homes: Tensor | None = None

    @classmethod
    def at_start(cls, field: MeanField) -> Self:
        """Enough for a look at the user's functions: the start's Γ, and no forces."""
        values, weights = field.start.atoms(2)
        gamma = torch.tensor((values * weights).sum(axis=1)[None], device=field.device)
        return cls(field, 0.0, 0.0, gamma, gamma[:0], gamma[:0])

    def for_tags(self, homes: Tensor) -> Self:
        """The replicas' mean, for single particles in the cells ``homes``."""
        partials, sigma = self.partials.mean(1)[:, homes], self.sigma.mean(0)[homes]
        gamma = self.gamma.mean(0, keepdim=True)
        return replace(self, gamma=gamma, partials=partials, sigma=sigma, homes=homes)

    def first_replica(self) -> Self:
        """The same, with `added` for the first replica alone."""
        return replace(self, gamma=self.gamma[:1])

    def added(self, name: str, x: Tensor) -> Tensor:
        """The user's ``"drift"``, or the square of the user's ``"sigma"``, in the box's units."""
        entries = self.field.to_box(x.double())
        if x.ndim == 1:
            return self.added_at(name, entries)
        if self.homes is None:
            return self._read(name, entries.view(*self.gamma.shape, -1), self.gamma).flatten(0, 1)
        rank, counts = ranks(self.homes.cpu().numpy())
        at = self.homes, torch.tensor(rank, device=x.device)
        slots = self.gamma[0, :, None, None].repeat(1, counts.max(), x.shape[1])
        values = self._read(name, slots.index_put_(at, entries).flatten(1), self.gamma[0])
        return values.reshape(slots.shape)[at]

    def added_at(self, name: str, entries: Tensor) -> Tensor:
        """`added` at shared float64 ``entries`` of the box. A function of X alone gives one row."""
        if self._function(name).is_local:
            return self._read(name, entries, self.gamma[0, :1])
        values = self._read(name, entries, self.gamma.squeeze(0)).flatten(0, -2)
        return values if self.homes is None else values[self.homes]

    def _read(self, name: str, entries: Tensor, gamma: Tensor) -> Tensor:
        if name == "drift":
            return self.field.added_drift(self.time, entries, gamma)
        return self.field.sigma_at(self.time, entries, gamma).square()

    def _function(self, name: str) -> Coefficient:
        return next(each for each in self.field.problem.coefficients if each.name == name)

    def grid(self, name: str) -> Array:
        """The entries at which to scan a user's function."""
        parts = _SCANNED_VALUES // self.field.values_per_entry(self._function(name))
        return np.linspace(0, 1, 1 + int(np.clip(parts, *_SCANNED_PARTS)))

    def profile(self, name: str, x: Array) -> Array:
        """One function of the entry with all the jumps and kinks that `added` has in any cell."""
        points = torch.tensor(x.ravel(), device=self.field.device)
        values = self.first_replica().added(name, points).cpu().numpy()
        # Unequal weights keep two cells from cancelling.
        return ((1.5 + np.sin(np.arange(len(values)) ** 2)) @ values).reshape(x.shape)

    def slope(self, feature: Feature, x: Array) -> Array:
        """φ′ at entries on the host."""
        entries = self.field.to_box(torch.tensor(x, device=self.field.device))
        return feature.slope(entries).cpu().numpy()

    def pull(self, x: Tensor) -> Tensor:
        """b(x)·dt, as a share of the box's width."""
        scale = self.dt / self.field.problem.width
        forces = (self.partials.flatten(1) * scale).to(x.dtype)
        pull = self.field.drift(forces, self.field.to_box(x) if self.field.entrywise else x)
        pull = pull.expand(-1, x.shape[-1])
        if self.field.drift.is_gradient:
            return pull
        return torch.add(pull, self.added("drift", x).to(x.dtype), alpha=scale)

    def level(self) -> Tensor:
        """σ·√dt in each row, likewise, unless σ reads the entry."""
        return self.sigma.reshape(-1, 1) * (self.dt**0.5 / self.field.problem.width)

    def variance(self, x: Tensor) -> tuple[Tensor, ...]:
        """σ²(x)·dt and two derivatives, likewise. The differences are taken towards the middle."""
        exact = x.double()
        nudge = (1 - 2 * exact.round()) * _NUDGE
        points = torch.cat([exact, exact + nudge, exact + 2 * nudge], dim=1)
        scale = self.dt / self.field.problem.width**2
        here, near, far = (self.added("sigma", points) * scale).chunk(3, dim=1)
        curvature = (here - 2 * near + far) / _NUDGE**2
        slope = (near - here) / nudge - curvature * nudge / 2
        return here.to(x.dtype), slope.to(x.dtype), curvature.to(x.dtype)
