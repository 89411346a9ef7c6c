"""The forces of an objective that reads Γ alone, by the finite system's plan and buffers."""

import torch
from torch import Tensor

from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.objectives.objective import Objective


class KernelDerivative:
    """`MeanField.partials` for moments ``like`` these, of shape (features, ..., cells).

    Parameters
    ----------
    coupled
        The terms that read Γ.
    constants
        The DₖF of the other features.
    index, upper, widths
        `Cells.index` flattened, `Cells.flat`, and the widths unless they are equal.
    """

    def __init__(
        self,
        coupled: Objective,
        constants: list[float],
        index: Tensor,
        upper: Tensor,
        widths: Tensor | None,
        like: Tensor,
    ) -> None:
        batch, size = (1, *like.shape[1:-1]), round(len(index) ** 0.5)
        self._constants = [torch.full_like(like[:1], constant) for constant in constants]
        self._unpack = index.expand(*batch, -1)
        self._entries = like.new_zeros(self._unpack.shape)
        #: Γ, of shape (runs, size, size). A caller may fill it, and then call `of_matrices`.
        self.matrices = self._entries.view(-1, size, size)
        runs = torch.arange(len(self.matrices), device=like.device).view(*batch, 1)
        self._pack = size**2 * runs + upper
        self._gradient = Gradient(coupled, self.matrices, None, None, widths)
        self.polynomial = self._gradient.polynomial()

    def __call__(self, moments: Tensor) -> Tensor:
        torch.gather(moments[:1], -1, self._unpack, out=self._entries)
        upper, constant = self.of_matrices()
        first = upper.take(self._pack).add_(constant)
        return torch.cat([first, *self._constants]) if self._constants else first

    def of_matrices(self) -> tuple[Tensor, float]:
        """The derivative in Γ: an upper triangle, good until the next call, plus a number."""
        upper, constant, _ = self._gradient(self.matrices)
        assert upper is not None
        return upper, constant
