import subprocess
import sys
import textwrap

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import graphon_mv as gmv

from reference import turan

ENGINES = {
    "particles": lambda rng: gmv.simulate_limit(
        turan(), [0, 0.5], resolution=3, particles=32, dt=0.1, density=4, paths=2, rng=rng
    ),
    "pnsgd": lambda rng: gmv.pnsgd(turan(), [0, 0.5], n=5, step=0.1, replicas=2, rng=rng),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rng", [None, 2**100, np.random.default_rng(3), np.int64(4)])
def test_a_result_round_trips_and_its_seed_replays_it(engine, rng, tmp_path):
    result = ENGINES[engine](rng)
    gmv.save(result, tmp_path / "new" / "result.nc")
    loaded = gmv.load(tmp_path / "new" / "result.nc")
    xr.testing.assert_identical(loaded, result)
    xr.testing.assert_identical(ENGINES[engine](loaded.attrs["seed"]), result)
    assert loaded.attrs["format_version"] == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_plain_xarray_reads_and_writes_results(engine, tmp_path):
    result = ENGINES[engine](None)
    result.to_netcdf(tmp_path / "result.nc")
    with xr.open_dataset(tmp_path / "result.nc") as opened:
        xr.testing.assert_identical(opened, result)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    result, path = ENGINES["pnsgd"](0), tmp_path / "result.nc"
    gmv.save(result, path)
    with pytest.raises(TypeError, match="note"):
        gmv.save(result.assign_attrs(note={"not": "storable"}), path)
    xr.testing.assert_identical(gmv.load(path), result)
    assert list(tmp_path.iterdir()) == [path]


def test_files_that_cannot_be_read_are_named(tmp_path):
    result, path = ENGINES["pnsgd"](0), tmp_path / "result.nc"
    with pytest.raises(FileNotFoundError, match=r"result\.nc"):
        gmv.load(path)
    gmv.save(result.assign_attrs(format_version=99), path)
    with pytest.raises(ValueError, match="format version 99"):
        gmv.load(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="not a whole netCDF"):
        gmv.load(path)
    with pytest.raises(TypeError, match=r"save\(result, path\)"):
        gmv.save(path, result)


@pytest.mark.skipif(sys.platform == "win32", reason="There is no limit on a file's size.")
def test_a_write_that_the_disk_refuses_leaves_the_process_and_the_old_file(tmp_path):
    source = textwrap.dedent("""
        import errno, gc, resource
        import numpy as np, xarray as xr
        import graphon_mv as gmv
        from graphon_mv import checks

        def no_room(*arguments):
            raise MemoryError

        result = xr.Dataset({f"v{k}": ("i", np.arange(1e5)) for k in range(4)})
        gmv.save(result.isel(i=[1]), "old.nc")
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for guard in checks.require_memory, no_room:
            checks.require_memory = guard
            for size in 0, 3000, 10**6, result.nbytes + 10:
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
                try:
                    gmv.save(result, "old.nc")
                except OSError as error:
                    print(errno.errorcode[error.errno])
                gc.collect()
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
            gmv.save(result, "new.nc")
            assert gmv.load("new.nc").equals(result)
    """)
    command = [sys.executable, "-c", source]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (child.returncode, child.stderr, child.stdout.split()) == (0, "", ["EFBIG"] * 8)
    assert gmv.load(tmp_path / "old.nc").v0.to_numpy().tolist() == [1]
    assert {path.name for path in tmp_path.iterdir()} == {"old.nc", "new.nc"}


def through_a_file(result, folder):
    """``result`` as it comes back, which must be as it went."""
    before = result.copy(deep=True)
    gmv.save(result, folder / "result.nc")
    xr.testing.assert_identical(result, before)
    loaded = gmv.load(folder / "result.nc")
    xr.testing.assert_identical(loaded, result.assign_attrs(format_version=1))
    for name, variable in result.variables.items():
        assert variable.dtype.kind in "OU" or loaded.variables[name].dtype == variable.dtype
    return loaded


@pytest.mark.parametrize("load", [gmv.load, xr.load_dataset])
def test_a_loaded_sweep_can_be_extended(load, tmp_path):
    def sweep(sigmas):
        return gmv.sweep(
            lambda sigma: {"n": sigma, "word": "a" * int(4 / sigma)}, {"sigma": sigmas}
        )

    gmv.save(sweep([1, 2]), tmp_path / "first.nc")
    joined = xr.concat([load(tmp_path / "first.nc"), sweep([0.5, 1.5])], "sigma")
    loaded = through_a_file(joined, tmp_path)
    assert loaded.sigma.to_numpy().tolist() == loaded.n.to_numpy().tolist() == [1, 2, 0.5, 1.5]


SPECIAL = ["L/n", "a b", "a_b", "L_n", ".", "", "_FillValue", "scale_factor", "units", "dtype"]
TEXT = st.text(max_size=4) | st.sampled_from(["days since 2000-01-01", "seconds", "bool"])
NAMES = st.sampled_from([*SPECIAL, "coordinates", "NAME"]) | st.text(max_size=3)
SCALARS = st.one_of(st.booleans(), st.integers(-(2**70), 2**70), st.floats(allow_nan=False), TEXT)
DTYPES = st.sampled_from(["?", "i1", "i8", "u8", "f2", "f4", "f8", "c16", "U3"])
ARRAYS = arrays.arrays(st.sampled_from(["?", "i8", "f4", "U3"]), st.sampled_from([1, 2, (2, 2)]))
ATTRS = st.dictionaries(NAMES, SCALARS | st.lists(SCALARS, max_size=2) | ARRAYS, max_size=2)


@st.composite
def datasets(draw):
    dim, *names = draw(st.lists(NAMES, min_size=2, max_size=4, unique=True))
    result = xr.Dataset(attrs=draw(ATTRS))
    for name in names:
        dims = draw(st.sampled_from([[], [dim], ["other", dim]]))
        values = draw(arrays.arrays(DTYPES, (2,) * len(dims)))
        (result.coords if draw(st.booleans()) else result)[name] = dims, values, draw(ATTRS)
    labels = draw(st.sampled_from([[1, 2], [0.5, 2], ["a", "bc"]]))
    return result.assign_coords({dim: ([dim], labels)}), dim


@settings(max_examples=40)
@given(datasets(), st.sampled_from([0, [1], slice(0), slice(None, None, -1)]))
def test_what_is_saved_is_what_was_in_memory(tmp_path_factory, drawn, part):
    (result, dim), folder = drawn, tmp_path_factory.mktemp("files")
    loaded = through_a_file(result, folder)
    through_a_file(loaded.isel({dim: part}), folder)
    # An outer join leaves gaps in integers, flags and text, and so changes their types.
    wider = [*loaded[dim].to_numpy(), "new" if loaded[dim].dtype.kind == "U" else 0.25]
    through_a_file(loaded.reindex({dim: wider}), folder)


def test_what_a_file_cannot_hold_is_named_and_nothing_is_written(tmp_path):
    result = ENGINES["pnsgd"](0)
    with pytest.raises(TypeError, match=r"variable 'pair'.*reset_index"):
        gmv.save(result.stack(pair=("x", "y")), tmp_path / "result.nc")
    assert not list(tmp_path.iterdir())
    through_a_file(result.stack(pair=("x", "y")).reset_index("pair"), tmp_path)
