"""Results on disk, as netCDF."""

import io
import os
import tempfile
from pathlib import Path

import xarray as xr

from graphon_mv import checks
from graphon_mv.results.netcdf import from_stored, to_stored
from graphon_mv.results.provenance import FORMAT_VERSION


def save(result: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write ``result`` to a netCDF file, from which `load` gives the same Dataset back.

    If the write fails, ``result`` and a file already at ``path`` are as they were.
    """
    if not isinstance(result, xr.Dataset):
        raise TypeError(
            f"result must be an xarray.Dataset, got {type(result).__name__}. "
            "The call is save(result, path)."
        )
    target = Path(path).expanduser().resolve()
    if target.is_dir() or str(path).endswith(os.sep):
        raise ValueError(f"path {str(path)!r} is a folder. Name a file in it, such as result.nc.")
    stored = to_stored(result)
    stored.attrs.setdefault("format_version", FORMAT_VERSION)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The draft sits beside the target, because only a rename within one file system is atomic.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
            draft = Path(folder, "draft")
            _write(stored, draft)
            draft.replace(target)
    except OSError as error:
        error.add_note(f"Nothing was written to {str(path)!r}. The result can be saved elsewhere.")
        raise


def _write(stored: xr.Dataset, draft: Path) -> None:
    """HDF5 crashes the process after a write that fails, so it writes to memory and we to disk."""
    image = io.BytesIO()
    with draft.open("wb") as file:
        try:
            checks.require_memory(1.5 * stored.nbytes, "A copy of the result", "")
        except MemoryError:
            # With no room for a copy, the disk's space is claimed first: 1 MiB is for the headers.
            for _ in range(stored.nbytes // 2**20 + 2):
                file.write(bytes(2**20))
            file.flush()
            stored.to_netcdf(draft, engine="h5netcdf")
        else:
            stored.to_netcdf(image, engine="h5netcdf")
            file.write(image.getbuffer())
            file.flush()
        os.fsync(file.fileno())


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a result into memory and close its file. No code is run from the file."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"path {str(path)!r} is not a file.")
    try:
        stored = xr.load_dataset(source, engine="h5netcdf")
    except PermissionError:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"path {str(path)!r} is not a whole netCDF-4 file: {error}") from error
    written = stored.attrs.get("format_version", FORMAT_VERSION)
    if written > FORMAT_VERSION:
        raise ValueError(
            f"path {str(path)!r} has format version {written}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade graphon_mv."
        )
    return from_stored(stored)
