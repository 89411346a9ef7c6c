"""The particle engine against values that are known without it."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torchsde
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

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

DRIFTING = {"drift": 1, "sigma": 1, "box": (-1, 1)}
PUSHED_UP = gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1))
ENTROPY = gmv.entropy() - gmv.edge()


def misses(limit, expected):
    """How many of its own errors Γ is away, at worst. The step's estimated bias is allowed."""
    error = np.abs(limit.gamma.values - np.reshape(expected, limit.gamma.shape))
    return ((error - limit.attrs.get("step_error", 0)) / limit.gamma_stderr.values).max()


@pytest.mark.parametrize("sampling", ["lattice", "independent"])
def test_constant_drift_matches_the_eigenfunction_series(sampling, device):
    times = [0.5, 1, 10]
    limit = gmv.simulate_limit(
        PUSHED_UP,
        times,
        particles=4096,
        replicas=32,
        dt=0.1,
        sampling=sampling,
        device=device,
        rng=0,
    )
    mean, variance = np.transpose([reflected_moments(t, 0, **DRIFTING) for t in times])
    np.testing.assert_allclose(mean, [0.354972962, 0.465239851, 1 / np.tanh(2) - 0.5], atol=1e-8)
    assert misses(limit, mean) < 4.5
    assert misses(limit, mean + 0.02) > 4.5
    np.testing.assert_allclose(limit.variance.squeeze(), variance, atol=4.5 * 0.3 / 2**8.5)


@pytest.mark.parametrize(
    ("problem", "times", "expected"),
    [
        (turan(0.5), [0.5, 1], KNOWN["turan_constant"]),
        (turan(gmv.Bernoulli(0.5)), [0.5, 1], KNOWN["turan_bernoulli"]),
        (
            turan([[0.1, 0.9], [0.9, 0.1]]),
            30,
            np.take(KNOWN["turan_two_blocks_at_rest"], [0, 1, 1, 2]),
        ),
        (
            gmv.Problem(ENTROPY, 0.2, sigma=0.5, box=(0.01, 0.99)),
            [0.25, 2],
            KNOWN["entropy"],
        ),
    ],
)
def test_reference_values_with_no_settings(problem, times, expected):
    limit = gmv.simulate_limit(problem, times, rng=0)
    assert misses(limit, expected) < 4.5
    assert limit.attrs["estimated_error"] <= limit.attrs["tolerance"] == 1e-3 * problem.width


def test_taking_the_entropy_at_the_mean_is_another_limit():
    problem = gmv.Problem(ENTROPY.at_mean(), 0.2, sigma=0.5, box=(0.01, 0.99))
    assert gmv.simulate_limit(problem, 2, rng=0).gamma.item() == pytest.approx(0.6707, abs=1e-3)


@pytest.mark.parametrize("tolerance", [3e-3, None, 4e-4])
def test_the_ripple_workload_reaches_its_tolerance_and_knows_its_error(tolerance):
    limit = gmv.simulate_limit(turan(), RIPPLE_TIMES, resolution=32, tolerance=tolerance, rng=0)
    error = worst_rms(limit.gamma - ripple_gamma())
    assert error < (tolerance or 1e-3)
    in_gamma = np.hypot(limit.attrs["sampling_error"], limit.attrs["step_error"])
    assert 1 / 1.5 < in_gamma / error < 1.5
    assert error / 1.5 < limit.attrs["estimated_error"] <= limit.attrs["tolerance"]
    assert limit.objective[-1] == pytest.approx(
        KNOWN["ripple_triangles"][-1] - KNOWN["ripple_edges"][-1], abs=1e-4
    )


@pytest.mark.parametrize("sampling", ["lattice", "independent"])
def test_error_bars_are_honest_at_every_time(sampling):
    limit = gmv.simulate_limit(
        turan(), RIPPLE_TIMES, particles=256, dt=0.02, sampling=sampling, rng=1
    )
    errors = limit.gamma.values - ripple_gamma()
    for error, bar in zip(errors, limit.gamma_stderr.values, strict=True):
        assert 1 / 1.4 < worst_rms(bar) / worst_rms(error) < 1.4


