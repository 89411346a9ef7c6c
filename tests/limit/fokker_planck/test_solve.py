import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import graphon_mv as gmv

from reference import (
    KNOWN,
    RIPPLE_TIMES,
    reflected_density,
    reflected_moments,
    ripple_gamma,
    turan,
    worst_rms,
)

solve = gmv.solve_fokker_planck
TWO_BLOCKS = [[0.1, 0.9], [0.9, 0.1]]


def drifting(drift, start, sigma, box):
    return gmv.Problem(-drift * gmv.edge(), start, sigma=sigma, box=box)


def entropic(objective, start=0.2):
    return gmv.Problem(objective - gmv.edge(), start, sigma=0.5, box=(0.01, 0.99))


@pytest.mark.parametrize(
    ("problem", "times", "expected"),
    [
        (
            drifting(1, 0, 1, (-1, 1)),
            [0.5, 1, 1e6],
            [0.354972962, 0.465239851, 1 / np.tanh(2) - 0.5],
        ),
        (turan(0.5), [0.5, 1], KNOWN["turan_constant"]),
        (turan(gmv.Bernoulli(0.5)), [0.5, 1], KNOWN["turan_bernoulli"]),
        (turan(TWO_BLOCKS), [1e5], KNOWN["turan_two_blocks_at_rest"][:2]),
        (entropic(gmv.entropy()), [0.25, 2], KNOWN["entropy"]),
    ],
)
def test_reference_values(problem, times, expected):
    assert solve(problem, times).gamma[:, 0].values.ravel() == pytest.approx(expected, abs=1e-6)


def test_the_drift_taken_at_gamma_is_another_limit():
    assert solve(entropic(gmv.entropy().at_mean()), 2).gamma.item() == pytest.approx(
        0.6707, abs=1e-4
    )


@pytest.mark.parametrize("tolerance", [1e-3, 1e-5, None])
def test_the_estimate_covers_the_error_on_the_ripple_workload(tolerance):
    result = solve(turan(), RIPPLE_TIMES, resolution=32, tolerance=tolerance)
    error = worst_rms(result.gamma - ripple_gamma())
    assert error <= result.estimated_error <= (tolerance or 1e-6)
    assert result.estimated_error < 30 * error
    if tolerance is None:
        edges = np.array(KNOWN["ripple_edges"])
        triangles = np.array(KNOWN["ripple_triangles"])
        assert result.objective.values == pytest.approx(triangles - edges, abs=1e-6)


@settings(max_examples=8)
@given(
    st.floats(0.1, 6) | st.floats(-6, -0.1),
    st.floats(0, 1),
    st.floats(0.2, 5),
    st.sampled_from([(0, 1), (-1, 1), (100, 100.05)]),
    st.floats(-3, 0),
)
def test_a_constant_drift_against_the_eigenfunction_series(push, share, sigma, box, exponent):
    width = box[1] - box[0]
    model = {"drift": push * sigma**2 / width, "sigma": sigma, "box": box}
    start, times = box[0] + share * width, np.array([1, 5]) * 10**exponent * (width / sigma) ** 2
    result = solve(drifting(start=start, **model), times)
    mean, variance = np.transpose([reflected_moments(t, start, **model) for t in times])
    assert result.gamma.values.ravel() == pytest.approx(mean, abs=1e-6 * width, rel=0)
    assert result.variance.values.ravel() == pytest.approx(variance, abs=1e-6 * width**2)
    pushed = (result.local_time_lo - result.local_time_hi).values.ravel()
    assert start + model["drift"] * times + pushed == pytest.approx(mean, abs=2e-6 * width, rel=0)


def test_tiny_times_from_a_wall():
    times = np.array([0, 1e-8, 1e-6, 1e-3])
    result = solve(drifting(0, 0, 1, (0, 1)), times)
    assert result.gamma.values.ravel() == pytest.approx(np.sqrt(2 * times / np.pi), abs=1e-6)
    assert result.local_time_lo.values == pytest.approx(result.gamma.values, abs=1e-6)


def test_a_time_too_early_to_resolve_is_refused():
    with pytest.raises(ValueError, match="times holds 1e-11, too early"):
        solve(drifting(0, 0, 1, (0, 1)), [1e-11, 1])


def test_a_start_on_a_wall_with_a_strong_outward_drift_stays_inside():
    result = solve(drifting(5, 1, 0.5, (-1, 1)), [0, 0.01, 1])
    assert result.gamma.max() <= 1
    assert result.gamma[-1].item() == pytest.approx(1 - 0.5**2 / 10, abs=1e-6)
    assert solve(entropic(gmv.entropy(), 0.01), 0.1).gamma.item() > 0.01


def test_noise_that_crosses_the_box_many_times():
    result = solve(drifting(0, 0, 10, (-1, 1)), 1, density=4)
    assert result.density.values == pytest.approx(0.5, abs=1e-6)
    for side in result.local_time_lo, result.local_time_hi:
        assert side.item() == pytest.approx(25 - 1 / 12, abs=1e-5)


