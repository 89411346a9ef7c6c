"""Any function over any grid of parameters."""

import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.checkpoint import Checkpoint, Folder, digest
from graphon_mv.batch.stacking import stack_runs
from graphon_mv.batch.tasks import Task, require_executor, run_tasks, task_rng
from graphon_mv.checks import Array, Seed
from graphon_mv.results.provenance import FORMAT_VERSION, provenance, storable

MOST_POINTS = 100_000


def sweep(
    function: Callable[..., Any],
    parameters: Mapping[str, Any],
    *,
    executor: Executor | None = None,
    checkpoint: Folder = None,
    recheck: bool = True,
    rng: Seed = None,
) -> xr.Dataset:
    """Call ``function(**point)`` at every point of a grid, and stack the results.

    Parameters
    ----------
    function : callable
        Gives a Dataset, a DataArray, a number, or a dict of numbers, text and DataArrays. If it
        has an argument ``rng``, each point gets a NumPy generator of its own.
    parameters : mapping
        The values of each argument: numbers, text or any objects. Give a dict in place of a list
        to label the values yourself.
    executor, checkpoint, rng
        As in `convergence_study`. There is one task for each point.
    recheck : bool
        Whether a resumed sweep first repeats some finished points, and refuses the folder if they
        give other results. Pass False only if nothing that ``function`` reads has changed.

    Returns
    -------
    xarray.Dataset
        The runs' variables, under one leading dimension for each parameter. Where runs differ in
        their times or grids, the result has them all, with NaN where a run has none. Seeds,
        verdicts and attributes that differ between runs become variables. A name that is already
        taken gets the prefix ``run_``.
    """
    axes, executor = _axes(parameters), require_executor(executor)
    if not isinstance(recheck, bool | np.bool_):
        raise TypeError(f"recheck must be True or False, got {checks.brief(recheck)}.")
    seeded = _takes_rng(function, axes)
    labels = {name: _labels(name, parameters[name], values) for name, values in axes.items()}
    store = _checkpoint(checkpoint, rng, axes, labels, recheck)
    how: Any = {"seed": store.seed, "takes_rng": seeded, "repeatable": checkpoint is not None}
    tasks: dict[str, Task] = {}
    for index in np.ndindex(*map(len, axes.values())):
        point = {name: axes[name][k] for name, k in zip(axes, index, strict=True)}
        name = "point-" + "-".join(map(str, index))
        tasks[name] = partial(_run, function, point, index, **how)
    result = stack_runs(run_tasks("sweep", tasks, executor, store), labels)
    seed = store.seed if seeded else None
    return result.assign_attrs(provenance("sweep", seed=seed, function=function))


def _axes(parameters: Any) -> dict[str, list[Any]]:
    if not isinstance(parameters, Mapping) or not parameters:
        raise TypeError(
            "parameters must map names to their values, as in {'sigma': [0.1, 0.2]}, "
            f"got {checks.brief(parameters)}."
        )
    axes = {}
    for name, given in parameters.items():
        values = given.values() if isinstance(given, Mapping) else given
        if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
            raise TypeError(
                f"parameters[{name!r}] must be a list of values, got {checks.brief(given)}."
            )
        axes[name] = [_plain(value) for value in itertools.islice(values, MOST_POINTS + 1)]
    counts = {name: len(values) for name, values in axes.items()}
    if not 0 < np.prod([*counts.values()], dtype=float) <= MOST_POINTS:
        raise ValueError(f"parameters must give 1 to {MOST_POINTS:,} points, got sizes {counts}.")
    return axes


def _plain(value: Any) -> Any:
    """A scalar from an array or a tensor as a Python number, with float32 as a short decimal."""
    if getattr(value, "ndim", None) != 0:
        return value
    plain = value.item()
    return (
        float(checks.real_array("value", value, decimal=True))
        if isinstance(plain, float)
        else plain
    )