@pytest.mark.parametrize(
    ("scheme", "steps", "order"),
    [
        ("projection", [1 / 64, 1 / 256], 0.5),
        ("mirror", [1 / 32, 1 / 128], 1),
        ("bridge", [1 / 8, 1 / 32], 2),
    ],
)
def test_weak_orders(scheme, steps, order):
    exact = gmv.solve_fokker_planck(turan(), 1, resolution=4).gamma
    settings = {"resolution": 4, "particles": 2**16, "scheme": scheme, "rng": 0}
    errors = [
        worst_rms(gmv.simulate_limit(turan(), 1, dt=dt, **settings).gamma - exact) for dt in steps
    ]
    assert np.log(errors[0] / errors[1]) / np.log(4) == pytest.approx(order, rel=0.15)


def test_torchsde_agrees_with_the_kernel_and_tells_another_sigma_apart():
    settings = {"resolution": 3, "particles": 1024, "replicas": 16, "dt": 0.005, "rng": 0}
    folded = gmv.simulate_limit(turan(), [0.25, 0.5], scheme="torchsde", **settings)
    assert "local_time_lo" not in folded
    assert misses(folded, gmv.simulate_limit(turan(), [0.25, 0.5], **settings).gamma.values) < 6
    assert (
        misses(folded, gmv.simulate_limit(turan(sigma=0.35), [0.25, 0.5], **settings).gamma.values)
        > 6
    )


def test_as_sde_keeps_nothing_from_one_call_to_the_next():
    problem = gmv.Problem(gmv.triangle(), gmv.ripple, sigma=0, box=(0, 1))
    sde = gmv.as_sde(problem, resolution=8, particles=1)
    with torch.inference_mode():
        first = sde.f(0, sde.y0)
    # DR is quadratic.
    for each in sde, pickle.loads(pickle.dumps(sde)):
        torch.testing.assert_close(each.f(0, sde.y0 / 2), first / 4)


def test_stock_torchsde_integrates_as_sde():
    problem = gmv.Problem(
        ENTROPY, gmv.Quantile(lambda u, x, y: 0.1 + u / 5), sigma=0.5, box=(0.01, 0.99)
    )
    sde = gmv.as_sde(problem, resolution=2, particles=10_000, rng=0)
    bm = torchsde.BrownianInterval(0, 0.25, sde.y0.shape, sde.y0.dtype, entropy=0, dt=2**-8)
    ys = torchsde.sdeint(sde, sde.y0, [0, 0.25], bm=bm, method="euler", dt=2**-8)
    exact = gmv.solve_fokker_planck(problem, [0, 0.25], resolution=2)
    allowed = 4.5 * exact.variance.max().item() ** 0.5 / 100 + 2e-3  # 2e-3 for Euler's bias.
    np.testing.assert_allclose(sde.gamma(ys), exact.gamma, atol=allowed)


@pytest.mark.parametrize("scheme", ["bridge", "mirror"])
def test_a_step_that_crosses_the_box_many_times(scheme):
    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=10, box=(-1, 1))
    limit = gmv.simulate_limit(problem, 1, particles=2**14, dt=1, scheme=scheme, density=8, rng=0)
    np.testing.assert_allclose(limit.density, 0.5, atol=0.005)
    np.testing.assert_allclose([limit.local_time_lo, limit.local_time_hi], 24.917, atol=0.02)


def test_steps_are_split_as_soon_as_sigma_jumps():
    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=lambda t, gamma: 10.0 * (t > 1), box=(-1, 1))
    limit = gmv.simulate_limit(problem, [1, 2], particles=2**12, dt=1, rng=0)
    assert limit.local_time_lo[-1].item() == pytest.approx(24.917, abs=0.02)


def test_without_noise_the_wall_takes_up_the_drift(device):
    limit = gmv.simulate_limit(gmv.Problem(-gmv.edge(), 0, sigma=0, box=(-1, 1)), 3, device=device)
    found = [limit[name].item() for name in ("gamma", "local_time_hi", "local_time_lo", "variance")]
    assert found == pytest.approx([1, 2, 0, 0], abs=1e-12)


