"""Projected noisy SGD on a network of finite widths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from graphon_mv import checks
from graphon_mv.batch.tasks import task_rng
from graphon_mv.checks import Array, Seed
from graphon_mv.native.twins import job_of
from graphon_mv.nn.network import Network, Start, require_network
from graphon_mv.nn.probe import refuse_sums
from graphon_mv.nn.replicas import Method, Replicas
from graphon_mv.nn.results import Observers, network_dataset
from graphon_mv.optim.parameter_step import NO_WALLS
from graphon_mv.progress import progress
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import as_times, iterations_at
from graphon_mv.stepping.matrix_step import named_scheme
from graphon_mv.stepping.rounding import refuse_coarse_dtype
from graphon_mv.tensors import plain_torch

#: Replicas run in groups with about this many parameters and activations, which fit a CPU's
#: cache or fill a GPU.
_GROUP_ENTRIES = {"cpu": 2**19, "cuda": 2**26}
#: Counted generously: the bytes for each parameter (a float64 start, its value, its gradient and
#: two temporaries), and the copies of each activation that autograd holds.
_BYTES_PER_PARAMETER, _ACTIVATION_COPIES = 40, 3


@plain_torch()
@torch.inference_mode(False)
def train(
    network: Network,
    times: Any,
    *,
    widths: int | Sequence[int],
    step: float,
    labels: str = "sobol",
    clones: int | Sequence[int] = 1,
    batch: int | None = None,
    replicas: int | None = None,
    observe: Mapping[str, Callable[..., Any]] | None = None,
    keep_weights: bool = True,
    noise: str = "gaussian",
    scheme: str = "projection",
    dtype: torch.dtype = torch.float64,
    device: torch.device | str = "cpu",
    rng: Seed = None,
) -> xr.Dataset:
    """Run P ← clip(P - τ·rate·(n·∂R/∂P + decay·P) + σ√τ·Z), and report iterate ⌊t/τ⌋ at each t.

    n is the product of a parameter's wide sizes. Only `Edges` have noise and walls.

    Parameters
    ----------
    network : Network
    times : number or increasing sequence
    widths : int, or one for each layer
        The number of distinct labels.
    step : float
        τ.
    labels : {"sobol", "random", "grid"}
    clones : int, or one for each layer
        The neurons that share each label, so a layer has ``widths * clones`` in all. As it grows,
        the run tends to `limit` with the same ``widths``, ``labels`` and ``rng``.
    batch : int, optional
        Each step draws this many distinct rows of the network's ``data``. By default it takes all.
        That leaves a gap of order √τ from the limit, which no width removes.
    replicas : int, optional
        Runs on the same labels, each with its own noise, spread and minibatches, under a leading
        ``replica`` dimension.
    observe : mapping, optional
        Names for functions of the dict ``p``, each giving a number or an array to record.
    keep_weights : bool
        Whether to store the parameters.
    noise : {"gaussian", "rademacher", "uniform"}
    scheme : {"projection", "bridge", "mirror"}
        The last two reflect in place of clipping.
    dtype : {torch.float64, torch.float32}
    device : torch.device or str
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.Dataset
        ``loss`` on all the data, each observed name and each parameter, over time. `parameters`
        gives ``p`` back.
    """
    network, times = require_network(network), as_times(times)
    widths, clones = network.read_widths(widths), network.read_widths(clones, "clones")
    method = read_method(network, times, step, batch, noise, scheme, dtype, device)
    runs = 1 if replicas is None else checks.count("replicas", replicas)
    observers, seed = Observers(network, observe), checks.seed_from(rng)
    neurons = tuple(width * count for width, count in zip(widths, clones, strict=True))
    require_memory(network, neurons, method, runs, len(times) if keep_weights else 0)
    refuse_sums(network)

    start = network.start(widths, labels, seed).cloned(clones)
    kept = [name for name in network.axes if keep_weights and name not in start.frozen]

    def record(p: dict[str, Tensor], data: list[Tensor], _: int) -> dict[str, Array]:
        return observers(p, data) | {name: p[name].numpy(force=True) for name in kept}

    values = run(start, times, method, runs, record, task_rng(seed, 0, 0))
    attrs = provenance(
        "nn.train",
        seed=seed,
        network=repr(network),
        widths=widths,
        clones=clones,
        labels=labels,
        replicas=replicas and runs,
        observe=", ".join(observe or ()) or None,
        **vars(method),
    )
    result = network_dataset(start, values, {"replica": np.arange(runs), "time": times}, attrs)
    result.coords["iteration"] = "time", iterations_at(times, method.step)
    return result.isel(replica=0, drop=True) if replicas is None else result


def read_method(
    network: Network,
    times: Array,
    step: Any,
    batch: Any = None,
    noise: Any = "gaussian",
    scheme: Any = "projection",
    dtype: Any = torch.float64,
    device: Any = "cpu",
) -> Method:
    """`train`'s arguments of these names, checked."""
    tau = checks.positive("step", step)
    steps = int(iterations_at(times, tau)[-1])
    if times[-1] and not steps:
        raise ValueError(
            f"step={tau:g} is longer than the last time, {times[-1]:g}, so nothing would move. "
            "Shorten it: times are on the limit's clock, where a step takes τ."
        )
    if batch is not None and not network.data:
        raise ValueError(
            f"batch={batch} needs rows to draw from. Make the network with data=(X, y), and write "
            "its loss as loss(p, X, y)."
        )
    batch = None if batch is None else checks.count("batch", batch)
    named_scheme(scheme, noise, NO_WALLS, False)
    kernels = network.start(network.read_widths(1), "grid", 0).edges.values()
    for box, sigma in (NO_WALLS, 0), *((kernel.box, kernel.sigma) for kernel in kernels):
        refuse_coarse_dtype(dtype, box, sigma, tau, steps)
    return Method(tau, batch, noise, scheme, dtype, devices.as_device(device, dtype))


