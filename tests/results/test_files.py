from pathlib import Path

import numpy as np
import pytest
import xarray as xr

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


def test_files_of_format_1_open_whole_and_runs_go_on_from_them():
    folder = Path(__file__).parents[1] / "data/format-1"
    results = {path.stem: gmv.load(path) for path in folder.glob("*.nc")}
    for name, result in results.items():
        with xr.open_dataset(folder / f"{name}.nc") as stored:
            assert set(result.variables) >= set(stored.variables)
    # Each is triangle - edge from the constant 0.5, up to t = 0.5.
    for name in "particles", "fokker_planck":
        assert results[name].gamma[-1].item() == pytest.approx(0.56234713, abs=1e-3)
        later = gmv.solve_fokker_planck(turan(results[name]), 0.5)
        assert later.gamma.item() == pytest.approx(0.57110393, abs=1e-3)
    again = gmv.pnsgd(turan(results["pnsgd"]), 0, step=0.1, replicas=2)
    np.testing.assert_array_equal(again.weights[:, 0], results["pnsgd"].weights[:, -1])
    assert results["study"].attrs["verdict"] == "converges"
