"""The limit as a tensor that autograd follows, by the adjoint of the engine's own steps."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.limit.calls.arguments import FINE_TOLERANCE, Call
from graphon_mv.limit.calls.driver import Engine, run
from graphon_mv.limit.calls.engines import FOKKER_PLANCK
from graphon_mv.limit.deterministic.kinks import Kinks
from graphon_mv.limit.labels.grids import needs_equal_cells, reads_labels
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.problem import DEFAULT_RESOLUTION, Problem
from graphon_mv.response.adjoint import pull_back
from graphon_mv.response.readers import Finder, LeafReader
from graphon_mv.response.replay import Replay
from graphon_mv.response.start import followed_atoms, graphon_of
from graphon_mv.response.tape import Tape, Tapes, require_evolution
from graphon_mv.tensors import plain_torch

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
    vars(gamma).update(attrs=limit.attrs, widths=limit.widths)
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
        if self.parameters:
            self._refuse_changes_of_kind()

    def gradients(self, weights: Tensor) -> list[Tensor]:
        """The gradient of Σ ``weights``·Γ in each parameter."""
        cells, size, share = self._field.cells, weights.shape[-1], self._call.request.tolerance
        # Where the engine has a rule of its own for the labels, the result is on its tracers.
        index = torch.from_numpy(cells.index[-size:, -size:].ravel())
        packed = weights.new_zeros(len(weights), cells.count)
        packed.index_add_(1, index, weights.flatten(1))
        if not (natural := float(weights.abs().sum()) * self._call.problem.width) < np.inf:
            return [torch.full_like(each, torch.nan) for each in self.parameters]
        reader, gamma = (
            LeafReader(self.parameters),
            torch.tensor(self._tapes.solution.fields["gamma"]),
        )
        floors = [_SMALL * natural / max(1, float(p.detach().abs().max())) for p in reader.leaves]

        def gap(coarse: _Gradients, fine: _Gradients) -> float:
            moved, missed = (float(fine.gamma.dist(g, np.inf)) for g in (coarse.gamma, gamma))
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

        answer = partial(self._pull_back, packed, reader)
        runs = self._tapes.refined(answer, gap, share ** (2 / 3))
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
        with parameters.read_by(LeafReader(self._finder.found())):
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

    def _refuse_changes_of_kind(self) -> None:
        """Refuse a parameter whose least change would call for other elements or other cells."""
        reader, rng, field = LeafReader(self.parameters), np.random.default_rng(0), self._field
        for leaf in reader.leaves:
            nudge = torch.from_numpy(np.array(rng.uniform(1e-3, 1e-2, leaf.shape))).to(leaf)
            leaf.data = leaf.data + nudge * (1 + leaf.data.abs())
        problem, jumps = field.problem, self._tapes.classes.kinks.jumps
        is_coarse = self._call.resolution is None and field.cells.size < DEFAULT_RESOLUTION
        with parameters.read_by(reader), torch.no_grad():
            moved = Kinks(problem, field.entrywise).jumps if len(jumps) else jumps
            needs_labels = is_coarse and reads_labels(problem, self._call.request)
        if moved.shape != jumps.shape or (np.abs(moved - jumps) > 1e-8 * problem.width).any():
            raise ValueError(
                "A tensor that requires grad moves the kink of an entrywise term, so its gradient "
                "would be wrong. Round the kink off, or detach that tensor."
            )
        if needs_labels:
            raise ValueError(
                "A tensor that requires grad switches off a term that tells the labels within a "
                "block apart, so its gradient needs finer cells. Pass resolution."
            )

    @torch.enable_grad()
    def _pull_back(self, weights: Tensor, reader: LeafReader, tape: Tape) -> _Gradients:
        # A custom autograd function gets the parameter itself, unseen, and not its leaf.
        inputs, count = [*reader.leaves, *self.parameters], len(self.parameters)
        with parameters.read_by(reader):
            replay = Replay(self._tapes.classes, tape, self._followed_widths())
            found, gamma = pull_back(replay, self._call.request.times, weights, inputs)
        return _Gradients(list(map(torch.add, found[:count], found[count:])), gamma)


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
