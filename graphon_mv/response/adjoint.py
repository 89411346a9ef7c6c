"""The gradient of a weighted sum of Γ in any tensors, from one pass back through a tape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.checks import Array
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.response.legs import by_autograd
from graphon_mv.response.replay import Replay
from graphon_mv.response.start import at_atoms, followed_atoms


def pull_back(
    replay: Replay, times: Array, weights: Tensor, inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """The gradients of Σ ``weights``·Γ in ``inputs``, and Γ, which has shape (time, cells) too."""
    tape, gamma = replay.tape, torch.empty_like(weights)
    saved = {tape.times.index(t): j for j, t in enumerate(times)}
    totals = [torch.zeros_like(each) for each in inputs]

    def observed(u: Tensor, state: Tensor, k: int) -> Tensor:
        if k not in saved:
            return u
        to_gamma = replay.to_mean_of(IDENTITY, k).detach()
        gamma[saved[k]] = state @ to_gamma
        return torch.addcmul(u.mT, to_gamma[:, None], weights[saved[k]]).mT

    def add(parts: Sequence[Tensor]) -> None:
        for total, part in zip(totals, parts, strict=True):
            total += part[0]

    u = weights.new_zeros(1, 1, 1)
    for piece in replay.backwards(saved):
        u, *parts = piece.pull_back(observed(u, piece.end, piece.last), inputs)
        add(parts)
    u = observed(u, tape.start, 0)[0]
    basis, box = replay.basis(0), replay.problem.box
    x, masses = followed_atoms(replay.classes.field, basis.modes, tape.accuracy)
    if parameters.held_by([x, masses]):
        value, slope = (at_atoms(u, basis, box, x, order) for order in (0, 1))
        total = (masses * (value + slope * (x - x.detach()))).sum()
        add(by_autograd([total], inputs, [total.new_ones(1)]))
    return totals, gamma
