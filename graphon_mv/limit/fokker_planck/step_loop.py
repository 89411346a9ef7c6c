"""Explicit steps by the compiled `stages`. They agree with `explicit_step` to rounding."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.graphons.cells import norm_from_means
from graphon_mv.limit.fokker_planck import etdrk4, stage_loop
from graphon_mv.limit.fokker_planck.equation import Equation, Point
from graphon_mv.limit.fokker_planck.stage_loop import GAP, KEPT, NEW, STATE, SUM, WEIGH
from graphon_mv.limit.fokker_planck.tiles import LANES, aligned, from_tiles, product, to_tiles
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import threads_for

#: (share of a step, Γ) ↦ D.
Diffusion: TypeAlias = Callable[[float, Tensor], Tensor]
#: BLAS was measured to be faster on longer rows.
LONGEST_ROW = 200
#: An entry of a matrix that is smaller than this share of the largest is a rounded 0.
_ROUNDING = 1e-15
_NO_MATRIX, _NO_POLYNOMIAL = np.empty((0, 0, 0)), np.empty(0)


class _Tiled(Point):
    """A point whose state and rate stay in the loop's tiles until they are asked for."""

    def __init__(self, tiles: Array, work: stage_loop.Work, diffusion: Tensor, time: float) -> None:
        self.tiles, self._rates = tiles[:, work.slots[SUM]], tiles[:, work.slots[KEPT]]
        self._moments, self._partials = work.moments.copy(), work.partials.copy()
        self.diffusion, self.time, self.values = diffusion, time, None

    @cached_property
    def moments(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._moments)

    @cached_property
    def partials(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._partials)

    @cached_property
    def state(self) -> Tensor:  # type: ignore[override]
        return from_tiles(self.tiles, self._moments.shape[1])

    @cached_property
    def rate(self) -> Tensor:  # type: ignore[override]
        return from_tiles(self._rates, self._moments.shape[1])

    def read(self, matrix: Tensor) -> Tensor:
        return from_tiles(matrix.numpy().T @ self.tiles, self._moments.shape[1]).T


