"""The Dataset that `limit` and `train` both give, and the way back from it to tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.nn.network import Network, NetworkFunction, Start
from graphon_mv.results.observers import checked_observers
from graphon_mv.results.provenance import storable
from graphon_mv.results.trajectories import saved_index
from graphon_mv.tensors import plain_torch

#: The names that a result uses itself, besides those of its dimensions and errors.
NAMES = "loss", "time", "replica", "iteration"


class Observers:
    """The loss and the functions of ``observe``, which take ``p`` and give a number or an array."""

    def __init__(self, network: Network, observe: Mapping[str, Any] | None) -> None:
        if clash := [n for n in network.axes if n in NAMES or "/" in n or not n]:
            raise ValueError(f"A result cannot hold a parameter named {clash[0]!r}. Rename it.")
        observers = checked_observers(observe, (*NAMES, *network.axes))
        self._network = network
        self._functions = {
            name: NetworkFunction(function, f"observe[{name!r}]")
            for name, function in observers.items()
        }

    @torch.no_grad()
    def __call__(
        self, p: Mapping[str, Tensor], data: Sequence[Tensor] | None = None
    ) -> dict[str, Array]:
        """Their values, in float64. ``data`` is the network's, on the device of ``p``."""
        # Each gets copies, since it may write in place.
        values = {
            name: function({key: tensor.clone() for key, tensor in p.items()})
            for name, function in self._functions.items()
        }
        values = {"loss": self._network.value(p, data)} | values
        return {name: checks.real_array(f"{name}'s value", v) for name, v in values.items()}


def dimensions(network: Network, name: str, ndim: int) -> tuple[str, ...]:
    """``layer0``, ``layer1``, … for wide axes, ``layer0_in`` for a layer's second, else by name."""
    dims: list[str] = []
    for axis, layer in enumerate(network.axes.get(name, (None,) * ndim)):
        dim = f"{name}_axis{axis}" if layer is None else f"layer{layer}"
        while dim in dims:
            dim += "_in"
        dims.append(dim)
    return tuple(dims)


def network_dataset(
    start: Start,
    values: Mapping[str, Array],
    leading: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    """A result, with the frozen tensors and each layer's ``labels0``, ``labels1``, ….

    ``values`` holds the loss, observed values, trained parameters and features. Their first axes
    are those of the coordinates ``leading``, such as ``{"time": times}``.
    """
    network, variables = start.network, {}
    for name, array in values.items():
        dims = *leading, *dimensions(network, name, array.ndim - len(leading))
        notes = start.trained[name].settings() if name in start.trained else {}
        notes = notes or ({"kind": "feature"} if name in network.axes else {})
        variables[name] = dims, array, {key: storable(note) for key, note in notes.items()}
    for name, tensor in start.frozen.items():
        variables[name] = dimensions(network, name, tensor.ndim), tensor.numpy(), {"kind": "frozen"}
    labels = {
        f"labels{k}": ((f"layer{k}", f"labels{k}_axis"), u.numpy())
        for k, u in enumerate(start.labels)
    }
    return xr.Dataset(variables, {**leading, **labels}, attrs)


@plain_torch()
def parameters(result: xr.Dataset, time: float | None = None) -> dict[str, Tensor]:
    """The dict ``p`` that the loss takes, at a saved ``time`` or else the last.

    Predictions on new data are then ``forward(parameters(result), new_inputs)``.
    """
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must come from limit or train, got {checks.brief(result)}.")
    names = [str(name) for name, variable in result.items() if "kind" in variable.attrs]
    if not any(result[name].attrs["kind"] != "frozen" for name in names):
        raise ValueError("result holds no trained parameters. Use one from nn.limit or nn.train.")
    if result.sizes.get("replica", 1) > 1:
        raise ValueError(
            f"result has {result.sizes['replica']} replicas. Pick one: result.isel(replica=0)."
        )
    times = np.atleast_1d(result["time"].values)
    index = -1 if time is None else saved_index(times, time, "time", "result")
    chosen = result.isel(time=index, replica=0, missing_dims="ignore")
    return {name: torch.tensor(chosen[name].values) for name in names}
