"""Every study on equations that are no gradient descent, and on pairs with no problem."""

import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv

from reference import KNOWN, general

SIZES, TIMES = [16, 32, 64], [0.5, 1]
START = [[0.2, 0.7], [0.7, 0.4]]


def with_sigma_at_gamma(time, volumes=40, steps=2000):
    """Γ for dX = (1 - 3Γ∘Γ) dt + (0.1 + 0.5Γ) dB, which the engines refuse, by finite volumes."""
    centres, dt = (np.arange(volumes) + 0.5) / volumes, time / steps
    mass = np.maximum(1 - volumes * abs(centres - np.array(START)[..., None]), 0)
    for _ in range(steps):
        gamma = mass @ centres
        drift, sigma = (1 - 1.5 * gamma @ gamma)[..., None], (0.1 + 0.5 * gamma)[..., None]
        flux = drift * (mass[..., 1:] + mass[..., :-1]) - sigma**2 * volumes * np.diff(mass)
        mass -= dt * volumes / 2 * np.diff(flux, prepend=0, append=0)
    return mass @ centres


def test_the_limit_takes_sigma_at_the_entry_and_not_at_gamma():
    true, wrong = KNOWN["linear_noise"], with_sigma_at_gamma(2)
    assert wrong[0, 0] == pytest.approx(0.4314, abs=2e-3)
    for claim, verdict in (
        (np.take(true, [[0, 1], [1, 2]]), "converges"),
        (wrong, "does not converge"),
    ):
        settings = {"sizes": [*SIZES, 128], "scheme": "bridge", "limit": claim, "rng": 0}
        assert gmv.convergence_study(general("linear_noise"), 2, **settings).verdict == verdict


def test_clippings_slow_bias_at_a_noiseless_wall_is_no_floor():
    """Rare mutation: the mean solves m′ = 0.05 - m/2, but clipping keeps adding to it."""
    problem = gmv.Problem(
        None,
        0.1,
        drift=lambda t, x, gamma: 0.05 - x / 2,
        sigma=lambda t, x, gamma: (x * (1 - x)).sqrt(),
        box=(0, 1),
    )
    study = gmv.convergence_study(problem, 1, sizes=SIZES, replicas=3, limit=0.1, rng=0)
    assert study.bias[-1] > max(study.bias[0] / 2, study.floor_margin)
    assert study.verdict == "converges"


def test_a_decaying_step_converges_only_if_it_also_falls_with_n():
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), START, sigma=0.25, box=(0, 1))
    falling, fixed = (
        gmv.convergence_study(problem, TIMES, sizes=[*SIZES, 128], step=step, rng=0)
        for step in (lambda n: lambda k: 2 / (n + k), lambda n: lambda k: 0.2 / (1 + k) ** 0.5)
    )
    assert (falling.verdict, fixed.verdict) == ("converges", "does not converge")
    assert ((falling.n * falling.step > 1.2) & (falling.n * falling.step < 2)).all()


def test_the_default_step_sees_a_stiff_drift():
    for drift in lambda t, x, gamma: 200 * (0.3 - x), lambda t, x, gamma: 60 - 200 * gamma.mean():
        problem = gmv.Problem(None, 0.5, drift=drift, sigma=0, box=(0, 1))
        study = gmv.convergence_study(problem, 0.25, sizes=[4, 8])
        assert study.step.max() <= 1 / 200
        assert study.gap.max() < 1e-3


def test_clipping_has_a_bias_of_order_one_half_where_the_noise_does_not_vanish():
    study = gmv.step_study(general("linear_noise"), 1, n=24, steps=[0.04, 0.01], rng=0)
    assert study.rate.item() == pytest.approx(0.5, abs=0.2)
    assert study.predicted_gap.isnull().all()


def test_entries_take_the_limits_law_with_its_atoms():
    study = gmv.chaos_study(general("selection"), 2, sizes=32, replicas=256, rng=0)
    assert (study.entry == 1).mean() > 0.5
    assert study.wasserstein < 3 * study.wasserstein_noise
    assert study.kolmogorov < 3 * study.kolmogorov_noise


def test_resolution_needs_no_objective():
    problem = general("closure").replace(initial=lambda x, y: x * y)
    study = gmv.resolution_study(problem, 1, resolutions=[4, 8, 16])
    assert "objective" not in study
    # Against 16 cells, errors in proportion to 1/4 and 1/8 show as 0.19 and 0.06 at the least.
    assert 2 < study.cut_lower[0] / study.cut_lower[1] < 3.2


def test_the_coupled_reference_follows_itos_path_more_closely_than_eulers_method():
    """Geometric Brownian motion, whose log is known once an additive run has shown the path."""

    def paths(sigma):
        problem = gmv.Problem(None, 1, sigma=sigma, box=(0, 8))
        return gmv.coupled_paths(problem, 0.5, n=12, step=1 / 64, rng=0)

    exact = np.exp((paths(0.2).weights - 1) * 2.5 - 0.5**2 / 2 * 0.5)
    run = paths(lambda t, x, gamma: 0.5 * x)
    euler, reflected, particles = (
        (run[k] - exact).std() for k in ("weights", "reflected", "particles")
    )
    assert max(reflected, particles) < euler / 8


def test_both_pathwise_gaps_have_the_order_one_half():
    settings = {"sizes": [8, 32], "steps": [1 / 8, 1 / 32], "replicas": 3, "rng": 0}
    study = gmv.coupling_study(general("selection"), TIMES, **settings)
    assert study.step_rate.item() == pytest.approx(0.5, abs=0.2)
    assert study.size_rate.item() == pytest.approx(-0.5, abs=0.2)


class TestWithoutAProblem:
    @staticmethod
    def study(limit, mean=lambda x, y: 0 * x * y + 0.4, scale=1, **settings):
        def simulate(n, times, rng):
            labels = (np.arange(n) + 0.5) / n
            upper = np.triu(rng.random((n, n)) < mean(labels[:, None], labels), 1)
            return [scale * (upper + upper.T)]

        settings = {"sizes": [32, 64, 128], "simulate": simulate, "limit": limit} | settings
        return gmv.convergence_study(None, 1, rng=0, **settings)

    def test_the_record_holds_no_problem(self, tmp_path):
        study = self.study(0.4)
        assert study.verdict == "converges"
        assert not {"objective", "initial", "sigma", "box"} & study.attrs.keys()
        gmv.save(study, tmp_path / "study.nc")
        xr.testing.assert_identical(gmv.load(tmp_path / "study.nc"), study)

    def test_a_wrong_claim_fails_in_any_units(self):
        plain, scaled = self.study(0.44), self.study(440, scale=1000)
        assert plain.verdict == scaled.verdict == "does not converge"
        assert scaled.floor_margin.item() == pytest.approx(1000 * plain.floor_margin.item())

    def test_blocks_are_exact_but_a_large_array_is_a_grid(self):
        values = np.random.default_rng(0).random((16, 16))
        blocks = gmv.StepGraphon((values + values.T) / 2)
        assert self.study(blocks, blocks, replicas=1).reference_error == 0
        assert self.study(blocks.values, blocks, replicas=1).reference_error > 0.005

    def test_a_function_is_a_claim(self):
        assert self.study(np.minimum, np.minimum).verdict == "converges"

    @pytest.mark.parametrize("missing", ["simulate", "limit"])
    def test_it_takes_both_halves(self, missing):
        with pytest.raises(TypeError, match=f"problem is None, so {missing} is required"):
            self.study(**{"limit": 0.4, missing: None})
