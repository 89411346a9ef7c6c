"""`solve_limit`, and the arguments that every limit engine shares."""

import tracemalloc

import numpy as np
import pytest
import torch

import graphon_mv as gmv

from reference import KNOWN, reflected_moments, turan, worst_rms

TWO = gmv.block_model([[0.2, 0.8], [0.8, 0.2]], [3, 7])


@pytest.mark.parametrize(
    ("sigma", "density", "engine"),
    [
        (0.5, False, "solve_fokker_planck"),
        (0.002, False, "simulate_limit"),
        (0, False, "gradient_flow"),
        (0, True, "simulate_limit"),
    ],
)
def test_it_picks_an_engine_that_gets_there(sigma, density, engine):
    problem = gmv.Problem(gmv.edge(), 0.5, sigma=sigma, box=(0, 1))
    limit = gmv.solve_limit(problem, [0.25, 1], density=density, rng=0)
    exact = [0.25, sigma**2 / 2]
    if sigma > 0.1:
        exact = [reflected_moments(t, 0.5, drift=-1, sigma=sigma, box=(0, 1))[0] for t in (0.25, 1)]
    assert limit.attrs["engine"] == engine
    assert limit.attrs["estimated_error"] <= limit.attrs["tolerance"] == 1e-3
    np.testing.assert_allclose(limit.gamma.values.ravel(), exact, atol=1e-3)


@pytest.mark.parametrize("engine", [gmv.solve_limit, gmv.solve_fokker_planck, gmv.simulate_limit])
def test_an_observed_term_feels_the_entry_and_not_its_mean(engine):
    problem = gmv.Problem(gmv.edge(), 0.5, sigma=0.5, box=(0, 1))
    observe = {"square": gmv.entrywise(torch.square), "same": gmv.entrywise(lambda x: x * x)}
    limit = engine(
        problem, 1, observe=observe, **({"rng": 0} if engine is gmv.simulate_limit else {})
    )
    mean, variance = reflected_moments(1, 0.5, drift=-1, sigma=0.5, box=(0, 1))
    for name in observe:
        error = abs(limit[name].item() - variance - mean**2)
        assert error < 3 * limit[f"{name}_error"].item() + 1e-9 < 3 * limit.attrs["tolerance"]


def test_labels_fall_in_the_starts_own_blocks_in_the_order_given():
    limit = gmv.solve_limit(turan(TWO), 2, labels=[0.9, 0.1, 0.3], tolerance=1e-6)
    exact = np.array([[0.0456022, 0.8931290], [0.8931290, 0.3747512]])
    np.testing.assert_allclose(limit.gamma_at[0], exact[[1, 0, 1]][:, [1, 0, 1]], atol=1e-6)
    assert limit.attrs["label_error"] == 0


def test_a_state_at_rest_has_labels_and_observed_values():
    problem = turan(lambda x, y: np.where((x < 0.5) == (y < 0.5), 0.1, 0.9) - 0.05 * x * y)
    rest = gmv.stationary(problem, labels=[0.2, 0.6], observe={"edges": gmv.edge()})
    np.testing.assert_allclose(rest.gamma_at[0], KNOWN["turan_two_blocks_at_rest"][:2], atol=1e-6)
    assert rest.edges == pytest.approx(np.mean(KNOWN["turan_two_blocks_at_rest"][:2]), abs=1e-6)


def test_a_result_passes_its_error_on_to_a_run_that_starts_from_it(tmp_path):
    gmv.save(gmv.simulate_limit(turan(TWO), 1, rng=0), tmp_path / "first.nc")
    first = gmv.load(tmp_path / "first.nc")
    second = gmv.solve_fokker_planck(turan(first), 0.1)
    error = abs(second.gamma.values - gmv.solve_fokker_planck(turan(TWO), 1.1).gamma.values).max()
    assert second.attrs["start_error"] == first.attrs["estimated_error"]
    assert 1e-5 < error < 3 * second.attrs["estimated_error"]


