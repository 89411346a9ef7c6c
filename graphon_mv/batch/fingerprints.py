"""Short records of settings, by which a checkpoint knows them again.

Lambdas all print alike, so a problem is known by its functions' values on fixed inputs. Computed
values may differ by rounding between machines, so arrays are sketched rather than hashed.
"""

import dataclasses
import hashlib
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.captured import captured_by, code_text, is_installed
from graphon_mv.checks import Array
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.laws import Law, Replicas
from graphon_mv.objectives.objective import Objective
from graphon_mv.problem import Problem

#: Digests, which must be equal, and sketches of arrays, which must be close.
Marks: TypeAlias = list[str | list[float]]

_SAME = 1e-11
_PROBE_SIZE = 12
_PROBE_TIMES = [0, *np.geomspace(1e-3, 1e4, 43)]


class Unopened(NamedTuple):
    """A value whose lists, dicts, sets and counters are left out of its fingerprint."""

    value: Any


def fingerprint(value: Any) -> Marks:
    """The marks of any value."""
    contents = not isinstance(value, Unopened)
    marks: Marks = []
    for kind, group in itertools.groupby(_Walk(contents).marks(value), type):
        items = list(group)
        marks += [_digest(repr(items))] if kind is str else items
    return marks


def same_marks(first: Marks | None, second: Marks | None) -> bool:
    """Whether two fingerprints agree, up to rounding."""
    if first is None or second is None or len(first) != len(second):
        return False
    return all(
        a == b
        if isinstance(a, str) or isinstance(b, str)
        else np.allclose(a, b, rtol=0, atol=_SAME * a[0])
        for a, b in zip(first, second, strict=True)
    )


def problem_settings(problem: Problem, size: int = _PROBE_SIZE) -> dict[str, Any]:
    """The values of a problem's parts on fixed inputs, with matrices of ``size`` rows."""
    matrices = probe_matrices(problem.box, size)
    sigma: Any = problem.sigma
    if callable(sigma):
        sigma = tuple(_outcome(problem.diffusion, t, matrices) for t in _PROBE_TIMES)
    return {
        "objective": _objective_values(problem.objective, matrices),
        "initial": (_law_values(problem.initial), problem.initial.run_labels),
        "sigma": sigma,
        "box": problem.box,
    }


class _Walk:
    def __init__(self, contents: bool) -> None:
        self._contents = contents
        self._open: list[int] = []

    def marks(self, value: Any) -> Iterator[str | list[float]]:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, Number | str | bytes | range | torch.dtype):
            yield repr(value)
        elif isinstance(value, np.ndarray | torch.Tensor) or hasattr(value, "toarray"):
            yield from _sketch(value)
        elif id(value) not in self._open:
            self._open.append(id(value))
            for part in self._parts(value):
                yield from self.marks(part)
            self._open.pop()

    def _parts(self, value: Any) -> Any:
        if isinstance(value, list | dict | set) and not self._contents:
            return ()
        if isinstance(value, xr.Dataset):
            return [(name, value[name].to_numpy()) for name in sorted(value.variables, key=str)]
        if isinstance(value, xr.DataArray):
            return [value.to_dataset(name="values")]
        if isinstance(value, Mapping):
            return value.items()
        if isinstance(value, tuple | list | set | frozenset):
            ordered = value if isinstance(value, tuple | list) else sorted(value, key=repr)
            return [len(value), *ordered]
        if isinstance(value, partial):
            return [value.func, value.args, *sorted(value.keywords.items())]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.FunctionType) and not is_installed(value):
            return [code_text(value.__code__), *captured_by(value, self._contents)]
        return _model_parts(value) or _object_parts(value)


def _model_parts(value: Any) -> list[Any]:
    if isinstance(value, Problem):
        return list(problem_settings(value).values())
    if isinstance(value, Objective):
        return [_objective_values(value, probe_matrices((0, 1), _PROBE_SIZE))]
    if isinstance(value, Law):
        return [_law_values(value)]
    if checks.is_instance(value, "networkx", "Graph"):
        return [repr(value.nodes(data=True)), repr(value.edges(data=True))]
    return []


def _object_parts(value: Any) -> list[Any]:
    """Users' own objects are opened. Those of a library are known by their names."""
    if isinstance(value, torch.nn.Module):
        return [repr(value), *value.state_dict().items()]
    if isinstance(value, types.SimpleNamespace):
        return list(vars(value).items())
    if hasattr(value, "__name__"):
        return [value.__name__, getattr(value, "__wrapped__", None)]
    if dataclasses.is_dataclass(value):
        fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        fields = [] if is_installed(type(value)) else list(getattr(value, "__dict__", {}).items())
    return [type(value).__name__, vars(type(value)).get("__call__"), *fields]


def _objective_values(objective: Objective, matrices: torch.Tensor) -> tuple[Any, ...]:
    return str(objective), _outcome(objective, matrices), _outcome(objective.derivative, matrices)


def _law_values(law: Law) -> tuple[Any, ...]:
    if isinstance(law, Replicas):
        return tuple(map(_law_values, law.starts))
    if law.widths is None:
        x, y = np.random.default_rng(0).random((2, 4096))
    else:
        x, y = Cells(law.widths).labels
    return (law.widths, *law.atoms(x, y, 16))


def probe_matrices(box: tuple[float, float], size: int) -> torch.Tensor:
    """Symmetric matrices whose entries span the box, with a low, a middle and a high mean."""
    shares = np.random.default_rng(0).uniform(0.001, 0.999, (3, size, size)) ** [
        [[3]],
        [[1]],
        [[0.3]],
    ]
    shares = np.triu(shares) + np.triu(shares, 1).swapaxes(1, 2)
    return torch.from_numpy(box[0] + (box[1] - box[0]) * shares)


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    """A user's function need not be defined on the fixed inputs. How it fails is a mark too."""
    try:
        return function(*arguments)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return type(error).__name__


def _sketch(value: Any) -> Iterator[str | list[float]]:
    """The shape, the norm and three random projections."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        yield _digest(repr(value.tolist()))
        return
    array: Array = checks.real_array("A setting", value)
    flat, finite = array.ravel(), np.isfinite(array.ravel())
    yield _digest(repr((array.shape, np.flatnonzero(~finite).tolist(), flat[~finite].tolist())))
    flat, rng = np.where(finite, flat, 0), np.random.default_rng(0)
    yield [float(np.linalg.norm(flat)), *(float(rng.normal(size=len(flat)) @ flat) for _ in "abc")]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
