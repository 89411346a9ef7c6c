import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv

from reference import turan

DRIFTING = gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1))


def mean_at_rest(half_width):
    return half_width / np.tanh(2 * half_width) - 0.5


def test_the_bias_at_rest_is_the_known_one(tmp_path):
    result = gmv.step_study(DRIFTING, [0, 4], n=32, steps=[0.01, 0.04, 0.0025], rng=0)
    rest = result.sel(time=4, step=0.01)
    # A transfer matrix gives 0.587, to three digits, for the clipped walk's mean.
    assert abs(rest.bias - (0.587 - mean_at_rest(1))) < 4.5 * rest.bias_stderr + 5e-4
    assert rest.bias > 20 * rest.bias_stderr
    assert rest.gap == pytest.approx(rest.bias.item(), rel=0.02)
    assert rest.widening == pytest.approx(0.05826)
    predicted = mean_at_rest(1.05826) - mean_at_rest(1)
    assert abs(rest.predicted_bias - predicted) < 4.5 * rest.predicted_bias_stderr
    assert result.rate_ci_low - 0.05 < 0.5 < result.rate_ci_high + 0.05
    assert (result.gap.sel(time=0) == 0).all()
    gmv.save(result, tmp_path / "steps.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "steps.nc"), result)


@pytest.mark.parametrize(("noise", "overshoot"), [("uniform", 0.516), ("rademacher", 0.5)])
def test_other_noise_has_its_own_widening(noise, overshoot):
    result = gmv.step_study(DRIFTING, 3, steps=0.005, noise=noise, rng=0).squeeze()
    assert result.widening == pytest.approx(overshoot * np.sqrt(0.005))
    # The prediction leaves out terms of order τ.
    assert abs(result.bias - result.predicted_bias) < 4.5 * result.bias_stderr + 0.005
    assert result.bias > 4.5 * result.bias_stderr
    assert np.isnan(result.rate)


def test_the_gap_shows_a_bias_that_cancels_between_the_walls():
    start = gmv.StepGraphon([[0.0, 1.0], [1.0, 0.0]])
    problem = gmv.Problem(0 * gmv.edge(), start, sigma=0.3, box=(0, 1))
    result = gmv.step_study(problem, 0.5, n=32, steps=[0.02, 0.005], rng=0)
    assert (abs(result.bias) < 4.5 * result.bias_stderr).all()
    np.testing.assert_allclose(result.gap, result.predicted_gap, rtol=0.1)
    assert (result.gap > 20 * result.gap_stderr).all()


def test_far_from_the_walls_there_is_no_bias_and_no_rate():
    result = gmv.step_study(
        gmv.Problem(-gmv.edge(), 0, sigma=0.1, box=(-9, 9)), 1, n=4, replicas=3, rng=0
    )
    np.testing.assert_allclose(result.gap, 0, atol=1e-12)
    assert np.isnan(result.rate)


@pytest.mark.parametrize(
    "problem",
    [
        gmv.Problem(gmv.entropy(), 0.2, sigma=0.5, box=(0.01, 0.99)),
        turan(0.5, sigma=lambda t, gamma: 0.5 / (1 + t)),
    ],
)
def test_no_prediction_is_made_up(problem):
    result = gmv.step_study(problem, 0.5, n=8, steps=[0.02], replicas=3, rng=0)
    assert result.predicted_bias.isnull().all()
    assert result.bias.notnull().all()


@pytest.mark.parametrize(
    ("problem", "settings", "message"),
    [
        (turan(sigma=0), {}, "sigma=0"),
        (DRIFTING, {"steps": [0.1, 0.1]}, "without repeats"),
        (DRIFTING, {"steps": [0.1, 0]}, "steps must be positive"),
        (DRIFTING, {"replicas": 2}, "at least 3"),
        (DRIFTING, {"step": 0.1}, "Did you mean 'steps'"),
    ],
)
def test_bad_input_is_refused(problem, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.step_study(problem, 1, **settings)