class StepLoop:
    """Steps of ``equation``. A point that it gives must be read before the step after the next.

    ``to_tails`` is that of `Modes`. Each method gives None until compiling would pay, and where
    the classes differ in D.
    """

    #: The points at the two ends of the last step.
    _before: Point | None
    _after: Point | None

    def __init__(self, equation: Equation, to_tails: Tensor) -> None:
        self._classes = classes = equation.classes
        count, size, features = classes.count, len(equation.decay), len(classes.field.features)
        tiles, self._measures = -(-count // LANES), np.ascontiguousarray(classes.measures.T)
        moments = np.empty((features, count))
        self._moments = torch.from_numpy(moments)
        is_direct = count == classes.cells.count
        self._derivative = classes.field.kernel_derivative(self._moments) if is_direct else None
        self._coupling, self._slope = self._couple()
        self._is_whole = bool(len(self._coupling.polynomial))
        # As measured on one core: what torch's calls and passes add to a step.
        loss, threads = 6e-4 + 4e-8 * count * size, threads_for(count * size // 8)
        parts, formulas = 1 if self._is_whole else tiles, (product, product)
        self._loop = Loop(stage_loop.stages, formulas, threads, parts, loss=loss)
        self._tiles = aligned(tiles, 4, size, LANES)
        self._tiles[-1] = 0
        self._work = stage_loop.Work(
            self._tiles.reshape(tiles, 4, -1),
            np.arange(4),
            self._loop.working_space(size * LANES, dtype=torch.float64),
            np.empty((len(etdrk4.TABLEAU), size, 4)),
            moments,
            np.empty((features, count)),
            np.empty((tiles, 4, len(self._measures))),
        )
        self._use(equation, to_tails)

    def step(
        self, now: Point, t: float, h: float, exact: Tensor, diffusion: Diffusion | None
    ) -> tuple[Point, Array] | None:
        """`Equation.step`: the point at t, a step h later, and the sizes of its errors.

        With no ``diffusion``, D is ``exact`` throughout.
        """
        if exact.numel() > 1 or now.diffusion.numel() > 1:
            return None
        if now is self._after:  # The sum and what is kept become the state and its rate.
            self._work.slots[:] = self._work.slots[::-1]
        elif now is not self._before:
            if not self._is_compiled():
                return None
            self._load(now.partials, now.state, now.rate)
        self._before, self._after = now, None
        point = self._run(0, t, h, exact, now.diffusion, diffusion)
        return (point, norm_from_means(self._work.means.sum(axis=0))) if point else None

    def at(self, t: float, state: Tensor, diffusion: Tensor, partials: Tensor) -> Point | None:
        """`Equation.at`, as the end of a step of length 0. It keeps any constant ``partials``."""
        if diffusion.numel() > 1 or not self._is_compiled():
            return None
        self._load(partials, state)
        return self._run(NEW, t, 0.0, diffusion, diffusion, None)

    def shrink(
        self, now: Point, matrix: Tensor, equation: Equation, to_tails: Tensor
    ) -> Point | None:
        """Go on with a smaller ``equation``, at the state ``now`` times ``matrix``.

        It must be the last point that the loop gave.
        """
        if now is not self._after or not isinstance(now, _Tiled):
            return None
        self._tiles = self._tiles[:, :, : matrix.shape[1]]
        np.matmul(matrix.numpy().T, now.tiles, out=self._tiles[:, self._work.slots[STATE]])
        self._use(equation, to_tails)
        return self._run(NEW, now.time, 0.0, now.diffusion, now.diffusion, None)

    def _couple(self) -> tuple[stage_loop.Coupling, Array]:
        """How the loop meets the objective, and where it writes the forces that it finds itself."""
        classes, cells, derivative = self._classes, self._classes.cells, self._derivative
        polynomial, gamma, slope = _NO_POLYNOMIAL, _NO_MATRIX, _NO_MATRIX
        if derivative and derivative.polynomial is not None and cells.size <= LANES:
            polynomial, both = derivative.polynomial, aligned(2, 1, cells.size, LANES)
            both[:] = 0
            gamma, slope = both
        elif derivative:
            gamma = derivative.matrices.numpy()
        places = np.array(cells.upper, dtype=np.uint32)
        places = gamma.shape[2] * places + places[::-1]
        given = classes.offset.numpy(), *classes.problem.box, polynomial, cells.widths.copy()
        return stage_loop.Coupling(gamma, places, *given), slope

    def _use(self, equation: Equation, to_tails: Tensor) -> None:
        self.equation = equation
        matrices = stage_loop.Matrices(
            equation.decay.numpy(),
            sparse_rates(equation),
            equation.transport.moments.numpy().T.copy(),
            to_tails.numpy().T.copy().reshape(2, -1, len(to_tails)),
            equation.error_weights.numpy(),
            self._measures,
        )
        self._fixed = matrices, self._work, self._coupling
        self._before = self._after = None

    def _is_compiled(self) -> bool:
        nothing = (0, 0, 0), 0.0, 0.0, 0.0, _NO_MATRIX, 0.0
        return self._loop.attempt(*nothing, *self._fixed) is not None

    def _run(
        self,
        first: int,
        t: float,
        h: float,
        exact: Tensor,
        last: Tensor,
        diffusion: Diffusion | None,
    ) -> Point | None:
        """The rows of the tableau from ``first`` on, from a state whose D is ``last``."""
        taken, slope = exact.item(), self._slope
        constant = self._coupling.polynomial.item(0) if self._is_whole else 0.0

        def run(start: int, stop: int) -> None:
            self._loop((first, start, stop), h, taken, last.item(), slope, constant, *self._fixed)

        if self._is_whole and diffusion is None:
            run(WEIGH, GAP + 1)
        else:
            run(WEIGH, first)
            run(first, first + 1)
            for row in range(first + 1, GAP + 1):
                if diffusion:
                    last = diffusion(etdrk4.SHARES[row - 1], self._moments[0])
                    if last.numel() > 1:
                        return None
                if not self._derivative:
                    self._work.partials[:] = self._classes.partials(self._moments).numpy()
                elif not self._is_whole:
                    upper, constant = self._derivative.of_matrices()
                    slope = upper.numpy()
                run(row, row + 1)
        self._after = _Tiled(self._tiles, self._work, last, t)
        return self._after

    def _load(self, partials: Tensor, *terms: Tensor) -> None:
        self._work.partials[:] = partials.numpy()
        for slot, term in zip(self._work.slots, terms, strict=False):
            to_tiles(term, self._tiles[:, slot])


def sparse_rates(equation: Equation) -> Array:
    """`Transport.rates`, each transposed, with the zeros exact so that a loop skips them."""
    rates = np.array([rate.numpy().T for rate in equation.transport.rates], order="C")
    sizes = np.abs(rates)
    rates[sizes < _ROUNDING * sizes.max(axis=(1, 2), keepdims=True)] = 0
    return rates
