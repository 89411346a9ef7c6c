"""A wide network: its start as a function of the neurons' labels, and its loss."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.errors import CALL_FAILURES, CallError
from graphon_mv.graphons.functions import function_name
from graphon_mv.nn.kinds import Edges, Parameter
from graphon_mv.nn.labels import draw_labels
from graphon_mv.objectives.user_function import UserFunction
from graphon_mv.tensors import plain_torch

#: For each axis of a tensor, the layer over whose neurons it runs, or None if it is not wide.
Axes = tuple[int | None, ...]
Rows = TypeVar("Rows", Tensor, checks.Array)


class Network:
    """A network in the mean-field scaling, at every width at once.

    Parameters
    ----------
    init : callable
        Takes one tensor of labels for each layer, of shape (width, d) and uniform on [0, 1]^d, and
        returns a dict of `Edges`, `Neurons`, `Shared` and plain tensors, which are frozen. Each
        entry must be a function of its own neurons' labels, and of nothing random.
    loss : callable
        ``loss(p, *data)``, a torch function of a dict ``p`` of tensors with those names. It must
        average, not sum, over every wide axis, and over the rows of the data.
    label_dims : int or sequence of int
        The dimension d of each layer's labels.
    data : tuple of arrays, optional
        Arrays with equally many rows, such as ``(X, y)``, from which `train` can draw minibatches.
        Whole numbers stay whole. Without it the loss is called as ``loss(p)``.

    Attributes
    ----------
    axes : dict
        For each name in ``p``, the layer of each axis, or None for an axis that is not wide.
    rows : int
        Those of the data, or 0.
    """

    @plain_torch()
    def __init__(
        self,
        init: Callable[..., Mapping[str, Any]],
        loss: Callable[..., Tensor],
        *,
        label_dims: int | Sequence[int],
        data: Any = None,
    ) -> None:
        for name, function in ("init", init), ("loss", loss):
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {checks.brief(function)}.")
        self.init, self.loss, self.data = init, loss, _read_data(data)
        self.rows = len(self.data[0]) if self.data else 0
        self.label_dims = _counts("label_dims", label_dims)
        self._loss = NetworkFunction(loss, "loss")
        # Layers of distinct widths show which axis is whose, and two sizes which axes are wide.
        layers = range(len(self.label_dims))
        labels = draw_labels("random", [2 * k + 5 for k in layers], self.label_dims, 0)
        large, small = (self._read(part) for part in (labels, [u[2:] for u in labels]))
        if list(large) != list(small):
            raise ValueError("init must return the same names at every width.")
        self.axes: dict[str, Axes] = {}
        for name, value in large.items():
            self.axes[name] = _axes(name, value, small[name], [len(u) for u in labels])
        for name, value in large.items():
            for feature in value.features if isinstance(value, Edges) else ():
                if feature in self.axes:
                    raise ValueError(
                        f"The name {feature!r} is used twice. Rename {name}'s feature."
                    )
                self.axes[feature] = self.axes[name]
        if not any(isinstance(value, Parameter) for value in large.values()):
            raise ValueError(
                "init returned only plain tensors, which are frozen. Wrap those that train in "
                "Edges, Neurons or Shared."
            )

    def __repr__(self) -> str:
        functions = f"{function_name(self.init)}, {function_name(self.loss)}"
        return f"Network({functions}, label_dims={self.label_dims})"

    def read_widths(self, widths: Any, name: str = "widths") -> tuple[int, ...]:
        """A whole number for each layer. One number serves for all."""
        counts, layers = _counts(name, widths), len(self.label_dims)
        if np.ndim(widths) and len(counts) != layers:
            raise ValueError(
                f"{name} must be one number, or one for each of the {layers} layers of "
                f"label_dims={self.label_dims}, got {checks.brief(widths)}."
            )
        return counts * (layers // len(counts))

    def sizes(self, widths: Sequence[int]) -> dict[str, int]:
        """The number of entries of each tensor at these widths, without making it."""
        one = self.start((1,) * len(widths), "grid", 0).tensors()
        return {
            name: one[name].numel() * math.prod(widths[k] for k in axes if k is not None)
            for name, axes in self.axes.items()
        }

    def start(self, widths: Sequence[int], labels: str, seed: int) -> "Start":
        """The parameters of the network with these widths."""
        return self.start_at(draw_labels(labels, widths, self.label_dims, seed))

    def start_at(self, labels: Sequence[Tensor]) -> "Start":
        """The parameters of the network whose neurons have these labels."""
        values = self._read(labels)
        trained = {name: value for name, value in values.items() if isinstance(value, Parameter)}
        frozen = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        return Start(self, list(labels), trained, frozen)

    def value(self, p: Mapping[str, Tensor], data: Sequence[Tensor] | None = None) -> Tensor:
        """The loss on some rows of the data, or on all."""
        result = self._loss(p, self.data if data is None else data)
        if not isinstance(result, Tensor) or result.numel() != 1:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise ValueError(f"loss must return one number as a torch tensor, got {found[:60]}.")
        return result.reshape(())

    def gradients(
        self, p: Mapping[str, Tensor], names: Iterable[str], data: Sequence[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """∂R/∂P, for those of ``names`` that the loss reads."""
        with torch.enable_grad():
            leaves = {name: p[name].detach().requires_grad_() for name in names}
            loss = self.value({**p, **leaves}, data)
        found = torch.autograd.grad(require_grad(loss), list(leaves.values()), allow_unused=True)
        return {name: g for name, g in zip(leaves, found, strict=True) if g is not None}

    def _read(self, labels: Sequence[Tensor]) -> dict[str, Parameter | Tensor]:
        shapes = ", ".join(str(tuple(u.shape)) for u in labels)
        try:
            given = self.init(*(u.clone() for u in labels))
        except CALL_FAILURES as error:
            expected = "a function of one tensor of labels for each layer"
            raise CallError.of("init", expected, error, f"for shapes {shapes} it") from error
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"init must return a dict of named tensors, got {checks.brief(given)}.")
        values = {
            name: value if isinstance(value, Parameter) else _tensor(f"init's {name!r}", value)
            for name, value in given.items()
        }
        for name, value in values.items():
            if not _start_of(value).isfinite().all():
                raise ValueError(f"init's {name!r} is not finite for labels of shapes {shapes}.")
        return values


@dataclass(frozen=True)
class Start:
    """A network's parameters at given labels: float64 tensors on the CPU."""

    network: Network
    labels: list[Tensor]
    trained: dict[str, Parameter]
    frozen: dict[str, Tensor]

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of neurons in each layer."""
        return tuple(map(len, self.labels))

    @property
    def edges(self) -> dict[str, Edges]:
        """The trained kernels."""
        return {name: value for name, value in self.trained.items() if isinstance(value, Edges)}

    def cloned(self, clones: Sequence[int]) -> Self:
        """The network in which each neuron of layer l stands ``clones[l]`` times in a row."""

        def repeated(name: str, tensor: Tensor) -> Tensor:
            return clone(tensor, self.network.axes[name], clones)

        return type(self)(
            self.network,
            [clone(u, (layer,), clones) for layer, u in enumerate(self.labels)],
            {name: p.replace(start=repeated(name, p.start)) for name, p in self.trained.items()},
            {name: repeated(name, tensor) for name, tensor in self.frozen.items()},
        )

    def tensors(self, values: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """What the loss takes: ``values`` in place of the start's, and the kernels' features."""
        p = (
            self.frozen
            | {name: each.start for name, each in self.trained.items()}
            | {**(values or {})}
        )
        for name, kernel in self.edges.items():
            p |= {key: feature(p[name]) for key, feature in kernel.features.items()}
        return p


class NetworkFunction:
    """A user's function of the parameters. Tensors that it holds may have any dtype or device."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._user = UserFunction(self._apply, name)

    def __call__(self, p: Mapping[str, Tensor], data: Sequence[Tensor] = ()) -> Any:
        try:
            return self._user.call(p, data, next(iter(p.values())).new_empty(0))
        except CallError as error:
            form = f"{self._name}(p{', *data' if data else ''})"
            expected = f"a torch function {form} of the dict of {', '.join(p)}, at any widths"
            cause = cast(Exception, error.__cause__)
            raise CallError.of(self._name, expected, cause) from cause

    def _apply(self, p: Mapping[str, Tensor], data: Sequence[Tensor], like: Tensor) -> Any:
        return self._function(dict(p), *data)


