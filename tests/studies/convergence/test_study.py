from functools import cache

import networkx as nx
import numpy as np
import pytest
import torch
import xarray as xr

import graphon_mv as gmv

from reference import reflected_moments, turan

TIMES = [0.5, 1, 2]
SMALL, MEDIUM = [16, 32, 64, 128], [32, 64, 128, 256]
BLOCKS = gmv.StepGraphon([[0.1, 0.9], [0.9, 0.3]], [0.3, 0.7])


@cache
def ripple_limit(sigma=0.25, resolution=128):
    engine = gmv.solve_fokker_planck if sigma else gmv.gradient_flow
    return engine(turan(sigma=sigma), TIMES, resolution=resolution, tolerance=1e-4)


def study(problem=None, times=TIMES, **settings):
    return gmv.convergence_study(problem or turan(), times, **{"sizes": SMALL, "rng": 0} | settings)


def test_the_default_study_converges_at_the_rate_of_noise(tmp_path):
    result = gmv.convergence_study(turan(), TIMES, rng=0)
    assert result.verdict == "converges"
    assert result.cut_lower.sizes == {"n": 5, "replica": 4, "time": 3}
    np.testing.assert_array_equal(result.step, 1 / np.array([32, 64, 128, 256, 512]))
    assert result.rate_ci_low < result.rate < result.rate_ci_high
    assert abs(result.rate + 0.5) < 0.15
    assert (result.cut_lower <= result.cut_upper).all()
    assert result.reference_error < result.gap.sel(n=512).mean() / 3
    assert result.l2_predicted.sel(time=2) == pytest.approx(0.2527, abs=1e-4)
    # Clipping widens the box by 1.3% at n = 512.
    np.testing.assert_allclose(result.l2.sel(n=512).mean("replica"), result.l2_predicted, rtol=0.02)
    assert result.floor_bound < result.floor_margin < 0.004
    assert f"floor_bound = {result.floor_bound:.2g}" in result.reason
    assert result.nbytes < 100_000
    gmv.save(result, tmp_path / "study.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "study.nc"), result)


class TestThePostersTheorems:
    def test_pgd_converges_to_the_gradient_flow_at_first_order(self):
        result = study(turan(sigma=0))
        assert result.verdict == "converges"
        assert result.limit_engine == "gradient_flow"
        assert result.rate == pytest.approx(-1, abs=0.1)
        assert np.isnan([result.rate_ci_low, result.rate_ci_high]).all()
        assert result.floor_z == -np.inf
        assert result.reference_error < result.gap.min() / 3
        np.testing.assert_allclose(result.l2_predicted, 0, atol=1e-12)

    def test_minibatch_sgd_converges_to_the_same_flow(self):
        result = study(turan(sigma=0), batch=4, replicas=12)
        assert result.verdict == "converges"
        assert result.limit_engine == "gradient_flow"
        assert result.gap.std("replica").min() > 0
        assert result.rate_ci_low - 0.15 < -0.5 < result.rate_ci_high + 0.15

    @pytest.mark.parametrize("noise", ["gaussian", "rademacher", "uniform"])
    def test_pnsgd_converges_to_gamma(self, noise):
        result = study(noise=noise, batch=16, replicas=8, limit=ripple_limit())
        assert (result.verdict, result.noise) == ("converges", noise)
        assert abs(result.rate + 0.5) < 0.15


class TestWrongClaims:
    @pytest.mark.parametrize("sigma", [0, 0.35])
    def test_the_limit_of_another_sigma(self, sigma):
        assert study(sizes=MEDIUM, limit=ripple_limit(sigma)).verdict == "does not converge"

    def test_a_limit_that_is_only_slightly_off(self):
        def problem(sigma):
            objective = gmv.cycle(4) + 0.5 * gmv.star(2) - 0.8 * gmv.edge()
            return gmv.Problem(objective, lambda x, y: x * y, sigma=sigma, box=(0, 1))

        true, wrong = (gmv.solve_limit(problem(sigma), [0.5, 1]) for sigma in (0.3, 0.36))
        assert study(problem(0.3), [0.5, 1], limit=true).verdict == "converges"
        result, off = study(problem(0.3), [0.5, 1], limit=wrong), gmv.compare(true, wrong).l2.max()
        assert result.verdict == "does not converge"
        assert result.floor.item() == pytest.approx(off.item(), abs=0.003)
        assert result.floor_bound > off

    def test_an_error_that_averages_out_over_the_blocks(self):
        problem, signs = turan(0.5), (-1.0) ** np.arange(32)
        true = gmv.solve_limit(problem, 0.5).gamma.item()
        result = study(problem, 0.5, limit=([0.5], true + 0.02 * np.outer(signs, signs)[None]))
        assert result.verdict == "unresolved"
        assert result.floor_bound == pytest.approx(0.02, rel=0.3)

    def test_a_step_that_shrinks_but_not_to_zero(self):
        problem = gmv.Problem(-gmv.edge(), 0.9, sigma=0.5, box=(0, 1))
        assert study(problem, 0.25, step=lambda n: 0.005 + 1 / n).verdict != "converges"
        table = {n: 1 / n for n in SMALL}
        assert study(problem, 0.25, step=table.get).verdict == "converges"

    def test_a_fixed_step_is_caught_although_the_gap_falls(self):
        result = gmv.convergence_study(turan(), TIMES, step=0.1, limit=ripple_limit(), rng=0)
        assert result.verdict == "does not converge"
        assert result.rate_ci_high < 0

    def test_sizes_too_small_to_show_a_floor_do_not_give_converges(self):
        for rng in range(2):
            assert study(step=0.1, limit=ripple_limit(), rng=rng).verdict != "converges"
            assert study(limit=ripple_limit(0.35), rng=rng).verdict != "converges"

    @pytest.mark.parametrize("batch", [None, 8])
    def test_a_flow_that_is_too_fast(self, batch):
        faster = gmv.Problem(1.2 * turan().objective, gmv.ripple, sigma=0, box=(0, 1))
        flow = gmv.gradient_flow(faster, TIMES, resolution=128, tolerance=1e-4)
        result = study(turan(sigma=0), limit=flow, batch=batch, replicas=12)
        assert result.verdict == "does not converge"

    def test_pgd_with_a_fixed_step(self):
        result = study(turan(BLOCKS, 0), sizes=[10, 20, 40], step=0.1)
        assert (result.verdict, result.floor_z) == ("does not converge", np.inf)


class TestUnresolved:
    @pytest.mark.parametrize("resolution", [1, 2, 5, 8])
    def test_few_cells(self, resolution):
        result = study(limit=ripple_limit(resolution=resolution))
        assert result.verdict == "unresolved"
        assert "reference's error" in result.reason

    @pytest.mark.parametrize(
        "settings",
        [
            {"particles": 4, "dt": 0.02},
            {"particles": 64, "dt": 0.02, "replicas": 1, "sampling": "independent"},
            {"particles": 4096, "dt": 0.1, "scheme": "projection"},
        ],
    )
    def test_few_particles_or_long_steps(self, settings):
        problem = turan(BLOCKS)
        result = study(problem, limit=gmv.simulate_limit(problem, TIMES, rng=0, **settings))
        assert result.verdict == "unresolved"
        assert result.reference_solver_error > result.gap.sel(n=128).mean() / 3

    def test_enough_particles_resolve_it(self):
        problem = turan(BLOCKS)
        limit = gmv.simulate_limit(problem, TIMES, particles=4096, dt=0.02, rng=0)
        assert study(problem, limit=limit).verdict == "converges"

    @pytest.mark.parametrize("replicas", [1, 2])
    def test_few_replicas(self, replicas):
        result = study(turan(0.5), replicas=replicas)
        assert result.verdict == "unresolved"
        assert "3 replicas" in result.reason

    def test_a_grid_that_misplaces_the_blocks(self):
        problem = turan(BLOCKS, 0)
        result = study(
            problem, sizes=[20, 40, 80], limit=gmv.gradient_flow(problem, TIMES, resolution=32)
        )
        assert result.verdict == "unresolved"


class TestRounding:
    def test_the_bias_is_that_of_a_start_whose_blocks_fit_the_grid(self):
        """Both starts give the same matrices at n = 16 and 32, but only one is rounded."""
        fitting = gmv.StepGraphon(BLOCKS.values, [5 / 16, 11 / 16])
        rounded, exact = (study(turan(start, 0), sizes=[16, 32]) for start in (BLOCKS, fitting))
        assert rounded.gap.min() > 2 * exact.gap.min()
        np.testing.assert_allclose(rounded.block_difference, exact.block_difference, atol=1e-3)

    @pytest.mark.parametrize("sizes", [[10, 20, 43], [11, 23, 45], [20, 41, 82], [17, 34, 68]])
    def test_what_is_left_is_eulers_error_of_order_one_over_n(self, sizes):
        result = study(turan(BLOCKS, 0), sizes=sizes)
        assert result.floor_z == -np.inf
        assert np.ptp(np.log(result.bias.data * sizes)) < 0.7

    def test_a_jump_in_a_function_is_no_floor(self):
        problem = turan(lambda x, y: BLOCKS(x, y), 0)
        flow = gmv.gradient_flow(problem, TIMES, resolution=100, tolerance=1e-4)
        assert study(problem, sizes=[10, 20, 43], limit=flow).verdict != "does not converge"

    def test_a_wrong_claim_about_blocks_still_fails(self):
        wrong = gmv.solve_fokker_planck(turan(BLOCKS, 0.35), TIMES, tolerance=1e-4)
        assert study(turan(BLOCKS), limit=wrong).verdict == "does not converge"


class TestWithoutNoise:
    drifting = gmv.Problem(-gmv.edge(), 0.2, sigma=0, box=(0, 1))

    def test_an_exact_algorithm_converges_and_has_no_rate(self):
        result = study(self.drifting, [0, 0.5, 1])
        assert result.verdict == "converges"
        assert np.isnan(result.rate)

    def test_the_gap_between_iterates_is_their_lag(self):
        times, sizes = np.array([0, 0.3, 0.501]), np.array(SMALL)[:, None]
        result = study(self.drifting, times, step=lambda n: 1 / n, replicas=1)
        lag = times - np.floor(times * sizes) / sizes
        np.testing.assert_allclose(result.cut_lower[:, 0], lag, atol=1e-12)
        assert result.verdict == "converges"

    @pytest.mark.parametrize("sizes", [SMALL, [10, 20, 52, 90, 131], [25, 40, 161]])
    def test_blocks_that_the_grid_rounds_are_no_floor(self, sizes):
        assert study(turan(BLOCKS, 0), sizes=sizes).floor_z == -np.inf

    def test_the_interpolated_reference_agrees_with_a_closed_form(self):
        problem = gmv.Problem(-gmv.edge(), lambda x, y: np.sin(3 * x * y), sigma=0, box=(-1, 3))
        result = study(problem, [0, 1], sizes=[16, 32, 64])
        assert result.limit_resolution < result.limit_interpolated_resolution
        run = gmv.pnsgd(problem, 1, n=64, step=1 / 64).weights[0]
        exact = gmv.as_step_graphon(lambda x, y: np.sin(3 * x * y) + 1, 256)
        expected = gmv.compare(run, exact).cut_lower.item()
        assert result.gap[-1, 0] == pytest.approx(expected, rel=0.05)
        assert result.verdict == "converges"


def test_particles_are_the_reference_where_sigma_is_too_small_for_a_density():
    result = study(turan(BLOCKS, 0.002), sizes=[10, 20, 40, 80])
    assert (result.limit_engine, result.verdict) == ("simulate_limit", "converges")


def test_a_faint_noise_beside_a_stable_state_is_not_rejected():
    """p′ = 10(0.3 - 3p² + 3p³) stops at its first root, which a long step leaps over."""
    objective = 10 * (gmv.triangle() - 0.75 * gmv.cycle(4) - 0.3 * gmv.edge())
    result = study(gmv.Problem(objective, 0, sigma=0.002, box=(0, 1)), 20, sizes=[16, 32, 64])
    assert result.gap.sel(n=64).max() < 2e-3
    assert result.verdict != "does not converge"  # By t = 20 the smallest systems have split.


def test_the_l2_level_is_the_standard_deviation_of_the_reflected_walk():
    result = study(gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1)), [0, 1], sizes=[4, 8])
    variance = reflected_moments(1, 0, drift=1, sigma=1, box=(-1, 1))[1]
    np.testing.assert_allclose(result.l2_predicted, [0, np.sqrt(variance)], atol=1e-4)


