"""Refusing a loss that has no limit as the widths grow, or not the one that would be computed."""

import torch
from torch import Tensor

from graphon_mv.nn.kinds import Edges
from graphon_mv.nn.network import Network, Start, clone

#: Changes below this share of the loss or its gradient are rounding: it may compute in float32.
_ROUNDING = 1e-5


def refuse_sums(network: Network) -> None:
    """Refuse a loss that changes when a layer's neurons are cloned, or from call to call."""
    start = network.start([3 + k for k in range(len(network.label_dims))], "random", 0)
    p = _generic(start)
    with torch.no_grad():
        value = float(network.value(p))
        if not abs(float(network.value(p)) - value) <= _ROUNDING * abs(value):
            raise ValueError(
                f"loss gave {value:g} and then something else, or is not finite. It must be a "
                "function of the parameters: turn dropout off, and give minibatches by data=."
            )
        for layer in range(len(start.labels)):
            clones = [1 + (k == layer) for k in range(len(start.labels))]
            cloned = {name: clone(p[name], network.axes[name], clones) for name in p}
            if not abs((other := float(network.value(cloned))) - value) <= _ROUNDING * abs(value):
                raise ValueError(
                    f"loss went from {value:.6g} to {other:.6g} when each neuron of layer {layer} "
                    "was cloned, so it has no limit. Average over each wide axis: divide a product "
                    "of matrices by its inner width, not by its root, and use mean, not sum."
                )


def _generic(start: Start) -> dict[str, Tensor]:
    """Parameters near the start, but in general position: a start at 0 would hide every fault."""
    generator, values = torch.Generator().manual_seed(0), {}
    for name, each in start.trained.items():
        noise = torch.rand(each.start.shape, generator=generator, dtype=torch.float64)
        if isinstance(each, Edges):
            values[name] = each.start.lerp(each.box[0] + noise * (each.box[1] - each.box[0]), 0.5)
        else:
            values[name] = each.start * (0.9 + 0.2 * noise) + 0.3 * noise * (each.start == 0)
    return start.tensors(values)
