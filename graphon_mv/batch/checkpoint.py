"""A folder of finished tasks, which only the call that began it may continue."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.repeats import differences, tasks_to_repeat
from graphon_mv.checks import Seed
from graphon_mv.errors import RefusalError
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.results.files import load, save
from graphon_mv.results.provenance import provenance

Folder: TypeAlias = str | os.PathLike[str] | None

_SETTINGS = "settings.nc"
_REMEDY = (
    "Nothing in it was changed, and load reads its results. To start again, name a new folder."
)


class Checkpoint:
    """The seed of a call and its finished tasks. With no folder it keeps nothing.

    Parameters
    ----------
    settings
        The data that tell the tasks apart, such as sizes and steps, by name. They must be as they
        were. What all tasks share, such as the problem, need not be here: a repeat shows it.
    whole_axes
        As in `tasks_to_repeat`.
    recheck
        Whether finished tasks are repeated at all.
    """

    def __init__(
        self,
        folder: Folder,
        study: str,
        rng: Seed,
        settings: Mapping[str, Any],
        *,
        whole_axes: Collection[int] = (),
        recheck: bool = True,
    ) -> None:
        self.seed = checks.seed_from(rng)
        self._study, self._whole_axes, self._recheck = study, whole_axes, recheck
        self._folder = None if folder is None else _as_folder(folder)
        if self._folder is None:
            return
        attrs = provenance(study, seed=self.seed)
        given = {"study": study, "graphon_mv version": attrs["graphon_mv_version"], **settings}
        digests = {name: digest(value) for name, value in given.items()}
        if not (self._folder / _SETTINGS).exists():
            self._begin(self._folder, attrs | {"settings": json.dumps(digests)})
        record = load(self._folder / _SETTINGS).attrs
        if "settings" not in record:
            raise self._refusal("was not begun by this version of graphon_mv")
        stored, seed = json.loads(record["settings"]), int(record["seed"])
        differ = [name for name in digests | stored if digests.get(name) != stored.get(name)]
        if rng is not None and seed != self.seed:
            differ.append(f"rng (it was {seed})")
        if differ:
            names = "study" if "study" in differ else ", ".join(differ)
            raise self._refusal(f"was made by a call that differs in: {names}")
        self.seed = seed
        self._stamp = hashlib.sha256(f"{seed}{record['settings']}".encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return self._folder is not None and self._path(name).exists()

    def get(self, name: str) -> xr.Dataset:
        """The stored result of a task."""
        result = load(self._path(name))
        if result.attrs.pop("checkpoint", None) != f"{name} {self._stamp}":
            raise self._refusal(f"holds a {name}.nc that another call or task made")
        return result

    def put(self, name: str, result: xr.Dataset) -> None:
        """Store the result of a task."""
        if self._folder is not None:
            save(result.assign_attrs(checkpoint=f"{name} {self._stamp}"), self._path(name))

    def to_repeat(self, finished: list[str]) -> list[str]:
        """The tasks that must agree with their stored results before the call goes on."""
        return tasks_to_repeat(finished, self._whole_axes) if self._recheck else []

    def require_agreement(self, name: str, stored: xr.Dataset, repeated: xr.Dataset) -> None:
        """Refuse the folder if the task ``name`` has given something else this time."""
        if differ := differences(stored, repeated):
            hint = (
                " If function has not changed, but returns timings or has randomness of its own, "
                "pass recheck=False."
            )
            raise self._refusal(
                f"was made by a call that differs in: its results. The task {name} was repeated, "
                f"and gave another {', '.join(differ[:4])}",
                hint if self._study == "sweep" else "",
            )

    def _refusal(self, fault: str, hint: str = "") -> RefusalError:
        return RefusalError(f"checkpoint={str(self._folder)!r} {fault}.", _REMEDY + hint)

    def _begin(self, folder: Path, attrs: dict[str, Any]) -> None:
        for stranger in folder.glob("*.nc"):
            raise self._refusal(f"holds {stranger.name}, but no {_SETTINGS} to say what made it")
        save(xr.Dataset(attrs=attrs), folder / _SETTINGS)

    def _path(self, name: str) -> Path:
        return Path(self._folder or "", f"{name}.nc")


def digest(value: Any) -> str | None:
    """A hash of plain data. It is None for anything else, which may hold code."""
    try:
        return hashlib.sha256(json.dumps(_as_json(value)).encode()).hexdigest()
    except TypeError:
        return None


def _as_json(value: Any) -> Any:
    if checks.is_instance(value, "torch", "Tensor"):
        return [str(value.dtype), _as_json(checks.real_array("A tensor", value))]
    if isinstance(value, float | np.floating):
        return _as_json(np.array(value))
    if type(value) is np.ndarray and value.dtype.kind == "f":
        # The last digits of a computed grid depend on the processor, so 12 of 16 are kept.
        fractions, exponents = np.frexp(value.astype(np.float64))
        kept = np.ldexp(np.round(np.ldexp(fractions, 40)), exponents - 40)
        return [value.shape, hashlib.sha256(kept.tobytes()).hexdigest()]
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return _as_json(value.tolist())
    if isinstance(value, Real | os.PathLike):
        return repr(value)
    if isinstance(value, StepGraphon):
        return _as_json([value.values, value.widths])
    if checks.is_instance(value, "networkx", "Graph"):
        return _as_json([value.graph, list(value.nodes(data=True)), list(value.edges(data=True))])
    if isinstance(value, dict):
        return _as_json(list(value.items()))
    if isinstance(value, list | tuple | range):
        return [_as_json(item) for item in value]
    return value


def _as_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise TypeError(f"checkpoint must be the path of a folder, got {checks.brief(folder)}.")
    path = Path(folder).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"checkpoint={str(folder)!r} is a file. Name a folder, new or resumed.")
    return path
