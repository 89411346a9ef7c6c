"""The limit of noisy SGD on a network, as its widths grow and the step shrinks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.checks import Array, Seed
from graphon_mv.errors import (
    EngineLimitError,
    TooLittleNoiseError,
    UnstableStateError,
    warn_of_accuracy,
)
from graphon_mv.limit.solution import Solution
from graphon_mv.nn import deterministic, engines
from graphon_mv.nn.network import Network, Start, require_network
from graphon_mv.nn.probe import refuse_hidden_entrywise_terms, refuse_sums
from graphon_mv.nn.results import Observers, network_dataset
from graphon_mv.nn.survey import TWIN_WIDTH, Survey, Twins, has_many, observed, rms
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping.clock import as_times
from graphon_mv.tensors import plain_torch

_FINEST_TOLERANCE = 1e-10
#: The fine and the rough default tolerance, for a smooth loss and for one with kinks.
_SMOOTH, _WITH_KINKS = (1e-6, 1e-3), (2e-3, 2e-2)
#: The fine one is tried if the survey's run took at most this many seconds of work. On `mlp` it
#: took 6 times that run's work, and 40 times with kinks.
_QUICK, _QUICK_WITH_KINKS = 0.25, 0.04
#: Seconds of work after which the fine one is given up.
_PATIENCE = 4.0
#: Twins that are `_APART` make a limit unstable if they move the loss by the share `_UNSTABLE` of
#: its whole change, and it is refused at `_SADDLE`. These were chosen on the seeds below 150 of
#: ``tests/stress/networks.py``. On `mlp` the share was under 0.01, and 0.08 with heavy overfitting.
_APART, _UNSTABLE, _SADDLE = 0.1, 0.1, 0.25
_NO_WALLS = "No entry comes near a wall, so the noise averages out: this is the noise-free flow."


@plain_torch()
@torch.inference_mode(False)
def limit(
    network: Network,
    times: Any,
    *,
    widths: int | Sequence[int],
    labels: str = "sobol",
    tolerance: float | None = None,
    step: float | None = None,
    observe: Mapping[str, Any] | None = None,
    noise: bool = True,
    engine: str = "auto",
    label_error: bool = True,
    on_saddle: str = "raise",
    rng: Seed = None,
) -> xr.Dataset:
    """Solve the network in which each of a few neurons is cloned infinitely often.

    Each entry of a kernel follows dX = -rate·(DR + decay·X) dt + σ dB + dL⁻ - dL⁺, where the loss
    R sees Γ = E[X | labels]. Every other parameter follows dP = -rate·(DR + decay·P) dt.

    Parameters
    ----------
    network : Network
    times : float or sequence of float
        When to save. Iteration k of `train` is at the time k·step.
    widths : int or sequence of int
        The number of labels in each layer. Some tens are usual.
    labels : {"sobol", "random", "grid"}
        With the same ``widths`` and ``rng``, `train` has the same labels.
    tolerance : float, optional
        For the RMS error of each parameter and for the loss, given these labels. It is relative
        for values larger than 1, and to half the box for a narrower box. By default it is 10⁻⁶
        if that takes a second or two, and else 10⁻³. If the gradient jumps, as with ReLU, these
        are 2·10⁻³ and 2·10⁻².
    step : float, optional
        Predict SGD with this step τ: each wall moves out by 0.5826·σ√τ, which removes the leading
        bias of clipping.
    observe : dict, optional
        Names for functions of the parameters ``p``, each of which gives a number or an array.
    noise : bool
        False gives the noise-free flow, with every σ set to 0.
    engine : {"auto", "deterministic", "particles"}
        The second is Fokker-Planck, or the flow if there is no noise. By default the sooner.
    label_error : bool
        Whether to estimate the error from the labels, by rough runs with other numbers of them.
    on_saddle : {"raise", "warn"}
        What to do if the limit follows an unstable path, which real networks leave. A mild
        instability only warns.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.Dataset
        ``loss``, the observed values and the parameters over ``time``, with Γ for each kernel.
        ``loss_error`` is the solver's error, and ``loss_label_error`` the distance from infinitely
        many labels. Each observed value has the like, as an RMS. ``twin_distance`` and
        ``twin_loss_gap`` are the test for a saddle. The attribute ``noise_effect``
        is the loss's largest distance from the noise-free flow, and ``note`` says if there is none.

    Raises
    ------
    ValueError
        If the loss sums over a wide axis or acts on single entries of a kernel, or on a saddle.
    """
    network, times, seed = require_network(network), as_times(times), checks.seed_from(rng)
    widths, observers = network.read_widths(widths), Observers(network, observe)
    checks.choice("engine", engine, engines.ENGINES)
    checks.choice("on_saddle", on_saddle, ("raise", "warn"))
    tolerance = None if tolerance is None else checks.tolerance(tolerance, _FINEST_TOLERANCE)
    step = None if step is None else checks.positive("step", step)
    _refuse_clashes(network, observe or {})
    _require_memory(network, widths, labels, len(times))
    start = network.start(widths, labels, seed)
    refuse_sums(network)
    refuse_hidden_entrywise_terms(network)
    first = observers(start.tensors())["loss"]  # A faulty observer fails before the long work.

    solver = engines.Solver(times, bool(noise), step or 0)
    survey = Survey(solver, start, labels, seed)
    twins = survey.twins()
    is_stable = _is_stable(twins, np.append(survey.base.values["loss"], first), times, on_saddle)
    found = survey.label_errors(observers) if label_error else {}
    solution = _solve(solver, survey, start, tolerance, engine, seed)

    values = observed(observers, solution)
    errors = _errors(solver, start, solution, observers, values)
    values |= {f"{name}_error": error for name, error in errors.items()}
    values |= {f"{name}_label_error": error for name, error in found.items()}
    if twins is not None:
        values |= {"twin_distance": twins.distance, "twin_loss_gap": twins.gap}
    states = engines.tensors_of(solution)
    moving = [name for name in network.axes if name not in start.frozen]
    values |= {name: torch.stack([p[name] for p in states]).numpy() for name in moving}
    has_noise = noise and any(kernel.sigma for kernel in start.edges.values())
    is_flow = solution.mean_field.problem.diffusion.is_zero
    effect = 0 if is_flow else np.abs(values["loss"] - survey.loss_without_noise()).max()
    attrs = provenance(
        "nn.limit",
        seed=seed,
        network=repr(network),
        widths=widths,
        labels=labels,
        step=step,
        noise=noise,
        solver=solution.attrs["engine"],
        steps=solution.attrs["steps"],
        particles=solution.attrs.get("particles"),
        tolerance=2 * solution.request.tolerance,
        estimated_error=float(np.max((solution.errors or {})["gamma"])),
        stable=is_stable,
        noise_effect=float(effect),
        note=_NO_WALLS if has_noise and is_flow else None,
    )
    return network_dataset(start, values, {"time": times}, attrs)


def _solve(
    solver: engines.Solver,
    survey: Survey,
    start: Start,
    tolerance: float | None,
    engine: str,
    seed: int,
) -> Solution:
    fine, rough = _WITH_KINKS if survey.has_kinks else _SMOOTH
    most_work = _QUICK_WITH_KINKS if survey.has_kinks else _QUICK
    if engine == "auto" and survey.is_quiet and tolerance is None:
        engine = "particles"
    if engine != "particles" and not survey.is_quiet:
        if tolerance is None and survey.base.attrs["work"] <= most_work:
            with suppress(EngineLimitError):
                return solver(deterministic.solve, start, fine, _PATIENCE)
        if engine == "auto":
            with suppress(TooLittleNoiseError):
                return solver(deterministic.solve, start, tolerance or rough)
    return solver(partial(engines.by_engine, engine, seed), start, tolerance or rough)


def _errors(
    solver: engines.Solver,
    start: Start,
    solution: Solution,
    observers: Observers,
    values: dict[str, Array],
) -> dict[str, Array]:
    """The solver's error in the loss, and in each observed value.

    A rougher run shows how much such a value moves for a given error in the parameters.
    """
    assert solution.errors
    errors = {"loss": solution.errors["loss"]}
    if len(values) > 1:
        rough = solution.attrs.get("coarse") or solver(partial(engines.rougher, solution), start, 1)
        moved = solution.size((solution.fields["gamma"] - rough.fields["gamma"]) ** 2).max()
        for name, other in observed(observers, rough).items():
            gap = rms(values[name] - other).max()
            errors.setdefault(name, solution.errors["gamma"] * (gap / moved if moved else 1))
    return errors


def _is_stable(twins: Twins | None, losses: Array, times: Array, on_saddle: str) -> bool:
    """Whether twins stay together, or at least leave the loss as it is. If not, say so."""
    if twins is None:
        return True
    change, gaps = np.ptp(losses), twins.gap * (twins.distance > _APART)
    if not (left := gaps > _UNSTABLE * change).any():
        return True
    fault = (
        "The limit is unstable, as near a saddle that real networks leave: by "
        f"t = {times[left][0]:g}, neurons of one label that differ as they do at width "
        f"{TWIN_WIDTH} have moved apart, and they change the loss by up to {gaps.max():.2g}. In "
        f"the limit it changes by {change:.2g}."
    )
    if on_saddle == "raise" and gaps.max() > _SADDLE * change:
        raise UnstableStateError(
            fault,
            "Start the kernels from means that vary with the labels, as mlp does, ask for earlier "
            "times, or pass on_saddle='warn' to get a limit that is no prediction.",
        )
    warn_of_accuracy(fault)
    return False


def _refuse_clashes(network: Network, observe: Mapping[str, Any]) -> None:
    own = [f"{name}{kind}_error" for name in ("loss", *observe) for kind in ("", "_label")]
    if clash := {*own, "twin_distance", "twin_loss_gap"} & {*network.axes, *observe}:
        raise ValueError(f"The result needs the name {clash.pop()!r} for itself. Rename yours.")


def _require_memory(network: Network, widths: tuple[int, ...], labels: str, saves: int) -> None:
    """The survey's widest runs need the most. The engines check again as they go."""
    widest = 1 if has_many(widths, labels) else 2
    entries, own = (sum(network.sizes([k * n for n in widths]).values()) for k in (widest, 1))
    rows = network.rows or 1
    # As measured: the engine's arrays, the saved moments, and autograd's activations.
    size = 8 * (500 * entries + saves * (4 * entries + 8 * own) + 12 * rows * sum(widths))
    checks.require_memory(
        size,
        f"widths={widths} with {saves:,} times",
        "Lower them: a few tens of labels stand for a layer of any width.",
    )
