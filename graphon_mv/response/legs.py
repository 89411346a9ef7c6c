"""A *leg* is some steps of a tape on one basis, run so that derivatives can go back through them.

A derivative u has the shape (rows, cells, modes + 2), with a row for each observed value.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Leg(Protocol):
    """The states before and after the steps, and the way back."""

    start: Tensor
    end: Tensor

    def pull_back(self, u: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """From the derivatives in ``end`` to those in ``start``, and then in each of ``inputs``."""


class FollowedLeg:
    """A leg that autograd has followed."""

    def __init__(self, start: Tensor, end: Tensor) -> None:
        self.start, self.end = start, end

    def pull_back(self, u: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        return by_autograd([self.end], [self.start, *inputs], [u])


def by_autograd(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of Σ ``weights``·``outputs``. They and the weights have rows in front."""
    rows = len(weights[0])
    found: Sequence[Tensor | None] = [None] * len(inputs)
    followed = [(o, w.squeeze(0)) for o, w in zip(outputs, weights, strict=True) if o.requires_grad]
    if followed and inputs:
        outputs, weights = zip(*followed, strict=True)
        # The graph to σ and the equation's matrices serves the next leg too.
        found = torch.autograd.grad(
            outputs,
            inputs,
            weights,
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=rows > 1,
        )
    return [
        (each.new_zeros(()) if part is None else part).expand(rows, *each.shape)
        for each, part in zip(inputs, found, strict=True)
    ]
