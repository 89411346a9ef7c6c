"""A folder of finished tasks, which only the call that began it may continue."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import xarray as xr

from graphon_mv import checks
from graphon_mv.batch.fingerprints import Marks, fingerprint, same_marks
from graphon_mv.checks import Seed
from graphon_mv.results.files import load, save
from graphon_mv.results.provenance import provenance

Folder: TypeAlias = str | os.PathLike[str] | None

_SETTINGS = "settings.nc"
_REMEDY = "Pass another folder as checkpoint, or delete this one to start again."


class Checkpoint:
    """The seed of a call and its finished tasks. With no folder it keeps nothing.

    Parameters
    ----------
    settings
        Gives, by name, everything but the seed that the numbers depend on. It is called only if
        there is a folder, since it may run users' functions.
    lenient
        The name of a setting that may differ. `changed` then says whether it does.
    """

    def __init__(
        self,
        folder: Folder,
        study: str,
        rng: Seed,
        settings: Callable[[], Mapping[str, Any]],
        lenient: str = "",
    ) -> None:
        self.seed, self.changed = checks.seed_from(rng), False
        self._folder = None if folder is None else _as_folder(folder)
        if self._folder is None:
            return
        attrs = provenance(study, seed=self.seed)
        given = {"study": study, "graphon_mv version": attrs["graphon_mv_version"], **settings()}
        marks = {name: fingerprint(value) for name, value in given.items()}
        if not (self._folder / _SETTINGS).exists():
            self._begin(self._folder, marks, attrs)
        record = load(self._folder / _SETTINGS)
        if "fingerprints" not in record.attrs:
            raise self.refusal(f"holds a {_SETTINGS} that is not a checkpoint's")
        stored, seed = json.loads(record.attrs["fingerprints"]), int(record.attrs["seed"])
        differ = [n for n in marks | stored if not same_marks(marks.get(n), stored.get(n))]
        if rng is not None and seed != self.seed:
            differ.append(f"rng (it was {seed})")
        foreign = [name for name in differ if name != lenient]
        if foreign:
            names = "study" if "study" in foreign else ", ".join(foreign)
            raise self.refusal(f"was made by a call that differs in: {names}")
        self.seed, self.changed = seed, bool(differ)
        self._stamp = hashlib.sha256(f"{seed}{record.attrs['fingerprints']}".encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return self._folder is not None and self._path(name).exists()

    def get(self, name: str) -> xr.Dataset:
        """The stored result of a task."""
        result = load(self._path(name)).drop_encoding()
        if result.attrs.pop("checkpoint", None) != f"{name} {self._stamp}":
            raise self.refusal(f"holds a {name}.nc that another call or task made")
        return result

    def put(self, name: str, result: xr.Dataset) -> None:
        """Store the result of a task."""
        if self._folder is not None:
            save(result.assign_attrs(checkpoint=f"{name} {self._stamp}"), self._path(name))

    def refusal(self, fault: str) -> ValueError:
        """The error for a folder that this call may not continue."""
        return ValueError(f"checkpoint={str(self._folder)!r} {fault}. {_REMEDY}")

    def _begin(self, folder: Path, marks: Mapping[str, Marks], attrs: dict[str, Any]) -> None:
        for stranger in folder.glob("*.nc"):
            raise self.refusal(f"holds {stranger.name}, but no {_SETTINGS} to say what made it")
        save(xr.Dataset(attrs=attrs | {"fingerprints": json.dumps(marks)}), folder / _SETTINGS)

    def _path(self, name: str) -> Path:
        return Path(self._folder or "", f"{name}.nc")


def _as_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise TypeError(f"checkpoint must be the path of a folder, got {checks.brief(folder)}.")
    path = Path(folder).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise ValueError(f"checkpoint={str(folder)!r} is a file. Name a folder, new or resumed.")
    return path
