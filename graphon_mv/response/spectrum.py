"""The growth rates of a state at rest, over every perturbation of its laws.

Unless a function reads the labels, the vertices of a block are alike. So the linearised equation
falls into independent systems, by what a perturbation does within the blocks. Let f have mean 0
on one block, and g on one block.

=========  ================================  =========================
Kind       Perturbation                      Systems
=========  ================================  =========================
"blocks"   constant on each cell             one, of all cells
"split"    f(x) times a block function of y  one a block, of its row
"entries"  f(x)·g(y)                         one a cell, of it alone
=========  ================================  =========================
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError, LinearOperator, eigs
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import CallError, EngineLimitError
from graphon_mv.limit.equilibrium.hessian import split_blocks
from graphon_mv.limit.equilibrium.relaxation import Laws
from graphon_mv.response.states import State, classes_on

KINDS = "blocks", "split", "entries"
#: Rates below this many `State.unit` are 0 but for rounding: the mode neither grows nor decays.
NEUTRAL = 1e-7
#: Larger systems are left to Arnoldi's method, which was measured to be quicker from here on, or
#: from twice the size if they are symmetric.
_MOST_DENSE = 200
#: exp(z) ≈ (1 + z/3)/(1 - 2z/3 + z²/6), which is a real part with this pole and residue.
_POLE, _RESIDUE = 2 + 2**0.5 * 1j, -2 + 10j / 2**0.5


class System(NamedTuple):
    """The laws of some cells, and H among them, of shape (cells, forces, cells, features)."""

    laws: Laws
    coupling: Tensor
    #: If the state is reversible, the cells' weights, in which J is symmetric. Its rates are real.
    areas: Tensor | None

    def all_rates(self) -> Tensor:
        """The eigenvalues of J = A + U·H·V. The parts may have further axes in front."""
        decay, drive, read = self.laws
        if self.areas is not None:
            roots = self.areas.sqrt()[..., None, None]
            drive, read = drive * roots, read / roots
        driven = torch.einsum("...cnq,...cqdk->...cndk", drive, self.coupling)
        whole = torch.einsum("...cndk,...dkm->...cndm", driven, read)
        whole.diagonal(dim1=-4, dim2=-2).add_(decay.movedim(-3, -1))
        matrix = whole.flatten(-2).flatten(-3, -2)
        if self.areas is None:
            return torch.linalg.eigvals(matrix)
        return torch.linalg.eigvalsh((matrix + matrix.mT) / 2)

    def resolvent(self, shift: complex) -> Callable[[Tensor], Tensor]:
        """v ↦ (shift - J)⁻¹·v on shape (cells, n), by Woodbury's identity; real if both are."""
        decay, drive, read = self.laws
        eye = torch.eye(decay.shape[-1], dtype=decay.dtype)
        alone = torch.linalg.inv((shift if shift.imag else shift.real) * eye - decay)
        answers, read = alone @ drive.to(alone), read.to(alone)
        coupling = self.coupling.flatten(2).contiguous()
        gains = (-read @ answers @ coupling.to(alone)).flatten(0, 1)
        gains.diagonal().add_(1)
        factors, coupling = torch.linalg.lu_factor(gains), coupling.flatten(0, 1)

        def solve(v: Tensor) -> Tensor:
            if v.is_complex() and not shift.imag:
                return torch.complex(solve(v.real), solve(v.imag))
            v = (alone * v[:, None]).sum(dim=2)
            moments = torch.linalg.lu_solve(*factors, (read * v[:, None]).sum(dim=2).view(-1, 1))
            forces = coupling @ moments[:, 0].view(coupling.dtype).view(len(moments), -1)
            return v + (answers * forces.view(v.dtype).view(len(v), 1, -1)).sum(dim=2)

        return solve

    def rightmost(self, count: int) -> Tensor:
        """At least ``count`` eigenvalues of J, and all that grow, by Arnoldi's method.

        It runs on a rational function of J that is close to exp((J - centre)/reach). The nearest
        eigenvalues to a real shift would miss an oscillation behind the laws' own many rates, so
        that serves only if there can be none.
        """
        decay, drive, read = self.laws
        shape, size = decay.shape[:2], decay.shape[:2].numel()
        centre = float(torch.linalg.eigvals(decay).real.max())
        # V·U·H is how the moments first answer themselves, which bounds growth and frequency.
        prompt = (read @ drive @ self.coupling.flatten(2)).flatten(0, 1)
        span = torch.linalg.qr(prompt @ (prompt @ _noise(len(prompt), 32))).Q
        bounds = torch.linalg.eigvals(span.T @ prompt @ span)
        reach = max(2 * float(bounds.imag.max()), float(bounds.real.max()), -centre / 10, NEUTRAL)
        pole, residue = (_POLE, _RESIDUE) if self.areas is None else (abs(_POLE), 1)
        solve = self.resolvent(shift := centre + reach * pole)

        def propagate(v: Array) -> Array:
            return (reach * residue * solve(torch.from_numpy(v).view(shape)).numpy()).real

        operator, start = LinearOperator((size, size), propagate, dtype=float), _noise(size).numpy()
        while True:
            try:
                vectors = eigs(operator, count, v0=start, ncv=2 * count + 40, tol=1e-11)[1]
            except ArpackError as error:
                raise EngineLimitError(
                    "The leading growth rates lie too close to tell apart.", "Use fewer blocks."
                ) from error
            modes = torch.from_numpy(vectors).T.reshape(-1, *shape)
            rates = torch.stack([shift - 1 / (v.conj() * solve(v)).sum() for v in modes])
            if rates.real.min() < NEUTRAL or 4 * count + 40 > size:
                return rates
            count *= 2


