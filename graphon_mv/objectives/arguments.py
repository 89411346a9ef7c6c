"""What goes into R(W) and R.derivative(W), and what may come out."""

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks, parameters
from graphon_mv.errors import UndefinedError
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import are_equal, symmetric_matrix
from graphon_mv.graphons.tables import own_cells, widths_of
from graphon_mv.tensors import in_float64


def as_tensors(graphon: GraphonLike) -> tuple[Tensor, Tensor | None]:
    """Symmetric float64 values of shape (..., m, m), and the widths unless they are equal."""
    if isinstance(graphon, Tensor) and graphon.ndim >= 2 and not graphon.is_complex():
        return _symmetric(in_float64(graphon.to_dense())), None
    if getattr(graphon, "ndim", 0) > 2:
        if getattr(graphon, "dims", None) and {"x", "y"} <= set(graphon.dims):
            graphon = own_cells(graphon).transpose(..., "x", "y")
        values = _symmetric(torch.from_numpy(checks.real_array("graphon", graphon)))
        widths = widths_of(graphon)
    else:
        step = as_step_graphon(graphon)
        if step.sources and parameters.reader().follows and torch.is_grad_enabled():
            values, shares = step.tensors()
            return values, None if step.has_equal_blocks and not shares.requires_grad else shares
        values, widths = torch.from_numpy(step.values.copy()), step.widths
    return values, None if widths is None or are_equal(widths) else values.new_tensor(widths)


def require_defined(result: Tensor, objective: object, matrix: Tensor) -> Tensor:
    """Refuse a result with a NaN in it."""
    if not torch.equal(result, result):
        lowest, highest = matrix.detach().aminmax()
        raise UndefinedError(
            f"{objective} or its derivative is undefined at this graphon, whose values run from "
            f"{lowest:g} to {highest:g}.",
            "Keep them where each term is defined, such as [0, 1] for the entropy.",
        )
    return result


def _symmetric(matrices: Tensor) -> Tensor:
    if matrices.shape[-1] != matrices.shape[-2] or not matrices.numel():
        raise ValueError(f"graphon must hold square matrices, got shape {tuple(matrices.shape)}.")
    plain = matrices.detach()
    if not (torch.equal(plain, plain.mT) and np.isfinite(plain.sum().item())):
        for at in np.ndindex(plain.shape[:-2]):
            symmetric_matrix(f"graphon{list(at) if at else ''}", plain[at])
    elif not matrices.requires_grad:
        return matrices
    return (matrices + matrices.mT) / 2  # This also makes autograd's gradient symmetric.