def test_half_of_a_bernoulli_start_rests_on_the_wall():
    problem = gmv.Problem(-gmv.edge(), gmv.Bernoulli(0.5), sigma=0, box=(0, 1))
    np.testing.assert_allclose(
        gmv.simulate_limit(problem, [0, 0.5, 1]).gamma.squeeze(), [0.5, 0.75, 1]
    )


def test_the_entropy_may_start_on_its_wall(device):
    problem = gmv.Problem(gmv.entropy(), 0.01, sigma=0.5, box=(0.01, 0.99))
    limit = gmv.simulate_limit(problem, 0.1, device=device, rng=0)
    assert limit.gamma.item() == pytest.approx(
        gmv.solve_fokker_planck(problem, 0.1).gamma.item(), abs=1e-3
    )


@pytest.mark.parametrize(
    ("dt", "steps"), [(0.1, 10), (np.float32(0.01), 100), (float(np.float32(0.01)), 100)]
)
def test_no_sliver_step(dt, steps):
    assert gmv.simulate_limit(turan(0.5), 1, particles=32, dt=dt).attrs["steps"] == steps


def test_it_steps_onto_a_saved_time():
    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=2, box=(-100, 100))
    limit = gmv.simulate_limit(problem, [0.05, 1], particles=4096, dt=0.1, rng=0)
    np.testing.assert_allclose(limit.variance.squeeze(), [0.2, 4], rtol=0.005)


