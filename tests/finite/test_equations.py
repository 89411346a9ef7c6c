"""pnsgd with a user's drift, noise that depends on the entry, and a schedule of steps."""

import pickle

import numpy as np
import pytest
import torch
import torchsde

import graphon_mv as gmv
from graphon_mv.stepping.clock import Clock

from reference import GENERAL, KNOWN, general, turan

SCHEMES = ["projection", "mirror", "bridge"]


def wright_fisher(t, x, gamma):
    return (x * (1 - x)).sqrt()


def block_means(run):
    """Of the cells 11, 12 and 22 at the last time, with their standard errors."""
    half = run.sizes["x"] // 2
    cells = run.weights.values[:, -1].reshape(-1, 2, half, 2, half).mean(axis=(2, 4))
    cells = cells[:, *np.triu_indices(2)]
    return cells.mean(axis=0), cells.std(axis=0, ddof=1) / np.sqrt(len(cells))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("closure", "projection"), ("selection", "projection"), ("linear_noise", "mirror")],
)
def test_block_means_reach_the_limit_and_not_stratonovichs(name, scheme):
    drift, sigma = GENERAL[name]

    def stratonovich(t, x, gamma):
        slope = 0.5 * sigma(t, x, gamma) if name == "linear_noise" else (1 - 2 * x) / 8
        return drift(t, x, gamma) + slope / 2

    settings = {"n": 64, "step": 0.02, "replicas": 32, "scheme": scheme, "rng": 0}
    run = gmv.pnsgd(general(name), 2, **settings)
    mean, stderr = block_means(run)
    allowed = 4.5 * stderr + 0.002  # Euler's bias.
    assert (abs(mean - KNOWN[name]) < allowed).all()
    assert "objective" not in run
    rival = gmv.Problem(None, general(name).initial, drift=stratonovich, sigma=sigma, box=(0, 1))
    other = gmv.solve_limit(rival, 2, rng=0)
    if name != "closure":
        assert (abs(mean - other.gamma.values[0][np.triu_indices(2)]) > allowed).any()
    else:  # Its Γ stays near ½, where the correction is 0, but the variance shows it.
        variance = run.weights.values[:, 0, :32, 32:].var()
        assert variance == pytest.approx(KNOWN["closure_variance"][1], rel=0.05)
        assert variance != pytest.approx(other.variance[0, 0, 1].item(), rel=0.05)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("with_bm", [False, True])
def test_absorbing_walls_keep_a_martingale(scheme, with_bm):
    bm = torchsde.BrownianInterval(0, 1, (200, 200), entropy=0) if with_bm else None
    problem = gmv.Problem(None, 0.1, sigma=wright_fisher, box=(0, 1))
    w = gmv.pnsgd(problem, 1, n=200, step=0.02, scheme=scheme, bm=bm, rng=0).weights.values
    clipping = 0.006 * (scheme == "projection")
    assert abs(w.mean() - 0.1) < 4.5 * 0.24 / np.sqrt(200 * 201 / 2) + clipping
    assert w.var() == pytest.approx(0.09 * -np.expm1(-1), rel=0.12)
    assert (w == 0).mean() > 0.7  # Folding the noise back would leave none there.


