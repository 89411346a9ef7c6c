"""Files written by version 0.1.0 open whole, and are still of use.

Unless a test says otherwise, each is of triangle - edge with σ = 0.25, from 0.5, up to t = 0.5.
"""

from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

import graphon_mv as gmv

from reference import KNOWN, turan

FOLDER = Path(__file__).parents[1] / "data/format-1"
BLOCKS = gmv.StepGraphon([[0.1, 0.9], [0.9, 0.4]], [0.25, 0.75])


def old(name):
    return gmv.load(FOLDER / f"{name}.nc")


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.nc")))
def test_it_opens_whole_and_can_be_saved_again(name, tmp_path):
    result = old(name)
    xr.testing.assert_identical(result, xr.load_dataset(FOLDER / f"{name}.nc"))
    with h5py.File(FOLDER / f"{name}.nc") as file:
        assert {*result.variables, *result.dims} == set(file)
    gmv.save(result, tmp_path / "again.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "again.nc"), result)


@pytest.mark.parametrize("name", ["particles", "fokker_planck", "sweep"])
def test_a_limit_goes_on(name):
    result = old(name).sel(sigma=0.25, start="flat") if name == "sweep" else old(name)
    assert result.gamma[-1].item() == pytest.approx(KNOWN["turan_constant"][0], abs=1e-3)
    later = gmv.solve_fokker_planck(turan(result), 0.5)
    assert later.gamma.item() == pytest.approx(KNOWN["turan_constant"][1], abs=1e-3)


def test_a_flow_goes_on_and_a_state_at_rest_stays():
    """The flow is from BLOCKS."""
    later, whole = gmv.gradient_flow(turan(old("flow")), 0.5), gmv.gradient_flow(turan(BLOCKS), 1)
    np.testing.assert_allclose(later.gamma, whole.gamma, atol=1e-5)
    stayed = gmv.solve_fokker_planck(turan(old("stationary")), 1)
    assert stayed.gamma.item() == pytest.approx(old("stationary").gamma.item(), abs=1e-5)


@pytest.mark.parametrize(("name", "replicas"), [("pnsgd", 2), ("coupled_paths", None)])
def test_a_finite_run_goes_on(name, replicas):
    again = gmv.pnsgd(turan(old(name)), 0, step=0.1, replicas=replicas)
    np.testing.assert_array_equal(again.weights.isel(time=0), old(name).weights.isel(time=-1))


def test_the_diagnostics_know_their_problems():
    problem, swept = turan(0.5), old("sweep").sel(sigma=0.25, start="flat")
    energies = [gmv.free_energy(problem, run)[-1].item() for run in (old("fokker_planck"), swept)]
    now = gmv.free_energy(problem, gmv.solve_fokker_planck(problem, 0.5)).item()
    assert energies == pytest.approx([now, now], abs=1e-5)
    assert gmv.free_energy(problem, old("stationary")) < now
    assert abs(gmv.velocity(problem, old("stationary")).total).max() < 1e-8
    slope = 1 - 3 * (BLOCKS.values * BLOCKS.widths) @ BLOCKS.values
    np.testing.assert_allclose(gmv.velocity(problem, old("flow")).total[0], slope)
    with pytest.raises(ValueError, match="another problem: its sigma"):
        gmv.free_energy(turan(0.5, 0.3), old("stationary"))


def test_the_diagnostics_know_a_problem_of_lambdas():
    def problem(growth):
        objective = gmv.functional(lambda w: (w @ w).mean() / len(w))
        objective += 0.3 * gmv.entrywise(lambda x: x**2)
        return gmv.Problem(
            objective, BLOCKS, sigma=lambda t, gamma: 0.3 + growth * t * gamma.mean(), box=(0, 1)
        )

    assert np.isfinite(gmv.velocity(problem(0.2), old("functions")).total).all()
    with pytest.raises(ValueError, match="another problem: its sigma"):
        gmv.velocity(problem(0.21), old("functions"))


def test_a_comparison_comes_out_the_same():
    xr.testing.assert_allclose(gmv.compare(old("coupled_paths"), old("flow")), old("comparison"))
    assert gmv.compare(old("fokker_planck"), old("particles")).l2.max() < 1e-3


def test_they_can_be_drawn():
    assert old("study").attrs["verdict"] == "converges"
    gmv.plot.gaps(old("study"))
    gmv.plot.comparison(old("flow"), old("coupled_paths"), time=0.5)
    for name in "stationary", "pnsgd", "particles":
        gmv.plot.kernel(old(name))
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    pyplot.close("all")
    assert len(figures) == 5
    assert all(figure.axes[0].has_data() for figure in figures)