def test_local_times_go_on_at_rest():
    result = solve(drifting(1, 0, 1, (-1, 1)), [1e5, 2e5])
    assert result.local_time_lo.diff("time").item() == pytest.approx(1e5 / np.expm1(4), rel=1e-6)


def test_small_noise_far_from_the_walls():
    result = solve(drifting(0.1, 0.3, 0.01, (0, 1)), 0.05)
    assert result.gamma.item() == pytest.approx(0.305, abs=1e-6)
    assert result.variance.item() == pytest.approx(0.05 * 0.01**2, rel=0.01)


def test_a_narrow_density_that_runs_into_a_wall():
    result = solve(drifting(1, 0.5, 0.025, (0, 1)), 0.7)
    assert result.gamma.item() == pytest.approx(1 - 0.025**2 / 2, abs=result.estimated_error + 1e-9)


def test_the_density_is_averaged_over_bins():
    model = {"drift": 1, "sigma": 0.5, "box": (-1, 1)}
    result = solve(drifting(start=0.1, **model), [0, 0.02, 1], density=10).squeeze()
    nodes, weights = np.polynomial.legendre.leggauss(30)
    for t in 0.02, 1:
        points = (result.value.values[:, None] + 0.1 * nodes).ravel()
        exact = reflected_density(t, 0.1, points, **model).reshape(10, -1) @ weights / 2
        assert result.density.sel(time=t).values == pytest.approx(exact, abs=1e-5)
    assert result.density[0].values.tolist() == [0] * 5 + [5] + [0] * 4


@pytest.mark.parametrize("c", [0.01, 100])
def test_a_change_of_the_clock(c):
    def gamma(c):
        objective = c * (gmv.triangle() - gmv.edge())
        problem = gmv.Problem(objective, TWO_BLOCKS, sigma=0.25 * c**0.5, box=(0, 1))
        return solve(problem, np.array([0.5, 2]) / c).gamma.values

    assert gamma(c) == pytest.approx(gamma(1), abs=1e-9)


def test_unequal_blocks_match_their_refinement():
    unequal = solve(turan(gmv.StepGraphon(TWO_BLOCKS, [0.25, 0.75])), 1).gamma.values
    blocks = [0, 1, 1, 1]
    refined = solve(turan(np.array(TWO_BLOCKS)[np.ix_(blocks, blocks)]), 1).gamma.values
    assert refined[:, :2, :2] == pytest.approx(unequal, abs=1e-6)


def test_a_stiff_penalty():
    problem = gmv.Problem(50 * (gmv.edge() - 0.5) ** 2, 0.3, sigma=0.2, box=(0, 1))
    times = np.array([0.005, 0.02])
    exact = 0.5 - 0.2 * np.exp(-100 * times)  # The walls are out of reach.
    assert solve(problem, times).gamma.values.ravel() == pytest.approx(exact, abs=1e-6)


def test_a_quantile_function_that_jumps():
    jumping = gmv.Quantile(lambda u, x, y: 1.0 * (u > 1 - gmv.ripple(x, y)))
    result, exact = (
        solve(turan(start), [0, 0.5], resolution=3).gamma.values
        for start in (jumping, gmv.Bernoulli(gmv.ripple))
    )
    assert result == pytest.approx(exact, abs=1e-6)


def test_a_uniform_start_stays_uniform():
    problem = drifting(0, gmv.Quantile(lambda u, x, y: u), 0.3, (0, 1))
    result = solve(problem, [0.01, 1], resolution=1, density=7)
    assert result.density.values == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("start", "pause"), [(gmv.ripple, 1), (gmv.Bernoulli(gmv.ripple), 1e-6)])
def test_going_on_from_a_result(start, pause):
    first = solve(turan(start), pause, resolution=4)
    unbroken = solve(turan(start), pause + np.array([0, 0.01, 1]), resolution=4).gamma.values
    assert solve(turan(first), [0, 0.01, 1]).gamma.values == pytest.approx(unbroken, abs=1e-6)
    assert (first.law_value.diff("atom") >= 0).all()
    assert first.law_weight.min() > -1e-6
    assert worst_rms(solve(turan(first.gamma[-1]), 1).gamma.values - unbroken[-1]) > 1e-3


@pytest.mark.parametrize(("before", "after", "when"), [(0.5, 0.15, 0.7), (0.15, 1, 0.5)])
def test_a_sigma_that_jumps(before, after, when):
    result = solve(turan(0.1, lambda t, gamma: before if t < when else after), [0.5, 1])
    pieces = solve(turan(solve(turan(0.1, before), when), after), 1 - when)
    assert result.gamma[-1].item() == pytest.approx(pieces.gamma.item(), abs=1e-6)


def test_annealing_without_drift_is_a_change_of_time():
    annealed = solve(drifting(0, 0.1, lambda t, gamma: t * torch.exp(-t), (0, 1)), 12)
    plain = solve(drifting(0, 0.1, 1, (0, 1)), 0.25)  # ∫t²·exp(-2t) dt
    assert annealed.gamma.item() == pytest.approx(plain.gamma.item(), abs=1e-6)


