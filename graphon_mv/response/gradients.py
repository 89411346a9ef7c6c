"""The limit as a tensor that autograd follows, by the adjoint of the engine's own steps."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.errors import EngineLimitError
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, Call
from graphon_mv.limit.calls.driver import Engine, run
from graphon_mv.limit.calls.engines import FOKKER_PLANCK
from graphon_mv.limit.deterministic.kinks import Kinks
from graphon_mv.limit.labels.grids import needs_equal_cells
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.problem import Problem
from graphon_mv.response.readers import Finder, Twins
from graphon_mv.response.replay import Replay
from graphon_mv.response.start import at_atoms, followed_atoms, graphon_of
from graphon_mv.response.tape import Tape, Tapes, require_evolution
from graphon_mv.tensors import plain_torch

#: Autograd records at most this many steps at once, and this many numbers of their states. It
#: keeps about 20 copies of each, so that is 160 MB.
_MOST_RECORDED, _MOST_NUMBERS = 64, 10**6
#: A gradient that is smaller than this share of its natural size may be a difference of larger
#: terms, as at an optimum. Its error is then measured against that share.
_SMALL = 0.1


@plain_torch()
def differentiable_limit(
    problem: Problem, times: Any, *, resolution: int | None = None, tolerance: float | None = None
) -> Tensor:
    """Γ(t) of `solve_fokker_planck`, with autograd to every tensor in the problem.

    Those are ``sigma``, a coefficient as in ``c * triangle()``, the start's values and widths, and
    any tensor inside a function of yours. One backward pass gives the gradient in all of them.

    Parameters
    ----------
    problem, times, resolution, tolerance
        As in `solve_fokker_planck`. The gradient is refined until its relative error is within
        (tolerance / the box's width)^⅔, which is 10⁻⁴ by default.

    Returns
    -------
    tensor of shape (time, m, m)
        In float64, on the CPU. Its attribute ``widths`` holds those of the m blocks, and ``attrs``
        what the engine reports, such as ``estimated_error``. Each backward pass adds its
        ``gradient_error`` there.

    Examples
    --------
    >>> sigma = torch.tensor(0.25, requires_grad=True)
    >>> problem = Problem(triangle() - edge(), 0.5, sigma=sigma, box=(0, 1))
    >>> triangle()(differentiable_limit(problem, 1)[-1]).backward()
    """
    if parameters.held_by(times):
        raise ValueError("times requires grad, but the saved times are constants. Detach it.")
    call = Call(problem, times, FINE_TOLERANCE, resolution=resolution, tolerance=tolerance)
    require_evolution(call, "differentiable_limit")
    limit = _Limit(call)
    gamma = _Adjoint.apply(limit, *limit.parameters) if limit.parameters else limit.gamma.clone()
    gamma.attrs, gamma.widths = limit.attrs, limit.widths  # type: ignore[attr-defined]
    return gamma


class _Gradients(NamedTuple):
    """What one tape gives."""

    each: list[Tensor]
    #: Γ at the saved times, of shape (time, cells).
    gamma: Tensor


class _Limit:
    """One call: its result, its parameters, and the way back to them."""

    def __init__(self, call: Call) -> None:
        self._call, self._finder = call, Finder()
        engine = Engine(
            "differentiable_limit",
            self._solve,
            FOKKER_PLANCK.bytes_per_cell,
            FOKKER_PLANCK.surrogates,
        )
        with parameters.read_by(self._finder) if torch.is_grad_enabled() else nullcontext():
            result = run(call, engine)
        self.parameters, self.attrs = self._finder.found(), result.attrs
        self.gamma = torch.tensor(result["gamma"].to_numpy())
        with parameters.read_by(parameters.FOLLOWED):
            widths = self._followed_widths()
        self.widths = torch.tensor(result["width"].to_numpy()) if widths is None else widths
        self._refuse_moving_kinks()

    def gradients(self, weights: Tensor) -> list[Tensor]:
        """The gradient of Σ ``weights``·Γ in each parameter."""
        cells, size, share = self._field.cells, weights.shape[-1], self._call.request.tolerance
        # Where the engine has a rule of its own for the labels, the result is on its tracers.
        index = torch.from_numpy(cells.index[-size:, -size:].ravel())
        packed = weights.new_zeros(len(weights), cells.count).index_add(
            1, index, weights.flatten(1)
        )
        if not (natural := float(weights.abs().sum()) * self._call.problem.width) < np.inf:
            return [torch.full_like(each, torch.nan) for each in self.parameters]
        twins, gamma = (
            Twins(self.parameters),
            torch.from_numpy(self._tapes.solution.fields["gamma"]),
        )
        floors = [_SMALL * natural / max(1, float(p.detach().abs().max())) for p in twins.leaves]

        def gap(coarse: _Gradients, fine: _Gradients) -> float:
            moved, missed = ((fine.gamma - other).abs().max() for other in (coarse.gamma, gamma))
            if missed > 100 * max(moved, share * self._call.problem.width):
                raise RuntimeError(
                    "A function of the problem gives other values in backward() than it did in "
                    "differentiable_limit. Keep what it reads unchanged until then."
                )
            gaps = [
                float((new - old).abs().sum() / new.abs().sum().clamp(min=floor + 1e-30))
                for old, new, floor in zip(coarse.each, fine.each, floors, strict=True)
            ]
            return float(np.max(gaps))

        answer = partial(self._pull_back, packed, twins)
        runs = self._tapes.refined(answer, gap, share ** (2 / 3))
        if not runs.converged:
            raise EngineLimitError(
                f"Ever finer runs still differ by {runs.errors[-1]:.2g} of the gradient: the "
                "problem is too rough or too stiff, or passes an unstable state.",
                "Loosen tolerance, or ask for earlier times.",
            )
        self.attrs["gradient_error"] = runs.errors[-1]
        return runs.fine.each

    def _solve(self, field: MeanField, request: Request) -> Solution:
        self._field = field
        if torch.is_grad_enabled():
            self._read_start(request)
        self._tapes = Tapes(field, request)
        return self._tapes.solution

    def _read_start(self, request: Request) -> None:
        """Note the start's parameters, and refuse at once those that these cells would lose."""
        field = self._field
        followed_atoms(field, 1, np.inf)
        with parameters.read_by(Twins(self._finder.found())):
            moves = parameters.held_by(followed_atoms(field, 1, np.inf))
            widths = self._followed_widths()
        if moves and field.start.is_averaged:
            raise ValueError(
                "initial requires grad, but it is averaged over each cell, since it has finer "
                "blocks or jumps along a curve. Give it as a tensor on the cells that you want."
            )
        if widths is not None and (
            self._call.resolution is not None or needs_equal_cells(field.problem, request)
        ):
            raise ValueError(
                "The widths of initial require grad, but resolution, or a function of the matrix "
                "in the problem, needs equal cells. Leave that out, or detach the widths."
            )

    def _followed_widths(self) -> Tensor | None:
        """The start's widths, if they require grad."""
        graphon = graphon_of(self._call.problem.initial)
        if isinstance(graphon, StepGraphon) and (widths := graphon.tensors()[1]).requires_grad:
            return widths
        return None

    def _refuse_moving_kinks(self) -> None:
        """Autograd would miss the push of a jump in an entrywise slope that a parameter moves."""
        jumps, field = self._tapes.classes.kinks.jumps, self._field
        if not len(jumps) or not self.parameters:
            return
        twins, rng = Twins(self.parameters), np.random.default_rng(0)
        for twin in twins.leaves:
            nudge = torch.from_numpy(np.array(rng.uniform(1e-4, 1e-3, twin.shape))).to(twin)
            twin.data = twin.data + nudge * (1 + twin.data.abs())
        with parameters.read_by(twins), torch.no_grad():
            moved = Kinks(field.problem, field.entrywise).jumps
        if len(moved) != len(jumps) or np.abs(moved - jumps).max() > 1e-8 * field.problem.width:
            raise ValueError(
                "A tensor that requires grad moves the kink of an entrywise term, so its gradient "
                "would be wrong. Round the kink off, or detach that tensor."
            )

    @torch.enable_grad()
    def _pull_back(self, weights: Tensor, twins: Twins, tape: Tape) -> _Gradients:
        with parameters.read_by(twins):
            widths = self._followed_widths()
            replay, gamma = Replay(self._tapes.classes, tape, widths), torch.empty_like(weights)
            saved = {tape.times.index(t): j for j, t in enumerate(self._call.request.times)}
            numbers = len(tape.start) * max(basis.modes for basis in tape.bases)
            length = min(max(_MOST_NUMBERS // numbers, 1), _MOST_RECORDED)
            totals, u = [torch.zeros_like(leaf) for leaf in twins.leaves], None

            def read(state: Tensor, k: int) -> Tensor:
                means = replay.mean_of(IDENTITY, state, k)
                gamma[saved[k]] = means.detach()
                return means @ weights[saved[k]]

            def add(terms: list[Tensor], *states: Tensor) -> tuple[Tensor, ...]:
                # A custom autograd function gets the parameter itself, unseen, and not its twin.
                inputs = [*twins.leaves, *self.parameters, *states]
                found = torch.autograd.grad(
                    terms, inputs, retain_graph=True, materialize_grads=True
                )
                for total, part in zip(totals * 2, found, strict=False):
                    total += part
                return found[2 * len(totals) :]

            def stretch(first: int, start: Tensor) -> Tensor:
                state, terms = start, [read(start, 0)] if first == 0 and 0 in saved else []
                for k in range(first, min(first + length, replay.steps)):
                    state = replay.advance(state, k)
                    terms += [read(state, k + 1)] if k + 1 in saved else []
                return add(terms if u is None else [*terms, (u * state).sum()], start)[0]

            for first, start in replay.backwards(length):
                u = stretch(first, start)
            assert u is not None
            x, masses = followed_atoms(self._field, replay.basis(0).modes, tape.accuracy)
            if parameters.held_by([x, masses]):
                box = replay.problem.box
                value, slope = (at_atoms(u, replay.basis(0), box, x, order) for order in (0, 1))
                add([(masses * (value + slope * (x - x.detach()))).sum()])
        return _Gradients(totals, gamma)


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, limit: _Limit, *tensors: Tensor) -> Tensor:
        ctx.limit = limit
        ctx.save_for_backward(*tensors)
        return limit.gamma.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "differentiable_limit has first derivatives only. Leave out create_graph=True."
            )
        _ = ctx.saved_tensors  # This refuses a parameter that was changed in place since.
        with plain_torch():
            return None, *ctx.limit.gradients(weights)