def test_the_rates_interval_holds_its_level():
    problem, seeds = gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1)), 150
    limit = gmv.solve_fokker_planck(problem, 0.25)
    settings = {"sizes": [3, 12], "step": lambda n: 0.25 / n, "limit": limit}
    runs = [study(problem, 0.25, rng=rng, **settings) for rng in range(seeds)]
    rates, low, high = np.array([[r.rate, r.rate_ci_low, r.rate_ci_high] for r in runs]).T
    slack = 4.5 * np.sqrt(0.95 * 0.05 / seeds)
    assert ((low < rates.mean()) & (rates.mean() < high)).mean() > 0.95 - slack
    # An interval of a third of the width must fail, so it is not too wide either.
    assert (np.abs(rates - rates.mean()) < (high - low) / 6).mean() < 0.95 - 3 * slack


class TestOwnAlgorithm:
    @staticmethod
    def descent(n, times, rng, sigma=0.25):
        labels = (np.arange(n) + 0.5) / n
        w, saved = gmv.ripple(labels[:, None], labels), []
        for k in range(1, round(times[-1] * n) + 1):
            z = np.triu(rng.normal(size=(n, n)))
            w = (w - (3 * w @ w / n - 1) / n + sigma * (z + np.triu(z, 1).T) / n**0.5).clip(0, 1)
            saved += [w] * (k / n in times)
        return np.array(saved)

    def test_gets_the_same_verdicts(self):
        assert study(simulate=self.descent, limit=ripple_limit()).verdict == "converges"
        quiet = study(simulate=lambda *a: self.descent(*a, sigma=0.1), limit=ripple_limit())
        assert quiet.verdict == "does not converge"

    def test_identical_replicas_need_no_error_bars(self):
        result = study(
            turan(sigma=0),
            sizes=[8, 16, 32],
            replicas=2,
            simulate=lambda *a: self.descent(*a, sigma=0),
        )
        np.testing.assert_allclose(
            result.gap, study(turan(sigma=0), sizes=[8, 16, 32], replicas=2).gap, rtol=1e-3
        )
        assert result.verdict == "converges"

    @pytest.mark.parametrize(
        "form",
        [
            lambda run: run,
            lambda run: run.weights,
            lambda run: run.weights.to_numpy(),
            lambda run: torch.tensor(run.weights.to_numpy()),
            lambda run: (run.time.to_numpy(), run.weights.to_numpy()),
            lambda run: [nx.from_numpy_array(w) for w in run.weights.to_numpy()],
        ],
    )
    def test_its_gaps_are_those_of_compare(self, form):
        def run(n):
            return gmv.pnsgd(turan(), TIMES, n=n, step=0.05, rng=1)

        limit = ripple_limit(resolution=8)
        result = study(sizes=[6, 24], replicas=1, limit=limit, simulate=lambda n, *_: form(run(n)))
        expected = gmv.compare(run(24), limit)
        for name in "cut_lower", "cut_upper", "l2":
            np.testing.assert_allclose(result[name][-1, 0], expected[name], rtol=1e-8)


