"""A ready multilayer perceptron in the mean-field scaling."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.box import finite_box
from graphon_mv.checks import Array
from graphon_mv.graphons.functions import function_name
from graphon_mv.nn.kinds import Edges, Neurons, Shared
from graphon_mv.nn.network import Network, thinned
from graphon_mv.nn.results import parameters
from graphon_mv.nn.tables import Inputs, Targets
from graphon_mv.tensors import plain_torch

# These were chosen on eight data sets, to learn by t = 10 and to be stable with steps of 0.05.
#: A label has a coordinate for each of so many principal components, and one for the bias.
#: With fewer, the limit needs fewer labels; with more, many classes are told apart sooner.
_COMPONENTS = {"regression": 3, "classification": 5}
#: They are taken from at most this many rows, which bounds the cost.
_MOST_ROWS = 2000
#: The factor on each mean over a layer, for a box of half-width 1; and on the last one.
_GAIN, _OUTPUT_GAIN = 6.0, {"regression": 2.0, "classification": 8.0}
#: The rates of the first layer, for inputs whose largest variance is 1, and of the kernels.
_FIRST_RATE, _KERNEL_RATE = 4.0, 0.5
#: The share of the box that the kernels' smooth start takes. Independent entries take the rest.
_SMOOTH = 0.7


@plain_torch()
def mlp(
    inputs: Any,
    targets: Any,
    *,
    depth: int = 2,
    task: str | None = None,
    activation: Callable[[Tensor], Tensor] = torch.tanh,
    sigma: float = 0.25,
    box: tuple[float, float] = (-1, 1),
    decay: float = 0,
) -> "MLP":
    """A `Network` for a data set, which learns by about t = 10 with steps of 0.05 or less.

    With ⟨·⟩ the mean over a layer, h¹ = φ(Ux + b₁), hˡ⁺¹ = φ(γ⟨Wˡhˡ⟩ + bₗ₊₁) and f = γ′⟨a·h⟩ + c.
    The loss is the cross-entropy, or half the mean squared error of the standardised targets.

    Parameters
    ----------
    inputs : array, tensor or DataFrame, with a row for each example
        On any scale. A DataFrame's columns may hold text or categories.
    targets : array, tensor, Series or DataFrame
        Numbers, one or several a row; or classes of any kind.
    depth : int
        The number of hidden layers. The kernels between them are ``W1``, ``W2``, ….
    task : {"regression", "classification"}, optional
        By default text, truth values, categories and up to 20 distinct integers are classes.
    activation : callable
        φ, a torch function of each entry.
    sigma, box, decay
        Those of the kernels, as for `Edges`.

    Returns
    -------
    Network
        It also has ``predict(result, inputs)``, ``probabilities(result, inputs)``, ``task`` and
        ``classes``.
    """
    return MLP(Inputs(inputs), Targets(targets, task), depth, activation, sigma, box, decay)


class MLP(Network):
    """The network that `mlp` makes."""

    def __init__(
        self,
        inputs: Inputs,
        targets: Targets,
        depth: int,
        activation: Callable[[Tensor], Tensor],
        sigma: float,
        box: tuple[float, float],
        decay: float,
    ) -> None:
        if len(inputs.values) != len(targets.values):
            raise ValueError(
                f"inputs has {len(inputs.values)} rows, but targets has {len(targets.values)}."
            )
        if not callable(activation) or isinstance(activation, type):
            raise TypeError(
                f"activation must be a function such as torch.tanh, got {checks.brief(activation)}."
            )
        self._inputs, self._targets, self._activation = inputs, targets, activation
        self.task, self.classes = targets.task, targets.classes
        self._depth, self._box = checks.count("depth", depth), finite_box(box)
        self._kernels: dict[str, Any] = {"sigma": sigma, "decay": decay}
        self._checksum = zlib.crc32(targets.given.tobytes(), zlib.crc32(inputs.given.tobytes()))
        count = _COMPONENTS[self.task]
        self._components, self._variance = _principal_components(inputs.values, count)
        dims, data = [count + 1] * self._depth, (inputs.values, targets.values)
        super().__init__(self._init, self._mean_loss, label_dims=dims, data=data)

    def __repr__(self) -> str:
        # A result records this, so that `predict` can refuse one that was scaled by other data.
        return (
            f"mlp(<{self.rows} rows #{self._checksum:08x}>, task={self.task!r}, "
            f"depth={self._depth}, activation={function_name(self._activation)}, box={self._box})"
        )

    def forward(self, p: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """f on standardised rows ``x``: the standardised predictions, or the classes' logits."""
        h, (lo, hi) = self._activation(torch.addmm(p["b1"], x.to(p["U"]), p["U"].T)), self._box
        for k in range(1, self._depth):
            gain, bias = _GAIN / ((hi - lo) / 2), p[f"b{k + 1}"]
            if lo + hi:  # The middle of the box stands for no connection.
                bias = bias - gain * (lo + hi) / 2 * h.mean(1, keepdim=True)
            h = self._activation(torch.add(bias, h @ p[f"W{k}"].T, alpha=gain / h.shape[1]))
        return torch.addmm(p["c"], h, p["a"], alpha=_OUTPUT_GAIN[self.task] / h.shape[1])

    def predict(self, result: Any, inputs: Any, time: float | None = None) -> Array:
        """The targets or the classes of new ``inputs``, at a saved ``time`` or else the last.

        ``result`` is from `train` or `limit`, or is the dict ``p`` that an observer gets.
        """
        outputs = self._outputs(result, inputs, time).numpy()
        if self.classes is not None:
            return self.classes[outputs.argmax(axis=1)]
        return self._targets.standardised.undone(outputs).reshape(-1, *self._targets.shape)

    def probabilities(self, result: Any, inputs: Any, time: float | None = None) -> Array:
        """As `predict`, but the chance of each of ``classes``, of shape (rows, classes)."""
        if self.classes is None:
            raise ValueError("A regression has no probabilities. Use predict.")
        return self._outputs(result, inputs, time).softmax(dim=1).numpy()

    @plain_torch()
    def _outputs(self, result: Any, inputs: Any, time: float | None) -> Tensor:
        is_p = isinstance(result, dict)
        p = result if is_p else parameters(result, time)
        if not is_p and result.attrs.get("network") != repr(self):
            raise ValueError(
                f"result is of the network {result.attrs.get('network')}, not of this {self!r}."
            )
        return self.forward(p, torch.from_numpy(self._inputs(inputs))).detach().cpu().double()

    def _init(self, *labels: Tensor) -> dict[str, Any]:
        """Neurons whose labels point the same way are joined, so a signal passes from the start.

        Independent kernels of mean 0 would pass none, and leave the limit on a saddle.
        """
        z, (lo, hi) = [math.sqrt(12) * (u - 0.5) for u in labels], self._box  # Of variance 1.
        count, outputs, half = len(self._components), self._targets.outputs, (hi - lo) / 2
        first = 1.5 * z[0][:, :count] @ self._components / math.sqrt(count)
        p: dict[str, Any] = {
            "U": Neurons(first, rate=_FIRST_RATE / self._variance),
            "b1": Neurons(0.7 * z[0][:, -1]),
        }
        for k in range(1, self._depth):
            overlap = z[k] @ z[k - 1].T / math.sqrt(z[k].shape[1])
            p[f"W{k}"] = Edges(
                (lo + hi) / 2 + half * _SMOOTH * torch.tanh(2 * overlap),
                spread=half * (1 - _SMOOTH),
                rate=_KERNEL_RATE * half**2,
                box=self._box,
                **self._kernels,
            )
            p[f"b{k + 1}"] = Neurons(0.3 * z[k][:, -1])
        # The cross-entropy's curvature falls with the number of classes, and the mean's likewise.
        rate = outputs * (2 if self.classes is None else 0.1)
        last = Neurons(torch.zeros(len(labels[-1]), outputs), rate=rate)
        return p | {"a": last, "c": Shared(torch.zeros(outputs))}

    def _mean_loss(self, p: Mapping[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        if self.classes is None:
            return (self.forward(p, x) - y).square().mean() / 2
        return torch.nn.functional.cross_entropy(self.forward(p, x), y)


def _principal_components(x: Array, count: int) -> tuple[Tensor, float]:
    """The leading directions, scaled to give variance 1 or less, and the largest variance."""
    rows = torch.from_numpy(thinned(x, _MOST_ROWS))
    _, sizes, directions = torch.linalg.svd(rows / math.sqrt(len(rows)), full_matrices=False)
    directions, sizes = directions[:count], sizes[:count, None].clamp_min(1)
    # Their signs are LAPACK's choice, so they are fixed by a direction in general position.
    signs = (directions @ torch.arange(1.0, x.shape[1] + 1).double().sqrt()).sign()
    return directions * signs[:, None] / sizes, float(sizes[0] ** 2)