@pytest.mark.parametrize("options", [{}, {"batch": 3}, {"gradient": lambda w: 3 * w @ w / len(w)}])
@pytest.mark.parametrize("replicas", [1, 5])
def test_the_drift_adds_to_any_estimate_of_the_gradient(options, replicas):
    def run(objective, **drift):
        problem = gmv.Problem(objective, gmv.ripple, sigma=0.25, box=(0, 1), **drift)
        return gmv.pnsgd(problem, 1, n=9, step=0.05, replicas=replicas, rng=0, **options).weights

    split = run(gmv.triangle(), drift=lambda t, x, gamma: 1 - 2 * x)
    if "gradient" in options:
        options = {"gradient": lambda w: 3 * w @ w / len(w) - 1 + 2 * w}
    whole = run(gmv.triangle() - gmv.edge() + gmv.entrywise(torch.square))
    np.testing.assert_allclose(split, whole, atol=1e-12)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_another_device_and_float32_agree_in_law(scheme, accelerator):
    settings = {"n": 32, "step": 0.02, "replicas": 8, "scheme": scheme, "rng": 0}
    (here, error), (there, _) = (
        block_means(gmv.pnsgd(general("linear_noise"), 0.5, **settings, **where))
        for where in ({}, {"device": accelerator, "dtype": torch.float32})
    )
    np.testing.assert_allclose(here, there, atol=4.5 * np.sqrt(2) * error.max())


def test_there_is_nothing_to_sample_without_an_objective():
    with pytest.raises(ValueError, match="batch estimates DR, but problem has no objective"):
        gmv.pnsgd(general("closure"), 1, step=0.1, batch=2)


class TestSchedules:
    def test_each_time_gets_the_last_iterate_at_or_before_it(self):
        steps = [0.4, 0.3, 0.2, 0.1]
        problem = gmv.Problem(None, 0, drift=lambda t, x, gamma: t + 0 * x, sigma=0, box=(0, 1))
        run = gmv.pnsgd(problem, [0, 0.39, 0.4, 0.7, 0.95, 1], n=2, step=steps.__getitem__)
        assert run.iteration.values.tolist() == [0, 0, 1, 2, 3, 4]
        np.testing.assert_allclose(run.weights[:, 0, 0], [0, 0, 0, 0.12, 0.26, 0.35])

    @pytest.mark.parametrize("scheme", SCHEMES)
    def test_a_constant_schedule_is_a_constant_step(self, scheme):
        first, second = (
            gmv.pnsgd(turan(), [0.3, 0.75], n=8, step=step, scheme=scheme, rng=0)
            for step in (0.1, lambda k: np.float32(0.1))
        )
        np.testing.assert_array_equal(first.iteration, second.iteration)
        np.testing.assert_allclose(first.weights, second.weights, atol=1e-12)

    def test_the_noise_follows_the_steps(self, tmp_path):
        problem = gmv.Problem(None, 0, sigma=1, box=(-9, 9))
        bm = torchsde.BrownianInterval(0, 1, (3, 3), torch.float64, entropy=0)
        run = gmv.pnsgd(problem, 1, n=3, step=lambda k: 0.5 / (k + 1), bm=bm)
        np.testing.assert_allclose(np.triu(run.weights[0]), bm(0, 11 / 12).triu(), atol=1e-5)
        free = gmv.pnsgd(problem, 1, n=300, step=lambda k: 0.5 / (k + 1), rng=0)
        assert free.weights.var() == pytest.approx(11 / 12, rel=4.5 * np.sqrt(4 / 300**2))
        gmv.save(free, tmp_path / "run.nc")
        assert gmv.load(tmp_path / "run.nc").identical(free)

    def test_a_clock_pickles_without_its_function(self):
        assert pickle.loads(pickle.dumps(Clock(lambda k: 1 / (k + 2), 1)))(2) == 1 / 4

    @pytest.mark.parametrize(
        ("step", "message"),
        [
            (lambda k: 1 / k, "at k = 0 it gave: division by zero"),
            (lambda k: 0.1 - k / 50, r"step\(5\) must be positive"),
            (lambda k: np.nan, r"step\(0\) must be finite"),
            (lambda k: 0.1 * 0.9**k, "adds up to 1 by k"),
            (lambda k: 0.01 / (k + 1), "does not reach t = 2"),
            ([0.1, 0.1].__getitem__, "until t = 2, but at k = 2"),
        ],
    )
    def test_bad_ones_are_refused(self, step, message):
        with pytest.raises(ValueError, match=message):
            gmv.pnsgd(turan(), 2, n=4, step=step)