def clone(tensor: Tensor, axes: Axes, clones: Sequence[int]) -> Tensor:
    """``tensor`` with each neuron of layer l repeated ``clones[l]`` times."""
    for axis, layer in enumerate(axes):
        if layer is not None and clones[layer] > 1:
            tensor = tensor.repeat_interleave(clones[layer], dim=axis)
    return tensor


def thinned(rows: Rows, most: int) -> Rows:
    """At most ``most`` of the rows, evenly spaced."""
    return rows[:: -(-len(rows) // most)]


def require_grad(loss: Tensor) -> Tensor:
    """Refuse a loss that autograd cannot follow."""
    if not loss.requires_grad:
        raise ValueError(
            "loss does not depend on any trained parameter, as far as autograd sees. Compute "
            "it from p with torch functions, without .detach(), .item() or NumPy."
        )
    return loss


def require_network(network: Any) -> Network:
    """Refuse anything but a `Network`."""
    if not isinstance(network, Network):
        raise TypeError(
            f"network must be a Network(init, loss, label_dims=...), got {checks.brief(network)}."
        )
    return network


def _axes(
    name: str, large: Parameter | Tensor, small: Parameter | Tensor, widths: list[int]
) -> Axes:
    """The layers of a tensor's axes, given it with and without each layer's first two neurons."""
    whole, part = _start_of(large), _start_of(small)
    sizes = list(zip(whole.shape, part.shape, strict=False))
    axes = tuple(widths.index(a) if a in widths and a == b + 2 else None for a, b in sizes)
    if whole.ndim != part.ndim or sum(a != b for a, b in sizes) != len(axes) - axes.count(None):
        raise ValueError(
            f"init's {name!r} has shape {tuple(whole.shape)} at widths {tuple(widths)}. Each axis "
            "must have a layer's width or a fixed size: give gates or channels their own axis."
        )
    wide = [axis for axis, layer in enumerate(axes) if layer is not None]
    if isinstance(large, Parameter) and wide != list(range(large.wide_axes)):
        raise ValueError(
            f"init's {name!r} is {type(large).__name__}, whose {large.wide_axes} wide axes "
            f"come first, but its shape is {tuple(whole.shape)} at widths {tuple(widths)}. Edges "
            "have 2, Neurons 1 and Shared 0: change its kind, transpose it, or expand it."
        )
    rest = whole[tuple(slice(0 if layer is None else 2, None) for layer in axes)]
    settings = [each.settings() if isinstance(each, Parameter) else None for each in (large, small)]
    if settings[0] != settings[1] or not torch.allclose(rest, part, rtol=1e-5, atol=1e-6):
        raise ValueError(
            f"init's {name!r} changes with the widths, with other neurons' labels or by chance, so "
            "it has no limit. Make it a function of its neurons' labels: torch.special.ndtri(u) "
            "in place of torch.randn, spread= for independent entries, and no factor such as 1/√n."
        )
    return axes


def _start_of(value: Parameter | Tensor) -> Tensor:
    return value.start if isinstance(value, Parameter) else value


def _counts(name: str, values: Any) -> tuple[int, ...]:
    array = checks.real_array(name, values)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"{name} must have a number for each layer, got {checks.brief(values)}.")
    return tuple(checks.count(name, value) for value in array.ravel().tolist())


def _tensor(name: str, value: Any) -> Tensor:
    """A copy in float64, or in int64 if it holds whole numbers such as classes."""
    tensor = torch.from_numpy(checks.real_array(name, value))
    dtype = value.dtype if isinstance(value, Tensor) else np.asarray(value).dtype
    return tensor.long() if "int" in str(dtype) else tensor


def _read_data(data: Any) -> tuple[Tensor, ...]:
    parts = () if data is None else data if isinstance(data, tuple | list) else (data,)
    tensors = tuple(_tensor(f"data[{k}]", part) for k, part in enumerate(parts))
    if len({each.shape[:1] for each in tensors}) > 1 or not all(
        each.ndim and len(each) for each in tensors
    ):
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors)
        raise ValueError(f"data must be a tuple of arrays with equally many rows, got {shapes}.")
    for k, each in enumerate(tensors):
        if not each.isfinite().all():
            raise ValueError(f"data[{k}] holds NaN or infinity. Drop or fill those rows.")
    return tensors
