"""The symmetric products of a step on large matrices, each computed by half into its own buffer."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from graphon_mv.objectives.evaluation import Entries, Kernels, Node, Vertices
from graphon_mv.objectives.motifs.nodes import Chain

if TYPE_CHECKING:
    from graphon_mv.native.syrk import UpperProduct

#: `UpperProduct` beats torch from rows of this many bytes, and from this many in all × size.
_ROW, _WORK = 320, 2**24


def worth_halving(like: Tensor) -> bool:
    """Whether half a product beats torch's whole one, for matrices ``like`` these."""
    size = like.size(1)
    is_large = size * like.itemsize >= _ROW and like.nbytes * size >= _WORK
    return like.is_cpu and is_large and not like.is_complex()


class ProductBuffers(dict[Node | None, "UpperProduct"]):
    """Where each symmetric product goes, from step to step. None stands for ``out`` itself."""

    def __init__(self, out: Tensor) -> None:
        self._out = out

    def __missing__(self, node: Node | None) -> "UpperProduct":
        from graphon_mv.native.syrk import UpperProduct  # It loads numba and BLAS.

        whole = node is not None
        self[node] = UpperProduct(torch.empty_like(self._out) if whole else self._out, whole)
        return self[node]


class BufferedKernels(Kernels):
    """Kernels whose symmetric products last until the next step, and take no gradients."""

    def __init__(
        self, entries: Entries, vertices: Vertices | None, buffers: ProductBuffers
    ) -> None:
        super().__init__(entries, None, vertices)
        self._buffers = buffers

    def __getitem__(self, node: Node) -> Tensor:
        if isinstance(node, Chain) and node.T is node and node not in self:
            product = self._buffers[node]
            product.add(*node.rows(self), 0, 1.0)
            self._products[node] = product.out
        return super().__getitem__(node)
