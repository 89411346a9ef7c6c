"""Do trained networks converge to the limit as they widen, and how fast?"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder
from graphon_mv.batch.tasks import require_executor, run_tasks
from graphon_mv.checks import Seed
from graphon_mv.nn.claim import Claim
from graphon_mv.nn.default_step import longest_step
from graphon_mv.nn.limit import limit as solve_limit
from graphon_mv.nn.mlp import MLP
from graphon_mv.nn.network import Network, require_network, thinned
from graphon_mv.nn.probe import refuse_sums
from graphon_mv.nn.study_runs import Runs
from graphon_mv.nn.study_verdict import measured
from graphon_mv.nn.train import read_method, require_memory
from graphon_mv.results.provenance import provenance
from graphon_mv.studies.common.arguments import as_sizes, checked_options, study_times
from graphon_mv.studies.common.default_step import step_vanishes
from graphon_mv.studies.common.estimates import CONFIDENCE
from graphon_mv.tensors import plain_torch

_OPTIONS = "batch", "noise", "scheme", "dtype", "device"
_DEFAULT_LABELS = 16
#: An `mlp`'s predictions are compared on at most this many of its rows.
_PREDICTED_ROWS = 256


@plain_torch()
@torch.inference_mode(False)
def convergence_study(
    network: Network,
    times: Any,
    *,
    widths: int | Sequence[int] | None = None,
    clones: Any = (2, 4, 8, 16),
    labels: str | None = None,
    step: float | Callable[[int], float] | None = None,
    replicas: int = 4,
    limit: xr.Dataset | None = None,
    observe: Mapping[str, Callable[..., Any]] | None = None,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    rng: Seed = None,
    **options: Any,
) -> xr.Dataset:
    """Train ever wider networks, fit the rate of each gap from the limit, and judge if it vanishes.

    The quantities are the loss, each observed value (in the RMS) and each kernel (in the cut norm).
    The rule is that of `graphon_mv.convergence_study`, with n the width of the widest layer.

    Parameters
    ----------
    network : Network
    times : number or increasing sequence
    widths, labels : optional
        Those of the limit, as in `limit`. By default 16 Sobol labels a layer.
    clones : sequence of int
        One network for each, in which every label has that many neurons.
    step : float or callable, optional
        τ, or ``step(n)``. By default c/n, where a pilot run sets c.
    replicas : int
        Runs at each size whose gaps are measured. Further runs, mostly narrow, sharpen the verdict.
    limit : xarray.Dataset, optional
        The claim to test, such as ``limit(..., noise=False)``. It brings its own labels.
    observe : mapping, optional
        Names for functions of ``p``, such as predictions. An `mlp` has ``predictions`` already.
    executor, checkpoint, rng : optional
        As in `graphon_mv.convergence_study`.
    **options
        ``batch``, ``noise``, ``scheme``, ``dtype`` and ``device``, for `train`.

    Returns
    -------
    xarray.Dataset
        ``gap_lower`` and ``gap_upper`` over (quantity, n, replica, time), and ``gap``, the largest
        ``gap_lower`` over time. Each ``quantity`` has its ``rate``, ``floor``, ``floor_bound``,
        ``verdict`` and ``reason``. ``attrs["verdict"]`` is ``"converges"`` if all of them do, and
        ``"does not converge"`` if any does not. ``loss`` and ``limit_loss`` are the curves.
    """
    network, times = require_network(network), study_times(times)
    clones, replicas = as_sizes("clones", clones), checks.count("replicas", replicas)
    executor = require_executor(executor)
    options = checked_options(options, _OPTIONS, convergence_study)
    if limit is not None and (widths is not None or labels is not None):
        raise ValueError("limit brings its own widths and labels. Leave those two out.")
    if isinstance(network, MLP) and isinstance(observe, Mapping | None):
        rows = thinned(network.data[0], _PREDICTED_ROWS)
        observe = {"predictions": partial(network.forward, x=rows), **(observe or {})}
    claim = None if limit is None else Claim(network, limit, times, observe)
    widths = _DEFAULT_LABELS if widths is None else widths
    widths = claim.start.widths if claim else network.read_widths(widths)
    sizes = [count * max(widths) for count in clones]
    given = [step(n) if callable(step) else step for n in sizes]
    for count, tau in zip(clones, given, strict=True):
        method = read_method(network, times, times[-1] if step is None else tau, **options)
        require_memory(network, [count * width for width in widths], method, 1, 4)
    refuse_sums(network)
    settings = {"times": times, "sizes": sizes, "step": given, "replicas": replicas}
    store = Checkpoint(checkpoint, "nn.convergence_study", rng, settings)

    if claim is None:
        asked: dict[str, Any] = {"widths": widths, "labels": labels or "sobol", "observe": observe}
        solve = partial(solve_limit, network, times, **asked, label_error=False, rng=store.seed)
        [limit] = run_tasks("limit", {"limit": solve}, None, store)
        claim = Claim(network, limit, times, observe)
    if step is None:
        given = (longest_step(claim.start, times) * clones[0] / np.array(clones)).tolist()
    methods = {
        n: read_method(network, times, tau, **options) for n, tau in zip(sizes, given, strict=True)
    }
    vanishes = step_vanishes(step, {n: method.step for n, method in methods.items()})
    runs = Runs(claim, methods, store.seed)
    result = measured(runs, replicas, vanishes, partial(run_tasks, executor=executor, store=store))
    attrs = provenance(
        "nn.convergence_study",
        seed=store.seed,
        network=repr(network),
        widths=widths,
        replicas=replicas,
        confidence=CONFIDENCE,
        **options,
    )
    return result.assign_coords(clones=("n", clones)).assign_attrs(attrs)
