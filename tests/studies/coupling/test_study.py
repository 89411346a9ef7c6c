import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xarray as xr

import graphon_mv as gmv
from graphon_mv.studies.coupling.study import coupled_paths

from reference import KNOWN, turan

TIMES = np.linspace(0, 1, 9)


def errors_off(entries, expected):
    return abs(entries.mean() - expected) / (entries.std() / math.sqrt(len(entries)))


def upper(matrix):
    return np.asarray(matrix)[np.triu_indices(len(matrix))]


@pytest.fixture(scope="module")
def study():
    steps = 2.0 ** -np.arange(4, 8)
    return gmv.coupling_study(turan(), TIMES, sizes=[8, 16, 32], steps=steps, replicas=16, rng=0)


@pytest.mark.parametrize(("name", "order"), [("step_rate", 0.5), ("size_rate", -0.5)])
def test_the_gaps_fall_like_square_roots(study, name, order):
    # At these steps the slope in τ still falls short of ½ by about 0.05.
    assert abs(study[name] - order) < (0.1 if name == "step_rate" else 0.2)
    assert study[f"{name}_ci_low"] < study[name] < study[f"{name}_ci_high"]
    assert not study[f"{name}_ci_low"] <= 0 <= study[f"{name}_ci_high"]


def test_the_whole_gap_falls_in_both_and_is_bounded_by_its_parts(study):
    gap = study.gap.isel(time=-1).mean("replica")
    assert (gap.diff("n") < 0).all()
    assert (gap.diff("step") > 0).all()
    assert (study.gap <= study.step_gap + study.size_gap + 1e-12).all()
    assert (study.gap.diff("time") >= 0).all()
    assert not study.gap.sel(time=0).any()


def test_without_walls_or_interaction_the_three_paths_are_one():
    problem = gmv.Problem(-gmv.edge(), gmv.Bernoulli(0.5), sigma=0.5, box=(-20, 20))
    paths = coupled_paths(problem, [0, 1], n=30, step=0.1, rng=0)
    np.testing.assert_allclose(paths.weights, paths.particles, atol=1e-5)
    np.testing.assert_allclose(paths.reflected, paths.particles, atol=1e-12)
    assert errors_off((upper(paths.particles[1] - paths.particles[0]) - 1) ** 2, 0.25) < 4.5
    study = gmv.coupling_study(problem, 1, sizes=[2, 3], steps=[0.1, 0.2], rng=0)
    assert np.isnan([study.step_rate, study.size_rate]).all()


def test_the_step_gap_against_spitzers_formula():
    # From a wall, S - W is how far the path's minimum lies below its minimum on the grid. The
    # variance of that tends to τ/12, and would be far larger if the two did not share the path.
    problem, steps = gmv.Problem(0 * gmv.edge(), 0.0, sigma=1, box=(0, 7)), 64
    paths = coupled_paths(problem, 1, n=80, step=1 / steps, rng=0)
    gaps = upper((paths.reflected - paths.weights)[0])
    on_grid = sum(1 / math.sqrt(2 * math.pi * k * steps) for k in range(1, steps + 1))
    assert errors_off(gaps, math.sqrt(2 / math.pi) - on_grid) < 4.5 < errors_off(gaps, 0)
    assert gaps.min() > -1e-5
    assert gaps.var() * steps == pytest.approx(1 / 12, rel=0.2)


def test_the_size_gap_against_a_formula():
    # For R = edge²/2 the particles' drift is 0, and S - X is ∫ -mean(S) dt in every entry, so it
    # is the gap between an Ornstein-Uhlenbeck process and its own driving noise.
    problem = gmv.Problem(gmv.edge() ** 2 / 2, 0.0, sigma=1, box=(-8, 8))
    study = gmv.coupling_study(problem, 1, sizes=3, steps=0.5, replicas=2000, rng=0)
    noise = (2 * 3 - 1) / 3**3
    expected = noise * (1 - 2 * (1 - math.exp(-1)) + (1 - math.exp(-2)) / 2)
    squares = study.size_gap.to_numpy().ravel() ** 2
    assert errors_off(squares, expected) < 4.5 < errors_off(squares, noise / 3)


def test_an_entrywise_term_feels_the_particle():
    problem = gmv.Problem(gmv.entropy() - gmv.edge(), 0.2, sigma=0.5, box=(0.01, 0.99))
    paths = coupled_paths(problem, [0.25, 2], n=100, step=0.02, rng=0)
    early, late = map(upper, paths.particles)
    assert errors_off(early, KNOWN["entropy"][0]) < 4.5
    assert errors_off(late, KNOWN["entropy"][1]) < 4.5 < errors_off(late, 0.6707)