def test_the_recorded_seed_replays_and_a_task_does_not_depend_on_the_others():
    settings = {"problem": turan(0.5), "replicas": 2}
    first = study(sizes=[4, 8], rng=None, **settings)
    xr.testing.assert_identical(study(sizes=np.array([8, 4]), rng=first.seed, **settings), first)
    more = study(turan(0.5), sizes=range(4, 13, 4), replicas=3, rng=first.seed)
    np.testing.assert_allclose(more.gap[:2, :2], first.gap, atol=1e-4)
    assert len(np.unique(more.gap)) == more.gap.size


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"nosie": "uniform"}, TypeError, "no argument 'nosie'. Did you mean 'noise'"),
        ({"replica": 3}, TypeError, "Did you mean 'replicas'"),
        ({"noise": "gausian"}, ValueError, "Did you mean 'gaussian'"),
        ({"labels": np.linspace(0, 1, 16)}, ValueError, "labels must .* n=32"),
        ({"sizes": 64}, ValueError, "sizes must hold 2 or more"),
        ({"sizes": [8, 8, 16]}, ValueError, "without repeats"),
        ({"sizes": [8, 10**6]}, ValueError, "sizes=.* past the limit"),
        ({"step": lambda n: 1 - n / 64}, ValueError, r"step\(64\) must be positive"),
        ({"step": 1e-12}, ValueError, "step=1e-12 takes"),
        ({"times": 0}, ValueError, "times holds only 0"),
        ({"executor": 4}, TypeError, "executor must be"),
        ({"limit": ([0.5, 2], [gmv.ripple] * 2)}, ValueError, r"limit lacks the times \[1.\]"),
        ({"simulate": lambda n: 0}, TypeError, r"function of \(n, times, rng\)"),
        ({"simulate": lambda *_: 0, "step": 0.1}, ValueError, "step would do nothing"),
        ({"simulate": lambda *_: None}, TypeError, r"simulate\(n=16\) gave None"),
        ({"simulate": lambda *_: np.zeros((3, 5, 5))}, ValueError, "matrices of 5 rows"),
        ({"simulate": lambda n, *_: np.zeros((2, n, n))}, ValueError, "must pair its 3 times"),
    ],
)
def test_bad_input_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        study(turan(0.5), **settings)
