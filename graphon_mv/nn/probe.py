"""Experiments on a loss: whether it has a limit, the one that we compute, and a smooth one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graphon_mv.errors import RefusalError
from graphon_mv.nn.kinds import Edges
from graphon_mv.nn.network import Network, Start, clone, thinned

#: Changes below this share of the loss or its gradient are rounding: it may compute in float32.
_ROUNDING = 1e-5
#: The probe's noise, as a share of the box's width, and the rows of the data that it reads.
_NOISE, _ROWS = 0.1, 32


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


def refuse_hidden_entrywise_terms(network: Network) -> None:
    """Refuse a loss that sees more of a kernel than its mean Γ.

    Noise is added to the kernels of a cloned network, with mean 0 along each row and column of each
    block. Products with vectors do not feel it at all, and products of kernels ever less as the
    clones grow in number. A function of single entries, such as their square, feels it for ever.
    """
    start = network.start([2] * len(network.label_dims), "random", 0)
    values = {name: value for name, value in _generic(start).items() if name in start.trained}
    data = _some_rows(network)

    def responses(clones: int) -> dict[str, tuple[float, float]]:
        """The RMS change of each kernel's drift, and its part along the noise."""
        generator, times = torch.Generator().manual_seed(clones), [clones] * len(start.labels)
        cloned = start.cloned(times)
        p = cloned.tensors({n: clone(value, network.axes[n], times) for n, value in values.items()})
        noises = {}
        for name, kernel in cloned.edges.items():
            shape = 2, clones, 2, clones, *kernel.start.shape[2:]
            noise = 2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1
            noise -= noise.mean(1, keepdim=True)
            noises[name] = (noise - noise.mean(3, keepdim=True)).view_as(kernel.start)
        noisy = {
            n: (p[n] + noises[n] * (k.box[1] - k.box[0]) * _NOISE) for n, k in cloned.edges.items()
        }
        before, after = (network.gradients(q, cloned.trained, data) for q in (p, p | noisy))
        found = {}
        for name in noises.keys() & before.keys():
            change, scale = after[name] - before[name], cloned.trained[name].scale
            size = float(change.square().mean().sqrt())
            if not size <= _ROUNDING * float(before[name].square().mean().sqrt()) + 1e-13 / scale:
                found[name] = scale * size, scale * float((change * noises[name]).mean())
        return found

    if not responses(4):
        return
    few, some, many = map(responses, (8, 64, 128))
    for name in sorted(few.keys() & some.keys() & many.keys()):
        # Through products of kernels the change falls like 1/√clones, and its part along the noise
        # like 1/clones. The latter also shows a small term beside them, up to its standard error.
        lasting = abs(2 * many[name][1] - some[name][1])
        chance = 6 * some[name][0] / 128 + abs(many[name][1] - some[name][1]) / 4
        if not (many[name][0] < few[name][0] / 2 and lasting < chance):
            raise RefusalError(
                f"loss acts on single entries of {name!r}, as weight decay or tanh({name}) do, so "
                "it sees more than their mean, and this limit would be wrong.",
                "Declare the term, as in Edges(..., decay=0.1) or Edges(..., features={'size': "
                "torch.abs}), and let the loss read p['size'].",
            )


def has_kinks(network: Network) -> bool:
    """Whether the loss's gradient jumps, as with ReLU or an absolute error.

    It is read on two lines: one on which the neurons change their signs, and one that goes downhill
    far enough to pass a fit of the data.
    """
    start = network.start([8] * len(network.label_dims), "random", 0)
    near, data = _generic(start), _some_rows(network)
    slopes = network.gradients(near, start.trained, data)
    sign_changes = {name: -3 * near[name] for name in slopes.keys() - start.edges.keys()}
    downhill = {name: -3 * g / (g.square().mean().sqrt() + 1e-300) for name, g in slopes.items()}

    def gradient(moves: dict[str, Tensor], share: float) -> Tensor:
        p = near | {name: near[name] + share * move for name, move in moves.items()}
        found = network.gradients(p, start.trained, data)
        return torch.cat([start.trained[name].scale * g.ravel() for name, g in found.items()])

    lines = [partial(gradient, moves) for moves in (sign_changes, downhill)]
    return any(_jumps(line, left, 0.25) for line in lines for left in (0, 0.25, 0.5, 0.75))


def _jumps(function: Callable[[float], Tensor], left: float, length: float) -> bool:
    """Halve an interval towards the largest second difference, which only a jump keeps up.

    `singular_points` reads 17 points a round, and each would be a backward pass here.
    """
    three = [function(left + share * length) for share in (0, 0.5, 1)]
    rounding = 10 * _ROUNDING * max(float(value.norm()) for value in three)
    for _ in range(17):
        length /= 2
        five = [three[0], function(left + length / 2), three[1]]
        five += function(left + 1.5 * length), three[2]
        bends = [float((five[k] - 2 * five[k + 1] + five[k + 2]).norm()) for k in (0, 2)]
        if not max(bends) > rounding:
            return False
        left, three = (left, five[:3]) if bends[0] > bends[1] else (left + length, five[2:])
    return True


def _some_rows(network: Network) -> list[Tensor]:
    return [thinned(part, _ROWS) for part in network.data]


def _generic(start: Start) -> dict[str, Tensor]:
    """Parameters near the start, but in general position: a start at 0 would hide every fault."""
    generator, values = torch.Generator().manual_seed(0), {}
    for name, each in start.trained.items():
        noise = torch.rand(each.start.shape, generator=generator, dtype=torch.float64)
        if isinstance(each, Edges):
            # At least a quarter of the box is left on either side.
            (lo, hi), noise = each.box, 0.4 + 0.2 * noise
            values[name] = each.start.lerp(lo + noise * (hi - lo), 0.625)
        else:
            values[name] = each.start * (0.9 + 0.2 * noise) + 0.3 * noise * (each.start == 0)
    return start.tensors(values)