class Rates(NamedTuple):
    """Complex rates by falling real part, with each one's place in `KINDS` and its system."""

    values: Array
    kinds: Array
    systems: Array


class Spectrum:
    """The rates of a ``state``: at least the first ``count`` of each kind, and all that grow."""

    def __init__(self, state: State, count: int) -> None:
        self.state, self.count = state, count

    @cached_property
    def rates(self) -> Rates:
        """The true growth rates."""
        scaled = self._rates(self._laws)
        return scaled._replace(values=scaled.values * self.state.unit)

    @cached_property
    def signs(self) -> Array:
        """Complex numbers whose real parts have the signs of the rates, and are 0 with them."""
        laws = self.state.static_laws
        return self.rates.values / self.state.unit if laws is None else self._rates(laws).values

    @property
    def unstable(self) -> int:
        """How many modes grow."""
        return int((self.signs.real > NEUTRAL).sum())

    def leading(self) -> Rates:
        """The first rates, without those that repeat one of their kind or are its conjugate."""
        values, kinds, systems = self.rates
        kept: list[int] = []
        for k in np.flatnonzero(values.imag >= 0).tolist():
            if len(kept) == self.count:
                break
            rounding = NEUTRAL * max(self.state.unit, abs(values[k]))
            alike = np.abs(values[kept] - values[k]) <= rounding
            if not (alike & (kinds[kept] == kinds[k])).any():
                kept.append(k)
        return Rates(values[kept], kinds[kept], systems[kept])

    def gaps(self, other: "Spectrum") -> Array:
        """How far each of the `leading` rates is from the nearest of its kind in ``other``."""
        ours, theirs = self.leading(), other.rates
        distances = np.abs(ours.values[:, None] - theirs.values)
        gaps = distances.min(axis=1, where=ours.kinds[:, None] == theirs.kinds, initial=np.inf)
        gaps[0] = max(gaps[0], abs(ours.values[0].real - theirs.values[0].real))
        return gaps

    def worst(self, errors: Array) -> float:
        """The largest error of a `leading` rate, relative to that where it is above 1."""
        return float((errors / np.abs(self.leading().values).clip(1)).max())

    def mode(self, rate: complex, kind: int, which: int) -> Array:
        """δΓ on the cells of one system, by inverse iteration. It is 0 if the means do not move."""
        system = self._system(self._laws, kind, which)
        rate /= self.state.unit
        solve = system.resolvent(rate + 1e-9 * (1 + abs(rate)))
        read, v = system.laws.read[:, 0], _noise(*system.laws.decay.shape[:2])
        for _ in range(3):
            v = solve(v / v.norm())
        gamma = (read * v).sum(dim=1)
        return (gamma * (gamma.norm() > 1e-8 * read.norm() * v.norm())).numpy()

    @cached_property
    def _laws(self) -> Laws:
        """The laws in the state's own unit of time."""
        (decay, drive, read), unit = self.state.laws, self.state.unit
        return Laws(decay / unit, drive / unit, read)

    def _rates(self, laws: Laws) -> Rates:
        rates, places = list[Tensor](), []
        most = _MOST_DENSE * (1 + self.state.is_reversible)
        for kind, (cells, *_) in enumerate(self._systems):
            if cells.shape[1] == 1 or cells.shape[1] * laws.decay.shape[1] <= most:
                found = list(self._system(laws, kind, slice(None)).all_rates())
            else:
                found = _leading(
                    [self._system(laws, kind, k) for k in range(len(cells))], self.count + 3
                )
            rates += found
            places += [(kind, k) for k in range(len(found))]
        values = torch.cat(rates).numpy().astype(complex)
        values.imag[np.abs(values.imag) < NEUTRAL] = 0
        order = np.argsort(-values.real, kind="stable")
        return Rates(values[order], *np.repeat(places, list(map(len, rates)), axis=0)[order].T)

    def _system(self, laws: Laws, kind: int, which: int | slice) -> System:
        cells, coupling, areas = (part[which] for part in self._systems[kind])
        own = Laws(*(part[cells] for part in laws))
        return System(own, coupling, areas if self.state.is_reversible else None)

    @cached_property
    def _systems(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each kind: the cells of each system, its H, and the cells' weights in it."""
        state, cells = self.state, self.state.cells
        each, areas = torch.arange(cells.count), torch.tensor(cells.areas)
        systems = [(each[None], state.coupling[None], areas[None])]
        parts, parent = split_blocks(cells, cells.widths / 2, cells.widths / 2)
        # Systems do not feel one another, so one perturbation can probe them all.
        sign = np.tile([1.0, -1.0], cells.size)
        rows = sign[:, None] * np.eye(cells.size).repeat(2, axis=1)[:, None]
        patterns = parts.pack(np.concatenate([rows + rows.swapaxes(1, 2), [np.outer(sign, sign)]]))
        try:
            answers = state.answers(
                torch.from_numpy(patterns), classes_on(state.problem, parts), parent
            )
        except CallError:  # A function that works at one size only has no parts to be split into.
            return systems
        answers = answers[parts.index].unflatten(1, (-1, 2)).unflatten(0, (-1, 2))
        odd = (answers[:, 0] - answers[:, 1]) / 2
        in_one, in_both = (odd[:, :, 0] + odd[:, :, 1]) / 2, (odd[:, :, 0] - odd[:, :, 1]) / 2
        widths = torch.tensor(cells.widths).expand(cells.size, -1)
        return [
            *systems,
            (torch.from_numpy(cells.index), in_one[:, :, :, :-1], widths),
            (each[:, None], in_both[cells.upper][:, None, :, -1:], areas[:, None]),
        ]


def _leading(systems: list[System], count: int) -> list[Tensor]:
    """The rates of each system, with ``count`` only of those that can hold the first so many."""
    if len(systems) <= count:
        return [system.rightmost(count) for system in systems]
    found = [system.rightmost(1) for system in systems]
    tops = np.array([float(rates.real.max()) for rates in found])
    for k in np.unique(np.round(tops / NEUTRAL), return_index=True)[1][-count:]:
        found[k] = systems[k].rightmost(count)
    return found


def _noise(*shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape))
