"""Making torch behave the same whatever the caller has switched on, and on any device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from graphon_mv import parameters


@contextmanager
def plain_torch() -> Iterator[None]:
    """Suspend a caller's default device and autocast. It decorates the public entry points.

    Inside, a tensor made without ``device=`` is on the CPU, and products keep their dtype.
    Parameters count by their present values, unless the caller has asked for more.
    """
    with parameters.read_by(parameters.PRESENT, unless_set=True), ExitStack() as stack:
        if not torch.empty(0).is_cpu:  # The context slows every operation, so only if needed.
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, unless ``device`` is Apple's, which has none."""
    return torch.float32 if device.type == "mps" else torch.float64


def in_float64(tensor: Tensor) -> Tensor:
    """``tensor`` in float64, on its own device if that has the dtype and otherwise on the CPU."""
    stays = tensor.is_cpu or widest_dtype(tensor.device) == torch.float64
    return (tensor if stays else tensor.cpu()).double()
