"""Legs by the compiled `adjoint_loop`. They agree with those that autograd follows to rounding."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck import etdrk4
from graphon_mv.limit.fokker_planck.equation import Equation
from graphon_mv.limit.fokker_planck.step_loop import sparse_rates
from graphon_mv.limit.fokker_planck.tiles import LANES, aligned, from_tiles, product, to_tiles
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for
from graphon_mv.native.twins import job_of
from graphon_mv.objectives.entrywise import Entrywise
from graphon_mv.objectives.motifs import plan
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.objective import Objective, Power, Product, Scaled, Sum
from graphon_mv.response.adjoint_loop import SLOTS, STAGES, Adjoints, Cycles, Trail, stages
from graphon_mv.response.legs import by_autograd

_TERMS = np.eye(1 + STAGES)
#: For each sum of `etdrk4.TABLEAU`, the weights of Y₀ and K₀ to K₃. What is kept is K₁ + K₂.
_BUTCHER = np.array(
    [
        np.stack([_TERMS[0], _TERMS[1], _TERMS[2] + _TERMS[3], _TERMS[1 + i]], axis=1) @ row
        for i, row in enumerate(etdrk4.TABLEAU[:STAGES])
    ]
)
#: The width that a tracer is given, and the length of the complex step. Neither shows in float64.
_THIN, _STEP = 1e-20, 1e-80
_NO_ROWS = Adjoints(np.empty((0, 0, 0)), np.empty((0, 0, 0)), np.empty((0, 0, 0, 0)))


class CompiledSteps:
    """What the legs of one replay share, for ``steps`` of at most ``size`` numbers in a cell."""

    def __init__(self, classes: CellClasses, steps: int, size: int) -> None:
        field, cells, count = classes.field, classes.cells, classes.count
        terms = list(field.drift.potential.walk())
        self.classes, self.tiles = classes, -(-count // LANES)
        self.is_polynomial = field.is_separable and all(map(_is_polynomial, terms))
        if self.is_polynomial:
            cells = Cells(np.where(cells.widths, cells.widths, _THIN))
        #: The same forces, in which autograd follows nothing.
        self.field = MeanField(field.problem, cells, probe=False)
        like = torch.zeros(len(field.features), count, dtype=torch.float64)
        self.has_parameters = self.is_polynomial and field.unbuffered_partials(like).requires_grad
        fits = self.is_polynomial and cells.size <= LANES and len(like) == 1
        derivative = self.field.kernel_derivative(like) if fits else None
        polynomial = derivative.polynomial if derivative else None
        #: Whether the loop finds the forces too, so that one call takes a whole leg.
        self.is_whole = polynomial is not None
        cycles = Cycles(
            np.empty(0) if polynomial is None else polynomial,
            cells.widths.copy(),
            cells.areas,
            cells.index,
            torch.zeros(2, 2, cells.size, LANES, dtype=torch.float64).numpy(),
        )
        self.matrices = cache(_matrices)
        self._fixed = aligned(self.tiles, SLOTS, size * LANES), cycles
        # As measured on one core: what autograd adds to all steps. A loop's loss is at most 0.1.
        self._loss = steps * (1.2e-3 + 1e-7 * count * size)
        threads, parts = threads_for(count * size // 8), 1 if self.is_whole else self.tiles
        self._loop = Loop(stages, (product, product), threads, parts, loss=min(self._loss, 0.1))

    def is_compiled(self) -> bool:
        """Whether the loop can run. It is compiled once that would pay."""
        one, two, three, four = (np.empty((0,) * axes) for axes in (1, 2, 3, 4))
        nothing = Trail(one, four, two, (0.0, 0.0), four, one, three, three, three)
        with job_of(self._loss / 0.1):
            return self._loop.attempt(0, 0, nothing, _NO_ROWS, *self._fixed) is not None

    def run(self, first: int, stop: int, trail: Trail, adjoints: Adjoints = _NO_ROWS) -> None:
        """`stages`."""
        self._loop(first, stop, trail, adjoints, *self._fixed)

    @torch.no_grad()
    def in_gamma(self, moments: Array, weights: Array) -> Array:
        """The derivative of Σ ``weights``·DₖF in Γ, for each row, if the objective is a polynomial.

        The Hessian F″ is symmetric once cells are weighted by area, so its transpose acts as it
        does. That is the imaginary part of DF(Γ + i·δΓ), with no difference to lose digits in.
        """
        areas, moved = self.field.cells.areas, np.empty(weights.shape, complex)
        moved.real, moved.imag = moments[:, None], weights * (_STEP / areas)
        return self.field.partials(torch.from_numpy(moved)).numpy()[0].imag * (areas / _STEP)


class CompiledLeg:
    """Steps of the given ``lengths``. ``diffusions`` holds the D of each of their stages."""

    @torch.no_grad()
    def __init__(
        self,
        shared: CompiledSteps,
        equation: Equation,
        start: Tensor,
        lengths: Array,
        diffusions: Tensor,
    ) -> None:
        self.start, self._shared, self._diffusions = start, shared, diffusions
        (decay, rates, to_moments), box = shared.matrices(equation), shared.field.problem.box
        (count, size), total = start.shape, STAGES * len(lengths)
        levels = diffusions.detach().numpy()
        exact = levels[:, 1:2]
        phis = etdrk4.phi_table(-exact * decay, lengths[:, None])
        self._trail = trail = Trail(
            decay,
            rates,
            to_moments,
            box,
            np.einsum("itf,fsk->sikt", _BUTCHER, phis).copy(),
            (levels - exact).ravel(),
            np.empty((total + 1, len(to_moments), count)),
            np.empty((total, len(to_moments), count)),
            aligned(len(lengths) + 1, shared.tiles, size * LANES),
        )
        tiles = trail.states.reshape(-1, shared.tiles, size, LANES)
        to_tiles(start, tiles[0])
        trail.moments[0] = (start @ equation.transport.moments).T
        trail.moments[0, 0].clip(*box, out=trail.moments[0, 0])
        if shared.is_whole:
            shared.run(0, total, trail)
        else:
            for index, moments in enumerate(torch.from_numpy(trail.moments[:-1])):
                trail.partials[index] = shared.field.partials(moments).numpy()
                shared.run(index, index + 1, trail)
        self.end = from_tiles(tiles[-1], count)

    def pull_back(self, u: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        shared, trail, (rows, count, size) = self._shared, self._trail, u.shape
        total, features, _ = trail.partials.shape
        adjoints = Adjoints(
            aligned(rows * shared.tiles, STAGES, size * LANES),
            np.zeros((features, rows, count)),
            np.empty((total, features + 1, rows, count)),
        )
        last = adjoints.sums.reshape(rows, shared.tiles, STAGES, size, LANES)[:, :, -1]
        to_tiles(u, last)
        found, parts = torch.from_numpy(adjoints.partials).movedim(2, 0), []
        if shared.is_whole:
            shared.run(0, total, trail, adjoints)
        for index in () if shared.is_whole else reversed(range(total)):
            shared.run(index, index + 1, trail, adjoints)
            if shared.is_polynomial:
                in_partials = adjoints.partials[index, :-1]
                adjoints.moments[0] = shared.in_gamma(trail.moments[index], in_partials)
            else:
                moments = torch.from_numpy(trail.moments[index]).requires_grad_()
                partials = shared.classes.partials(moments)
                own, *others = by_autograd([partials], [moments, *inputs], [found[:, index, :-1]])
                adjoints.moments[:] = own.numpy().swapaxes(0, 1)
                parts.append(others)
        outputs = [self._diffusions]
        weights = [found[:, :, -1].sum(dim=2).view(rows, -1, STAGES)]
        if shared.has_parameters:  # One call serves all stages.
            moments = torch.from_numpy(trail.moments[:-1].swapaxes(0, 1))
            outputs.append(shared.classes.field.unbuffered_partials(moments))
            weights.append(found[:, :, :-1].swapaxes(1, 2))
        parts.append(by_autograd(outputs, inputs, weights))
        u = from_tiles(last, count)
        u += torch.from_numpy(trail.to_moments.T @ adjoints.moments.swapaxes(0, 1)).mT
        return [u, *(sum(each[1:], each[0]) for each in zip(*parts, strict=True))]


def _matrices(equation: Equation) -> tuple[Array, Array, Array]:
    transposed = sparse_rates(equation)
    both = np.array([transposed.swapaxes(1, 2), transposed], order="C")
    return equation.decay.numpy(), both, equation.transport.moments.numpy().T.copy()


def _is_polynomial(term: Objective) -> bool:
    """Whether it takes only sums and products of matrices, which may then be complex."""
    if isinstance(term, HomDensity):
        return not plan.density(term.edges)[1]
    is_square = isinstance(term, Power) and term.exponent == 2
    return is_square or isinstance(term, Sum | Scaled | Product | Entrywise)
