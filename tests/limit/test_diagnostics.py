import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphon_mv as gmv
from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.fingerprint import fingerprint
from graphon_mv.limit.mean_field import MeanField

from reference import reflected_density, turan

MODEL = {"drift": 1, "sigma": 0.5, "box": (-1, 1)}
RISING = gmv.Problem(-gmv.edge(), 0.2, sigma=0.5, box=(-1, 1))
OBJECTIVES = [
    gmv.triangle() - gmv.edge(),
    gmv.entropy() + 3 * (gmv.edge() - 0.4) ** 2,
    gmv.cycle(4) - gmv.star(2) + gmv.entrywise(lambda x: x**2),
]


@pytest.fixture(scope="module")
def rising():
    return gmv.solve_fokker_planck(RISING, [0, 0.05, 0.5, 2])


@pytest.mark.parametrize("t", [0.05, 0.5, 2])
def test_against_the_eigenfunction_series(rising, t, tmp_path):
    gmv.save(rising, tmp_path / "limit.nc")
    result = gmv.load(tmp_path / "limit.nc").sel(time=t)
    z, weights = np.polynomial.legendre.leggauss(200)
    p = reflected_density(t, 0.2, z, **MODEL).clip(1e-300)
    exact = weights @ (p * (0.125 * np.log(p) - z))
    assert gmv.free_energy(RISING, result).item() == pytest.approx(exact, abs=1e-6)
    forces, walls = (
        gmv.velocity(RISING, result),
        0.125 * reflected_density(t, 0.2, [-1, 1], **MODEL),
    )
    assert [forces.wall_lo.item(), forces.wall_hi.item()] == pytest.approx(walls, abs=1e-6)
    assert forces.total.item() == pytest.approx(1 + walls[0] - walls[1], abs=1e-6)


def test_the_start(rising):
    assert gmv.free_energy(RISING, rising)[0] == np.inf
    assert gmv.velocity(RISING, rising).total[0].item() == 1
    problem = turan(gmv.Bernoulli(0.5))
    assert gmv.velocity(problem, gmv.solve_fokker_planck(problem, 0)).wall_lo.item() == np.inf


@settings(max_examples=4)
@given(st.sampled_from(OBJECTIVES), st.floats(0.2, 1), st.integers(0, 99), st.floats(0.1, 0.9))
def test_the_free_energy_falls_to_that_at_rest(objective, sigma, seed, width):
    values = np.random.default_rng(seed).uniform(0.05, 0.95, (2, 2))
    start = gmv.StepGraphon((values + values.T) / 2, [width, 1 - width])
    problem = gmv.Problem(objective, start, sigma=sigma, box=(0.05, 0.95))
    energy = gmv.free_energy(problem, gmv.solve_fokker_planck(problem, np.linspace(0, 1, 11)))
    assert (np.diff(energy) < 1e-7).all()
    assert energy[1] > energy[-1] > gmv.free_energy(problem, gmv.stationary(problem)) - 1e-7


@pytest.mark.parametrize("engine", [gmv.solve_fokker_planck, gmv.gradient_flow])
@pytest.mark.parametrize("objective", OBJECTIVES[:2])
def test_the_velocity_is_the_slope_of_gamma(engine, objective):
    start = gmv.Quantile(lambda u, x, y: np.where(u < x * y, 0.95, 0.1))
    problem = gmv.Problem(objective, start, sigma=0.3, box=(0.05, 0.95))
    result = engine(problem, [0.299, 0.3, 0.301], resolution=2, tolerance=1e-5)
    slope = (result.gamma[2] - result.gamma[0]).values / 0.002
    assert gmv.velocity(problem, result).total[1].values == pytest.approx(slope, abs=1e-4)


def test_at_rest_the_walls_balance_the_drift():
    problem = turan([[0.1, 0.9], [0.9, 0.1]])
    forces = gmv.velocity(problem, gmv.stationary(problem))
    assert abs(forces.drift).min() > 0.3
    assert abs(forces.total).max() < 1e-8