def _labels(name: str, given: Any, values: list[Any]) -> Array:
    """Numbers label themselves, and anything else is labelled by text."""
    keys = list(given) if isinstance(given, Mapping) else values
    plain = all(isinstance(key, Real | str) for key in keys)
    if plain and len(set(keys)) < len(keys):
        raise ValueError(
            f"parameters[{name!r}] repeats a value: {keys}. For replicas, add a parameter for them."
        )
    if all(isinstance(key, Real) for key in keys) and np.array(keys).dtype != object:
        return np.array(keys)
    texts = [" ".join(str(getattr(key, "__name__", key)).split())[:120] for key in keys]
    # An address changes from one process to the next.
    texts = [re.sub(r" at 0x\w+", "", text) for text in texts]
    seen = Counter(texts)
    return np.array([f"{text} #{k}" if seen[text] > 1 else text for k, text in enumerate(texts)])


def _takes_rng(function: Any, axes: Mapping[str, Any]) -> bool:
    """Check that ``function`` takes the parameters, and say whether it leaves ``rng`` to us."""
    try:
        signature = inspect.signature(function)
        fixed = "rng" in axes or (isinstance(function, partial) and "rng" in function.keywords)
        seeded = "rng" in signature.parameters and not fixed
        signature.bind(**dict.fromkeys([*axes, *["rng"] * seeded]))
    except TypeError as error:
        raise TypeError(f"function must take the parameters {list(axes)}: {error}.") from error
    return seeded


def _run(
    function: Callable[..., Any],
    point: dict[str, Any],
    index: tuple[int, ...],
    *,
    seed: int,
    takes_rng: bool,
    repeatable: bool,
) -> xr.Dataset:
    """One point. If it must be ``repeatable``, calls without an ``rng`` draw from its stream."""
    own = {"rng": task_rng(seed, *index)} if takes_rng else {}
    stream = task_rng(seed, *index, 0) if repeatable else checks.task_stream.get()
    token = checks.task_stream.set(stream)
    try:
        run = _as_dataset(function(**point, **own))
    except Exception as error:
        error.add_note(f"The parameters were {point!r:.200}.")
        raise
    finally:
        checks.task_stream.reset(token)
    clashes = point.keys() & {*run.dims, *run.variables}
    return run.rename({name: f"run_{name}" for name in clashes}) if clashes else run


def _as_dataset(given: Any) -> xr.Dataset:
    """A copy of a function's result that is the same whether or not it has been through a file."""
    if isinstance(given, xr.DataArray):
        given = given.to_dataset(name=given.name or "result")
    if not isinstance(given, xr.Dataset):
        named = given if isinstance(given, Mapping) else {"result": given}
        parts = [{name: _variable(name, value)} for name, value in named.items()]
        given = xr.merge(parts, join="outer", compat="no_conflicts", combine_attrs="drop")
    run = given.copy(deep=True)
    for owner in run, *run.variables.values():
        owner.encoding = {}
        owner.attrs = {str(name): storable(v) for name, v in owner.attrs.items() if v is not None}
    run.attrs["format_version"] = FORMAT_VERSION
    return run


def _variable(name: str, value: Any) -> Any:
    if isinstance(value, xr.DataArray | str | bool | int | np.bool_ | np.integer):
        return value
    array = checks.real_array(f"function's {name!r}", value)
    return [f"{name}_dim{axis}" for axis in range(array.ndim)], array


def _checkpoint(
    folder: Folder, rng: Seed, axes: dict[str, list[Any]], labels: dict[str, Array], recheck: bool
) -> Checkpoint:
    """Values that are data are recorded. Of any others, each must be in a repeated task."""
    digests = [None if folder is None else digest(values) for values in axes.values()]
    settings = {"parameters": list(axes)} | {
        f"parameters[{name!r}]": (labels[name], own)
        for name, own in zip(axes, digests, strict=True)
    }
    # The first axis of a task's name is the word "point".
    unrecorded = [axis for axis, own in enumerate(digests, start=1) if own is None]
    return Checkpoint(folder, "sweep", rng, settings, whole_axes=unrecorded, recheck=recheck)
