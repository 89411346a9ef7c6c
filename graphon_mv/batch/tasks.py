"""Independent tasks, run here or on any executor, and kept in a checkpoint as they finish."""

import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, as_completed
from functools import partial
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import xarray as xr

from graphon_mv.batch.checkpoint import Checkpoint
from graphon_mv.checks import brief
from graphon_mv.progress import progress

Task: TypeAlias = Callable[[], xr.Dataset]
Receiver: TypeAlias = Callable[[str, xr.Dataset], None]


def require_executor(executor: Any) -> Executor | None:
    """Refuse anything but None or an executor."""
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got {brief(executor)}. "
            "Pass, say, ProcessPoolExecutor(4), or client.get_executor() for Dask."
        )
    return executor


def task_rng(seed: int, *key: int) -> np.random.Generator:
    """The stream of one task, which depends on neither the other tasks nor their order."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def run_tasks(
    description: str, tasks: Mapping[str, Task], executor: Executor | None, store: Checkpoint
) -> list[xr.Dataset]:
    """The results of named ``tasks``, in their order.

    A name is a place on a grid, as in ``n64-replica2``. Of the tasks that are already in ``store``,
    a few are repeated before any other begins, and the rest are skipped.
    """
    results = {name: store.get(name) for name in tasks if name in store}

    def check(name: str, result: xr.Dataset) -> None:
        store.require_agreement(name, results[name], result)

    def keep(name: str, result: xr.Dataset) -> None:
        store.put(name, result)
        results[name] = result

    if repeated := {name: tasks[name] for name in store.to_repeat(list(results))}:
        _run_all(f"{description}, repeating", repeated, executor, check)
    waiting = {name: task for name, task in tasks.items() if name not in results}
    _run_all(description, waiting, executor, keep)
    return [results[name] for name in tasks]


def _run_all(
    description: str, tasks: Mapping[str, Task], executor: Executor | None, receive: Receiver
) -> None:
    with progress(description, len(tasks), "task") as bar:

        def finish(name: str, result: xr.Dataset) -> None:
            receive(name, result)
            bar.update()

        if executor is None:
            for name, task in tasks.items():
                finish(name, _run(name, task))
        else:
            _run_on(executor, tasks, finish)


def _run_on(executor: Executor, tasks: Mapping[str, Task], keep: Receiver) -> None:
    pending: dict[Future[xr.Dataset], str] = {}
    try:
        for name, task in tasks.items():
            # Dask merges calls that look equal, so each gets a ticket of its own.
            pending[executor.submit(_Parcel(partial(_run, name, task)), uuid.uuid4().hex)] = name
        for future in as_completed(pending):
            keep(pending.pop(future), future.result())
    finally:  # After a failure or Ctrl-C, nothing new starts, and nothing finished is lost.
        started = [future for future in pending if not future.cancel()]
        for future in started:
            if future.done() and future.exception() is None:
                keep(pending[future], future.result())


def _run(name: str, task: Task) -> xr.Dataset:
    try:
        return task()
    except Exception as error:
        error.add_note(f"This happened in the task {name}.")
        raise


class _Parcel:
    """A task that travels by cloudpickle, since the standard pickle refuses a lambda."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __call__(self, ticket: str) -> xr.Dataset:
        return self._task()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (partial(_unpack_and_run, cloudpickle.dumps(self._task)),)


def _unpack_and_run(packed: bytes) -> xr.Dataset:
    """Unpacking is part of the task, so that a failure there does not break the whole pool."""
    return cloudpickle.loads(packed)()