def test_memory_follows_the_saves_and_not_the_steps():
    def peak(steps):
        tracemalloc.start()
        gmv.simulate_limit(turan(0.5), [0, 0.5, 1], particles=8, dt=1 / steps, rng=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(10)
    assert peak(3000) < peak(100) + 20_000


@given(
    drift=st.floats(-5, 5),
    sigma=st.floats(0, 3),
    place=st.sampled_from([0, 0.3, 1]),
    lo=st.floats(-100, 100),
    particles=st.sampled_from([1, 37, 1500]),
    sampling=st.sampled_from(["lattice", "independent"]),
)
def test_box_monotone_local_times_and_skorokhod_identity(
    drift, sigma, place, lo, particles, sampling
):
    problem = gmv.Problem(-drift * gmv.edge(), lo + place, sigma=sigma, box=(lo, lo + 1))
    times = np.array([0, 0.1, 0.3])
    limit = gmv.simulate_limit(
        problem,
        times,
        resolution=3,
        particles=particles,
        dt=0.05,
        sampling=sampling,
        paths=2,
        rng=0,
    )
    for name in "gamma", "path", "law_value":
        assert lo <= limit[name].min() <= limit[name].max() <= lo + 1
    for name in "local_time_lo", "local_time_hi", "path_local_time_lo", "path_local_time_hi":
        assert (limit[name].diff("time") >= 0).all()
    np.testing.assert_array_equal(limit.gamma, limit.gamma.values.swapaxes(1, 2))
    noise = (
        limit.gamma - (lo + place) - drift * limit.time - limit.local_time_lo + limit.local_time_hi
    )
    assert abs(noise).max() <= 5 * sigma * (0.3 / (16 * particles)) ** 0.5 + 1e-5


def test_seeds_and_forms_of_times():
    def run(times, seed, **extras):
        return gmv.simulate_limit(
            turan(), times, resolution=2, particles=64, dt=0.1, rng=seed, **extras
        )

    expected = run([0, 0.1, 0.2, 0.3], 1)
    xr.testing.assert_identical(run(torch.linspace(0, 0.3, 4), 1), expected)
    xr.testing.assert_equal(run(expected.time, 1, paths=3).gamma, expected.gamma)
    assert (run(0.3, 1 + 2**32).gamma != run(0.3, 1).gamma).all()
    assert (expected.gamma_stderr[1:] > 0).all()


def test_the_density_is_the_law_of_x(device):
    limit = gmv.simulate_limit(
        PUSHED_UP, 0.5, particles=2**14, dt=0.1, density=20, device=device, rng=0
    )
    fine = np.linspace(-1, 1, 2001)
    exact = (
        reflected_density(0.5, 0, (fine[1:] + fine[:-1]) / 2, **DRIFTING).reshape(20, -1).mean(1)
    )
    np.testing.assert_allclose(limit.density.squeeze(), exact, atol=0.01)


def test_tagged_particles_follow_the_law_at_their_labels(device):
    labels = [(0.1, 0.9)] * 4000 + [(0.2, 0.1)] * 4000
    problem = turan(gmv.Bernoulli([[0.1, 0.9], [0.9, 0.3]]))
    limit = gmv.simulate_limit(problem, [0, 1], paths=labels, device=device, rng=0)
    assert set(limit.path[0].values) == {0, 1}
    for tags, cell in (slice(4000), (0, 1)), (slice(4000, None), (0, 0)):
        for path, mean in ("path", "gamma"), ("path_local_time_hi", "local_time_hi"):
            values = limit[path].values[-1, tags]
            assert abs(values.mean() - limit[mean].values[-1][cell]) < 4.5 * stats.sem(values)


def test_going_on_from_a_result_keeps_the_law_and_from_gamma_drops_it(tmp_path):
    gmv.save(gmv.simulate_limit(turan(), [0.5, 1], rng=0), tmp_path / "first.nc")
    first, exact = gmv.load(tmp_path / "first.nc"), ripple_gamma()[2]
    assert worst_rms(gmv.simulate_limit(turan(first), 1, rng=1).gamma - exact) < 1e-3
    assert worst_rms(gmv.simulate_limit(turan(first.gamma[-1]), 1, rng=1).gamma - exact) > 1e-2
    with pytest.raises(ValueError, match="only at its own last time"):
        turan(first.sel(time=0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scheme": "brige"}, "Did you mean 'bridge'"),
        ({"sampling": "sobol"}, "sampling must be one of"),
        ({"sampling": "lattice", "scheme": "torchsde"}, "does not offer"),
        ({"tolerance": 1e-3, "dt": 0.1}, "either it or them"),
        ({"tolerance": 1e-9}, "tolerance=1e-09 needs .* solve_limit"),
        ({"particles": 0}, "particles must be"),
        ({"particles": 1e9, "dt": 0.1}, r"needs [\d,.]+ GB"),
        ({"resolution": 10**6}, r"resolution=1000000 needs"),
        ({"replicas": 1}, "replicas=1"),
        ({"dt": 1e-12}, "dt=1e-12 takes"),
        ({"paths": [0.1, 0.2, 0.3]}, "paths must be"),
        ({"density": -1}, "density must be"),
    ],
)
def test_bad_input_is_refused_before_any_long_work(change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        gmv.simulate_limit(turan(), 1, **change)


def test_a_run_that_turns_non_finite_says_when(device):
    problem = gmv.Problem(
        -gmv.edge() + 0.01 * (0.7 - gmv.edge()) ** 1.5, 0.2, sigma=0.01, box=(0, 1)
    )
    # The edge density rises by 0.5 to the end of the domain, at a speed between 1 and 1.011.
    with pytest.raises(ValueError, match=r"NaN or infinite by t = 0\.(49|50)"):
        gmv.simulate_limit(problem, 1, particles=64, dt=0.01, device=device)


@pytest.mark.parametrize(
    ("objective", "time", "expected"),
    [
        (gmv.entrywise(lambda x: (x - 0.4).abs()), 50, 0.4),
        (1e6 * (gmv.edge() - 0.5) ** 2, 1, 0.5),
    ],
    ids=["a kink, then rest", "implicit steps"],
)
def test_every_kind_of_step_runs_on_an_accelerator(objective, time, expected, accelerator):
    problem = gmv.Problem(objective, 0.6, sigma=0.002, box=(0, 1))
    limit = gmv.simulate_limit(problem, time, particles=32, density=4, device=accelerator, rng=0)
    assert limit.gamma.item() == pytest.approx(expected, abs=1e-4)
    assert limit.attrs["steps"] < 400