def test_a_matrix_of_sigmas_that_parts_equal_cells_late():
    levels = torch.tensor([[0.4, 0.6], [0.6, 1.0]], dtype=torch.float64)
    problem = drifting(1, 0.2, lambda t, gamma: levels if t > 0.1 else 0.4, (0, 1))
    gamma = solve(problem, 10, resolution=2).gamma.values[0]
    theta = 2 / levels.numpy() ** 2
    assert gamma == pytest.approx(1 / -np.expm1(-theta) - 1 / theta, abs=1e-6)


def test_rounding_does_not_break_the_symmetry_of_a_constant_start():
    objective = gmv.triangle() - 10 * gmv.path(3) + 10 * gmv.edge() ** 2 - gmv.edge()
    problem = gmv.Problem(objective, 0.5, sigma=0.3, box=(0, 1))
    gamma = solve(problem, 20, resolution=7).gamma.values
    assert np.ptp(gamma) == 0
    assert gamma.mean() == pytest.approx(solve(turan(0.5, 0.3), 20).gamma.item(), abs=1e-6)
    tilted = gmv.Problem(objective, lambda x, y: 0.5 + 1e-3 * x * y, sigma=0.3, box=(0, 1))
    assert np.ptp(solve(tilted, 2, resolution=2, tolerance=1e-2).gamma.values) > 0.3


def test_an_unstable_state_is_followed_only_while_rounding_is_small():
    problem = gmv.Problem(-2 * gmv.edge() ** 2, 0, sigma=1, box=(-1, 1))
    assert solve(problem, 2).gamma.item() == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="unstable state, which amplifies rounding"):
        solve(problem, 15, tolerance=1e-4)


@pytest.mark.parametrize("sigma", [0, 0.005, 1e-6, lambda t, gamma: 0.2 * torch.exp(-2 * t)])
def test_too_little_noise_is_refused(sigma):
    way_out = "gradient_flow" if sigma == 0 else "solve_limit"
    with pytest.raises(ValueError, match=f"sigma is too small.*Use {way_out}"):
        solve(turan(sigma=sigma), RIPPLE_TIMES, resolution=8)


def test_a_singular_drift_says_when():
    with pytest.raises(ValueError, match=r"NaN or infinite by t = 0\.4"):
        solve(gmv.Problem(gmv.edge() ** 0.5, 0.5, sigma=0.5, box=(-1, 1)), 3)


@pytest.mark.parametrize("engine", [solve, gmv.gradient_flow])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"times": [1, 0.5]}, ValueError, "times must increase"),
        ({"times": -1}, ValueError, "times"),
        ({"tolerance": 0}, ValueError, "tolerance must be positive"),
        ({"tolerance": 1e-15}, ValueError, "finer than rounding"),
        ({"resolution": 10**6}, MemoryError, "resolution"),
        ({"problem": gmv.edge()}, TypeError, "problem must be a Problem"),
    ],
)
def test_bad_arguments(engine, arguments, error, message):
    with pytest.raises(error, match=message):
        engine(**{"problem": turan(), "times": 1} | arguments)


@pytest.mark.parametrize("engine", [solve, gmv.gradient_flow])
def test_forms_of_times_and_files(engine, tmp_path):
    result = engine(turan(TWO_BLOCKS), [0, 0.1, 0.2])
    xr.testing.assert_equal(engine(turan(TWO_BLOCKS), torch.linspace(0, 0.2, 3)), result)
    assert engine(turan(TWO_BLOCKS), 0).gamma.values[0].tolist() == TWO_BLOCKS
    gmv.save(result, tmp_path / "limit.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "limit.nc"), result)


def test_a_steep_well_takes_few_steps_and_ends_in_its_gibbs_law():
    well = gmv.entrywise(lambda x: (x * x - 1) ** 2 - x / 4)
    limit = gmv.solve_fokker_planck(gmv.Problem(well, 0.1, sigma=1, box=(-2.5, 2.5)), 100)
    x, weights = np.polynomial.legendre.leggauss(400)
    x = 2.5 * x
    mean = np.average(x, weights=weights * np.exp(-2 * ((x * x - 1) ** 2 - x / 4)))
    assert limit.gamma.item() == pytest.approx(mean, abs=5e-6)
    assert limit.attrs["steps"] < 1000  # An explicit drift would take tens of thousands.


def test_an_observed_term_whose_slope_is_infinite_on_the_walls():
    result = solve(drifting(0, 0.3, 1, (0, 1)), 20, observe={"entropy": gmv.entropy()})
    assert result.entropy.item() == pytest.approx(-0.5, abs=1e-6)  # That of the uniform law.


def test_a_density_far_too_sharp_for_the_modes_is_refused_and_left_to_particles():
    """The nearest edge is ten standard deviations away, but 704 and 768 modes put 0.3% past it."""
    problem = gmv.Problem(0.1 * gmv.edge(), -0.7311, sigma=0.0165, box=(-1, 1))
    with pytest.raises(ValueError, match="the first density needs about"):
        gmv.solve_fokker_planck(problem, 0.01, density=7, tolerance=2e-3)
    limit = gmv.solve_limit(problem, 0.01, density=7, rng=0)
    assert limit.density.values.ravel()[0] * 2 / 7 == pytest.approx(1, abs=1e-4)
