"""The gradient of a weighted sum of Γ in any tensors, from one pass back through a tape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.checks import Array
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.response.replay import Replay
from graphon_mv.response.start import at_atoms, followed_atoms

#: Autograd records at most this many steps at once, and this many numbers of their states. It
#: keeps about 20 copies of each, so that is 160 MB.
_MOST_RECORDED, _MOST_NUMBERS = 64, 10**6


def pull_back(
    replay: Replay, times: Array, weights: Tensor, inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """The gradients of Σ ``weights``·Γ in ``inputs``, and Γ, which has shape (time, cells) too."""
    tape, gamma = replay.tape, torch.empty_like(weights)
    saved = {tape.times.index(t): j for j, t in enumerate(times)}
    numbers = len(tape.start) * max(basis.modes for basis in tape.bases)
    length = min(max(_MOST_NUMBERS // numbers, 1), _MOST_RECORDED)
    totals = [torch.zeros_like(each) for each in inputs]

    def terms_at(state: Tensor, k: int) -> list[Tensor]:
        if k not in saved:
            return []
        means = replay.mean_of(IDENTITY, state, k)
        gamma[saved[k]] = means.detach()
        return [means @ weights[saved[k]]]

    def add(terms: list[Tensor], state: Tensor) -> Tensor:
        """Add the terms' gradients to the totals, and give that in ``state``."""
        # The graph to σ and the equation's matrices serves the next stretch too.
        u, *parts = torch.autograd.grad(
            terms, [state, *inputs], retain_graph=True, materialize_grads=True
        )
        for total, part in zip(totals, parts, strict=True):
            total += part
        return u

    def stretch(first: int, start: Tensor, u: Tensor) -> Tensor:
        state, terms = start, [] if first else terms_at(start, 0)
        for k in range(first, min(first + length, replay.steps)):
            state = replay.advance(state, k)
            terms += terms_at(state, k + 1)
        return add([*terms, (u * state).sum()], start)

    u = weights.new_zeros(())
    for first, start in replay.backwards(length):
        u = stretch(first, start, u)
    basis, box = replay.basis(0), replay.problem.box
    x, masses = followed_atoms(replay.classes.field, basis.modes, tape.accuracy)
    if parameters.held_by([x, masses]):
        value, slope = (at_atoms(u, basis, box, x, order) for order in (0, 1))
        add([(masses * (value + slope * (x - x.detach()))).sum()], start)
    return totals, gamma