def require_memory(
    network: Network, neurons: Sequence[int], method: Method, replicas: int, saves: int
) -> None:
    """Refuse a run that cannot fit, with its parameters kept at so many times."""
    parameters, activations = entry_counts(network, neurons, method.batch)
    group, size = _group_size(network, neurons, method, replicas), method.dtype.itemsize
    # The reported loss takes all the rows, but one layer at a time.
    held = max(group * activations, network.rows * max(neurons))
    working = _BYTES_PER_PARAMETER * group * parameters + _ACTIVATION_COPIES * size * held
    request = f"A network of {tuple(neurons)} neurons" + (
        f", kept for {replicas} replicas at {saves} times," if saves else ""
    )
    remedy = "Lower the widths, save fewer times, or pass keep_weights=False with observe=."
    checks.require_memory(working + size * replicas * saves * parameters, request, remedy)
    devices.require_memory(method.device, working, request, remedy)


def entry_counts(network: Network, neurons: Sequence[int], batch: int | None) -> tuple[int, int]:
    """The parameters of one network, and roughly the activations of one step."""
    rows = network.rows
    return sum(network.sizes(neurons).values()), min(batch or rows, rows) * sum(neurons)


def run(
    start: Start,
    times: Array,
    method: Method,
    replicas: int,
    record: Callable[[dict[str, Tensor], list[Tensor], int], Mapping[str, Array]],
    rng: np.random.Generator,
) -> dict[str, Array]:
    """What ``record(p, data, k)`` gives at each time ``times[k]``, over (replica, time, ...)."""
    iterations = iterations_at(times, method.step).tolist()
    group = _group_size(start.network, start.widths, method, replicas)
    data = [method.place(part) for part in start.network.data]
    values: dict[str, Array] = {}
    in_all = iterations[-1] * -(-replicas // group)
    with progress("train", in_all) as bar, job_of(in_all):
        for first in range(0, replicas, group):
            state = Replicas(start, data, method, min(group, replicas - first), *rng.spawn(1))
            if not values:  # A faulty or huge observer fails before the long work.
                values = _allocated(record(next(iter(state)), data, 0), replicas, len(times))
            for k, iteration in enumerate(iterations):
                state.run_to(iteration, bar)
                for replica, p in enumerate(state, first):
                    for name, value in record(p, data, k).items():
                        values[name][replica, k] = value
    return values


def _allocated(sample: Mapping[str, Array], replicas: int, saves: int) -> dict[str, Array]:
    size = replicas * saves * sum(value.nbytes for value in sample.values())
    request = f"Recording {', '.join(sample)} for {replicas} replicas at {saves} times"
    checks.require_memory(size, request, "Save fewer times, or observe less.")
    return {name: np.empty((replicas, saves, *a.shape), a.dtype) for name, a in sample.items()}


def _group_size(network: Network, neurons: Sequence[int], method: Method, replicas: int) -> int:
    entries = sum(entry_counts(network, neurons, method.batch))
    return min(replicas, max(1, _GROUP_ENTRIES.get(method.device.type, 1) // entries))