def test_a_tight_tolerance_keeps_the_plain_cells_and_a_later_run_knows_what_they_lose():
    problem, settings = turan(lambda x, y: np.exp(-x - y)), {"tolerance": 1e-6}
    first, whole = (gmv.solve_limit(problem, t, labels=[0.3, 0.5], **settings) for t in (0.5, 1))
    np.testing.assert_array_equal(first.x, (np.arange(32) + 0.5) / 32)
    second = gmv.solve_limit(turan(first), 0.5, **settings)
    assert (
        1e-6 < worst_rms(second.gamma.values - whole.gamma.values) < second.estimated_error < 3e-4
    )
    # Between its midpoints the first result says nothing, and the error owns up to that.
    second = gmv.solve_limit(turan(first), 0.5, labels=[0.3, 0.5], **settings)
    assert (
        1e-3
        < worst_rms(second.gamma_at.values - whole.gamma_at.values)
        < 2 * second.estimated_error
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"labels": [(0.3, 0.7)]}, ValueError, r"flat list.*pass \[0.3, 0.7\]"),
        ({"labels": [0.5, 2]}, ValueError, r"labels must be.*\[0, 1\]"),
        ({"labels": [np.nan]}, ValueError, "labels must be"),
        ({"labels": [0.5, 0.5]}, ValueError, "labels repeats"),
        ({"labels": "grid"}, TypeError, "labels must hold real numbers"),
        ({"labels": np.linspace(0, 1, 10**5)}, MemoryError, "100,000 labels"),
        ({"observe": [gmv.edge()]}, TypeError, "observe must map names"),
        ({"observe": {"gamma": gmv.edge()}}, ValueError, "cannot use the name 'gamma'"),
        ({"observe": {"a": gmv.edge(), "a_error": gmv.edge()}}, ValueError, "'a_error'"),
        ({"observe": {"a": lambda w: w.mean()}}, TypeError, r"functional\(\)"),
        ({"observe": {"a": gmv.functional(lambda w: (w**2).mean())}}, ValueError, "single entries"),
        ({"tolerance": 1e-14}, ValueError, "finer than rounding"),
        ({"resolution": 50_000}, MemoryError, "resolution=50000"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        gmv.solve_limit(turan(), 1, **options)


def test_a_grid_that_cannot_fit_is_refused_before_anything_is_allocated(monkeypatch):
    monkeypatch.setattr("graphon_mv.checks.available_memory", lambda: (64 * 10**9, "here"))
    tracemalloc.start()
    with pytest.raises(MemoryError, match="resolution=5000"):
        gmv.solve_fokker_planck(turan(), 1, resolution=5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_every_engine_gives_the_ripple_workload_the_same_cells():
    limits = [engine(turan(), 4) for engine in (gmv.solve_limit, gmv.gradient_flow)]
    for limit in limits:
        np.testing.assert_array_equal(limit.x, (np.arange(32) + 0.5) / 32)
        assert 1e-5 < limit.attrs["label_error"] < 1e-3


def test_a_schedule_for_sigma_needs_no_equal_cells():
    start = gmv.block_model([[0.5, 0.5], [0.5, 0.5]], [1, 2**0.5])
    problem = gmv.Problem(gmv.edge(), start, sigma=lambda t, gamma: 0.5, box=(0, 1))
    exact = reflected_moments(1, 0.5, drift=-1, sigma=0.5, box=(0, 1))[0]
    np.testing.assert_allclose(gmv.solve_limit(problem, 1).gamma, exact, atol=1e-3)


def triangles(w):
    return (w @ w * w).mean() / len(w)


@pytest.mark.parametrize(
    "start",
    [
        lambda x, y: 0.2 + 0.6 * (x < 0.3) * (y < 0.3),
        gmv.block_model([[0.2, 0.5], [0.5, 0.9]], [3, 7]),
    ],
)
def test_a_users_function_is_not_interpolated_across_a_jump(start):
    theirs, ours = (
        gmv.gradient_flow(
            gmv.Problem(R, start, sigma=0, box=(0, 1)), 0.5, resolution=16, labels=[0.29, 0.31]
        )
        for R in (gmv.functional(triangles), gmv.triangle())
    )
    np.testing.assert_allclose(theirs.gamma_at, ours.gamma_at, atol=1e-5)


def test_a_users_function_cannot_follow_a_label_that_no_cell_stands_for():
    start = gmv.block_model([[0.2, 0.5], [0.5, 0.9]], [1, 99])
    problem = gmv.Problem(gmv.functional(triangles), start, sigma=0, box=(0, 1))
    assert gmv.solve_limit(problem, 0.1, resolution=1, labels=[0.5]).gamma_at.shape == (1, 1, 1)
    with pytest.raises(ValueError, match=r"labels holds 0\.005.*too thin"):
        gmv.solve_limit(problem, 0.1, resolution=4, labels=[0.005])


def test_errors_are_carried_through_every_continuation():
    first = gmv.solve_limit(turan(), 0.01)
    third = gmv.solve_limit(turan(gmv.solve_limit(turan(first), 0.01)), 0.01, labels=[0.3, 0.11])
    whole = gmv.solve_limit(turan(), 0.03, labels=[0.3, 0.11])
    assert (
        1e-3 < worst_rms(third.gamma_at.values - whole.gamma_at.values) < 2 * third.estimated_error
    )
    noisy = gmv.simulate_limit(turan(0.5), 1, particles=8, dt=0.1, rng=0)
    assert gmv.solve_limit(turan(noisy), 0.1).estimated_error >= noisy.sampling_error


def test_a_continued_run_starts_from_the_density_at_which_the_last_one_ended():
    first = gmv.solve_fokker_planck(turan(0.5), 1, density=True)
    second = gmv.solve_fokker_planck(turan(first), [0, 0.1], density=True)
    np.testing.assert_allclose(second.density[0], first.density[0], atol=0.02)


def test_a_function_of_one_size_has_a_state_at_rest():
    target = torch.full((4, 4), 0.5, dtype=torch.float64)
    objective = gmv.functional(lambda w: (w - target).square().mean()).at_mean()
    rest = gmv.stationary(gmv.Problem(objective, np.full((4, 4), 0.3), sigma=0.2, box=(0, 1)))
    np.testing.assert_allclose(rest.gamma, 0.5, atol=1e-6)
    assert rest.stable


def test_a_users_function_on_thousandths_has_a_stability():
    def by_degrees(w):
        return w.mean() ** 2 - w.mean(0).square().mean() + (w.mean() - 0.5) ** 2

    start = gmv.block_model(np.full((2, 2), 0.5), [257, 256])
    rest = gmv.stationary(gmv.Problem(gmv.functional(by_degrees), start, sigma=0.25, box=(0, 1)))
    assert not rest.stable


def test_many_saved_times_do_not_change_the_cells_or_their_error():
    few, many = (gmv.solve_limit(turan(sigma=0.5), np.linspace(0, 12, k)) for k in (13, 601))
    assert many.sizes["x"] == 32
    assert many.label_error < 3 * few.label_error < 3e-4


def test_a_sigma_that_reads_the_labels_only_for_a_moment_splits_the_blocks():
    def sigma(t, gamma):
        if not 0.05 < t < 0.06:
            return 0.0
        x = (torch.arange(len(gamma)) + 0.5) / len(gamma)
        return torch.outer(x, x)

    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=sigma, box=(-1, 1))
    limit = gmv.solve_limit(problem, 0.1, observe={"square": gmv.entrywise(2)}, rng=0)
    assert limit.square.item() == pytest.approx(0.01 / 9, rel=0.01)


def test_the_variables_are_those_that_particles_could_give_unless_the_density_is_asked_for():
    problem = turan(TWO)
    assert set(gmv.solve_limit(problem, 1)) <= set(gmv.simulate_limit(problem, 1, rng=0))
    energy = gmv.free_energy(problem, gmv.solve_limit(problem, 1, density=True)).item()
    exact = gmv.free_energy(problem, gmv.solve_fokker_planck(problem, 1)).item()
    assert energy == pytest.approx(exact, abs=1e-3)
