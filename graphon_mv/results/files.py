"""Results on disk, as netCDF."""

import os
import tempfile
from pathlib import Path

import xarray as xr

from graphon_mv.results.provenance import FORMAT_VERSION


def save(result: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write ``result`` to a netCDF file. If that fails, a file already at ``path`` is intact."""
    if not isinstance(result, xr.Dataset):
        raise TypeError(
            f"result must be an xarray.Dataset, got {type(result).__name__}. "
            "The call is save(result, path)."
        )
    target = Path(path).expanduser().resolve()
    if target.is_dir() or str(path).endswith(os.sep):
        raise ValueError(f"path {str(path)!r} is a folder. Name a file in it, such as result.nc.")
    target.parent.mkdir(parents=True, exist_ok=True)
    stamped = result.assign_attrs({"format_version": FORMAT_VERSION} | result.attrs)
    # The draft sits beside the target, because only a rename within one file system is atomic.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        draft = Path(folder, target.name)
        stamped.to_netcdf(draft, engine="h5netcdf")
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a result into memory and close its file. No code is run from the file."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"path {str(path)!r} is not a file.")
    try:
        result = xr.load_dataset(source, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise ValueError(f"path {str(path)!r} is not a whole netCDF-4 file: {error}") from error
    written = result.attrs.get("format_version", FORMAT_VERSION)
    if written > FORMAT_VERSION:
        raise ValueError(
            f"path {str(path)!r} has format version {written}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade graphon_mv."
        )
    return result