def test_features_unequal_blocks_and_a_varying_sigma_follow_the_limit():
    def sigma(t, gamma):
        degrees = gamma.mean(0)
        return 0.2 + 0.3 * t + 0.5 * torch.outer(degrees, degrees)

    objective = 3 * gmv.entrywise(torch.square) ** 2 + gmv.triangle() - gmv.edge()
    start = gmv.StepGraphon([[0.9, 0.1], [0.1, 0.6]], [0.25, 0.75])
    problem = gmv.Problem(objective, start, sigma=sigma, box=(0, 1))
    limit = gmv.solve_fokker_planck(problem, 0.25).isel(time=0)
    paths = coupled_paths(problem, 0.25, n=120, step=0.01, rng=0).isel(time=0)
    x = paths.particles.to_numpy()
    blocks = {(0, 0): upper(x[:30, :30]), (0, 1): x[:30, 30:].ravel(), (1, 1): upper(x[30:, 30:])}
    for block, entries in blocks.items():
        mean, variance = float(limit.gamma[block]), float(limit.variance[block])
        assert errors_off(entries, mean) < 4.5
        assert errors_off((entries - mean) ** 2, variance) < 4.5
    assert np.std(paths.reflected - paths.particles) < 0.05 * np.std(x)


def test_loud_noise_splits_the_step():
    problem = gmv.Problem(-gmv.edge(), 0.0, sigma=10, box=(-1, 1))
    x = upper(coupled_paths(problem, 1, n=40, step=0.5, rng=0).particles[0])
    assert errors_off(x**2, 1 / 3) < 4.5
    assert np.abs(x).max() < 1


def test_executor_checkpoint_and_file(tmp_path):
    def run(problem=None, **options):
        call = {"sizes": [3, 4], "steps": [0.05, 0.1], "replicas": 2}
        return gmv.coupling_study(problem or turan(0.5), 0.2, **call, **options)

    serial = run()
    with ThreadPoolExecutor(2) as pool:
        first = run(rng=serial.attrs["seed"], executor=pool, checkpoint=tmp_path / "tasks")
    (tmp_path / "tasks/n4.nc").unlink()
    gmv.save(run(checkpoint=tmp_path / "tasks"), tmp_path / "study.nc")
    xr.testing.assert_identical(first, serial)
    xr.testing.assert_equal(gmv.load(tmp_path / "study.nc"), serial)
    with pytest.raises(ValueError, match=r"differs in: its results.*sigma"):
        run(turan(0.5, sigma=0.3), checkpoint=tmp_path / "tasks")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"problem": turan(sigma=0)}, ValueError, "sigma is too small"),
        ({"problem": turan(sigma=1e-3)}, ValueError, "sigma is too small"),
        ({"times": 0}, ValueError, "times holds only 0"),
        ({"sizes": [4, 4]}, ValueError, "sizes must"),
        ({"steps": []}, ValueError, "steps must"),
        ({"steps": [0.1, -1]}, ValueError, "steps must be positive"),
        ({"steps": [0.1, 2]}, ValueError, "longer than the whole run"),
        ({"steps": 1e-12}, ValueError, "steps=1e-12 takes"),
        ({"sizes": 10**5}, MemoryError, "n=100000"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        gmv.coupling_study(**{"problem": turan(), "times": 1, "sizes": 4, "steps": 0.1} | change)


@pytest.mark.parametrize(
    "call",
    [
        lambda problem: gmv.coupling_study(problem, 0.1, sizes=4, steps=0.05, rng=0),
        lambda problem: gmv.coupled_paths(problem, 0.1, n=4, step=0.05, rng=0),
        lambda problem: gmv.convergence_study(problem, 0.1, sizes=[4, 8], rng=0),
    ],
)
def test_blocks_that_no_grid_refines_get_a_remedy_that_works(call):
    start = gmv.StepGraphon([[0.1, 0.9], [0.9, 0.3]], [1 / np.pi, 1 - 1 / np.pi])
    objective = gmv.functional(lambda w: w.mean() ** 2)
    with pytest.raises(ValueError, match=r"equal cells.* as_step_graphon\(start, 64\)") as caught:
        call(gmv.Problem(objective, start, sigma=0.5, box=(0, 1)))
    assert "resolution" not in str(caught.value)
    call(gmv.Problem(objective, gmv.as_step_graphon(start, 64), sigma=0.5, box=(0, 1)))