@pytest.mark.parametrize("diagnostic", [gmv.free_energy, gmv.velocity])
def test_refusals(diagnostic, rising):
    for name, other in [
        ("objective", gmv.Problem(gmv.edge(), 0.2, sigma=0.5, box=(-1, 1))),
        ("sigma", gmv.Problem(-gmv.edge(), 0.2, sigma=0.4, box=(-1, 1))),
        ("box", gmv.Problem(-gmv.edge(), 0.2, sigma=0.5, box=(0, 1))),
    ]:
        with pytest.raises(ValueError, match=f"another problem: its {name}"):
            diagnostic(other, rising)
    with pytest.raises(ValueError, match="solve_fokker_planck or stationary"):
        diagnostic(RISING, rising[["gamma", "variance", "objective"]])
    with pytest.raises(ValueError, match="slice in x or y"):
        diagnostic(RISING, rising.isel(x=0))
    with pytest.raises(TypeError, match="whole xarray"):
        diagnostic(RISING, rising.gamma)


def test_functions_that_print_alike_are_told_apart():
    def problem(power, level):
        objective = gmv.entrywise(lambda x: x**power)
        return gmv.Problem(objective, 0.5, sigma=lambda t, gamma: 1 + level * t, box=(0, 1))

    result = gmv.solve_fokker_planck(problem(2, 1), 0.1, tolerance=1e-4)
    assert gmv.velocity(problem(2, 1), result).drift.item() == pytest.approx(
        -2 * result.gamma.item()
    )
    for name, other in ("objective", problem(3, 1)), ("sigma", problem(2, 2)):
        with pytest.raises(ValueError, match=f"another problem: its {name}"):
            gmv.velocity(other, result)


def test_a_density_that_is_too_sharp_is_refused():
    result = gmv.solve_fokker_planck(RISING, [1e-6, 0.5])
    with pytest.raises(ValueError, match="too sharp to be resolved at t = 1e-06"):
        gmv.free_energy(RISING, result)
    assert np.isfinite(gmv.free_energy(RISING, result.sel(time=0.5)))


def test_a_flow_has_no_free_energy():
    with pytest.raises(ValueError, match="solve_fokker_planck or stationary"):
        gmv.free_energy(RISING, gmv.gradient_flow(RISING, 1))


def test_the_same_problem_in_other_words_is_accepted(rising):
    twin = gmv.Problem(gmv.edge() - 2 * gmv.edge(), 0.9, sigma=0.5, box=(-1, 1))
    assert gmv.free_energy(twin, rising).identical(gmv.free_energy(RISING, rising))


def test_a_run_of_a_sweep_is_matched_with_its_own_problem():
    def solve(sigma):
        return gmv.solve_fokker_planck(turan(0.5, sigma), 0.5)

    swept = gmv.sweep(solve, {"sigma": [0.3, 0.6]})
    energy = gmv.free_energy(turan(0.5, 0.6), swept.sel(sigma=0.6))
    assert energy.item() == gmv.free_energy(turan(0.5, 0.6), solve(0.6)).item()
    with pytest.raises(ValueError, match="another problem: its sigma"):
        gmv.free_energy(turan(0.5, 0.6), swept.sel(sigma=0.3))
    with pytest.raises(ValueError, match="several problems"):
        gmv.free_energy(turan(0.5, 0.6), swept)


def test_columns_in_another_order_than_the_rows_are_refused():
    problem = turan(gmv.StepGraphon([[0.1, 0.9], [0.9, 0.4]], [0.25, 0.75]))
    with pytest.raises(ValueError, match="slice in x or y"):
        gmv.free_energy(problem, gmv.solve_fokker_planck(problem, 0.1).isel(y=[1, 0]))


def test_a_fingerprint_survives_a_sigma_that_fails_on_its_input():
    cells = Cells(np.array([0.3, 0.7]))
    partial = turan(1, lambda t, gamma: (1.9 - t).sqrt() * gamma.mean())
    marks = fingerprint(MeanField(partial, cells), 2)
    assert np.isnan(marks).tolist() == [False] * 11 + [True]


def test_a_result_on_cells_that_the_engine_chose_is_matched_and_weighted():
    problem = turan(lambda x, y: 0.2 + 0.6 * x * y)
    result = gmv.solve_fokker_planck(problem, 0.3, tolerance=1e-5, labels=[0.3])
    coarse, fine = (
        gmv.free_energy(problem, gmv.solve_fokker_planck(problem, 0.3, resolution=m)).item()
        for m in (4, 8)
    )
    assert gmv.free_energy(problem, result).item() == pytest.approx(
        (4 * fine - coarse) / 3, abs=2e-5
    )
