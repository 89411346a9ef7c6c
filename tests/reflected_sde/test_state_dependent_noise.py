import math

import numpy as np
import pytest
import torch
from scipy import stats

import graphon_mv as gmv

SCHEMES = ["bridge", "mirror", "projection"]
F32, F64 = torch.float32, torch.float64


class SDE:
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, f, g):
        self.f, self.g = lambda t, y: f(y), lambda t, y: g(y)


class Joint:
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, f, g):
        self.f_and_g = lambda t, y: (f(y), g(y))


def run(f, g, start, box, batch=20_000, dtype=F64, kind=SDE, **options):
    y0 = start if torch.is_tensor(start) else torch.full((batch, 1), start, dtype=dtype)
    return gmv.sdeint(kind(f, g), y0, [0, 1], box=box, **{"dt": 0.02, "rng": 0} | options)


def errors_off(samples, expected, bias=0.0):
    samples = samples.detach().double()
    return (abs(samples.mean() - expected) - bias) / (samples.std() / samples.numel() ** 0.5)


def wright_fisher(y):
    return (y * (1 - y)).sqrt()


@pytest.mark.parametrize("scheme", ["bridge", "mirror"])
def test_wright_fisher_is_a_martingale_without_local_time(scheme):
    ys, up, down = run(
        torch.zeros_like, wright_fisher, 0.1, (0, 1), scheme=scheme, local_times=True
    )
    assert errors_off(ys[-1], 0.1) < 4.5
    assert errors_off(ys[-1] * (1 - ys[-1]), 0.09 / math.e, bias=0.002) < 4.5
    assert max(up.max(), down.max()) < 1e-12
    assert (ys[-1] == 0).double().mean() > 0.7


@pytest.mark.parametrize(("scheme", "right"), [("bridge", 1), ("mirror", 1), ("projection", 0)])
def test_the_mean_of_cox_ingersoll_ross(scheme, right):
    ys = run(lambda y: 0.04 - y, lambda y: 0.5 * y.sqrt(), 0.04, (0, None), 40_000, scheme=scheme)
    assert (errors_off(ys[-1], 0.04) < 4.5) == right


@pytest.mark.parametrize(
    ("g", "start", "box", "dtype"),
    [
        (lambda y: ((y - 0.7) * (1.3 - y)).sqrt(), 0.76, (0.7, 1.3), F32),
        (lambda y: (math.pi * y).sin().sqrt() / 2, 0.9, (0, 1), F64),
        (lambda y: (-y).sqrt(), -0.1, (None, 0), F32),
        (lambda y: y**0.75, 0.02, (0, None), F64),
        (lambda y: 0.4 * (y > 0), 0.1, (0, 9), F64),
    ],
    ids=["inexact walls", "inexact zero", "upper wall", "another power", "absorption"],
)
def test_other_noise_that_vanishes_at_a_wall(g, start, box, dtype):
    ys, up, down = run(torch.zeros_like, g, start, box, 5000, dtype, local_times=True)
    assert errors_off(ys[-1], start) < 4.5
    assert max(up.max(), down.max()) < 1e-5


def test_a_start_on_the_wall_is_not_taken_for_additive_noise():
    ys = run(lambda y: 0.04 - y, torch.sqrt, 0.0, (0, None), dt=0.25)
    assert errors_off(ys[-1], 0.04 * (1 - 0.75**4)) < 4.5


def test_a_drift_out_of_the_box_is_taken_up_by_a_wall_without_noise():
    ys, up, _ = run(lambda y: 0 * y - 1, torch.sqrt, 0.2, (0, None), 5000, local_times=True)
    assert errors_off(ys[-1] - up[-1], 0.2 - 1) < 4.5
    assert ys[-1].mean() < 0.01


def test_noise_that_is_small_but_not_zero_at_a_wall_reflects():
    """log(Y + 0.2) is then Brownian motion without drift, reflected at its start."""
    ys = run(lambda y: (y + 0.2) / 2, lambda y: y + 0.2, 0.0, (0, None))
    assert errors_off(((ys[-1] + 0.2) / 0.2).log(), math.sqrt(2 / math.pi), bias=0.01) < 4.5


def test_noise_that_is_undefined_on_the_wall_is_taken_beside_it():
    ys = run(torch.zeros_like, lambda y: y / y, 0.1, (0, None), 100)
    torch.testing.assert_close(ys, run(torch.zeros_like, torch.ones_like, 0.1, (0, None), 100))


@pytest.mark.parametrize("scheme", ["bridge", "mirror"])
@pytest.mark.parametrize(
    ("g", "is_spared"),
    [
        (lambda y: 0 * y + 0.5, True),
        (lambda y: 0.3 + y / 5, True),
        (wright_fisher, True),
        (lambda y: (y + 1e-3).sqrt(), False),
        (lambda y: 0.4 * (y < 1), True),
        (lambda y: y.sqrt() / 2, True),
        (lambda y: (y * (1.001 - y)).sqrt(), False),
    ],
    ids=[
        "additive",
        "smooth",
        "silent",
        "steep",
        "absorbing",
        "silent and smooth",
        "silent and steep",
    ],
)
def test_g_is_called_on_the_walls_only_where_that_can_matter(g, is_spared, scheme):
    calls = []
    run(lambda y: 0.1 - y, lambda y: calls.append(0) or g(y), 0.0, (0, 1), 500, scheme=scheme)
    assert len(calls) <= 56 if is_spared else len(calls) >= 99


def test_smooth_noise_reflects_without_calls_on_the_wall():
    ys = run(lambda y: (y + 0.2) / 8, lambda y: (y + 0.2) / 2, 0.0, (0, None), dt=0.005)
    assert errors_off(((ys[-1] + 0.2) / 0.2).log(), math.sqrt(0.5 / math.pi)) < 4.5


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("side", [1, -1])
def test_one_wall_is_silent_while_the_other_reflects(side, recorded):
    """For f = 0.1 - y and g = √y the density at rest is y^-0.8·exp(-2y), and L⁺ grows at p(1)/2."""
    law = stats.gamma(0.2, scale=0.5)
    y0 = torch.tensor(side * law.ppf(np.linspace(0, law.cdf(1), 8000)).clip(0, 1)[:, None])
    f, g, box = lambda y: 0.1 * side - y, lambda y: (side * y).sqrt(), sorted([0, side])
    ys, *pushes = run(f, g, y0.requires_grad_(recorded), box, dt=0.005, local_times=True)
    silent, noisy = pushes[::side]
    assert errors_off(ys[-1], y0.mean().item()) < 4.5
    assert errors_off(noisy[-1], law.pdf(1) / law.cdf(1) / 2) < 4.5
    assert silent.max() < 1e-12


def switching(before, after, y0, dt):
    sde = SDE(torch.zeros_like, None)
    sde.g = lambda t, y: (before if t < 0.499 else after)(y)
    return gmv.sdeint(sde, y0, [0, 0.5, 1], box=(0, None), dt=dt, local_times=True, rng=0)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_wall_that_falls_silent_stops_pushing_at_once(recorded):
    y0 = torch.zeros(2000, 1, dtype=F64, requires_grad=recorded)
    _, up, _ = switching(torch.ones_like, torch.sqrt, y0, 0.02)
    assert up[1].mean() > 0.5
    assert (up[2] - up[1]).mean() < 1e-3


@pytest.mark.parametrize("recorded", [False, True])
def test_a_silent_wall_that_turns_noisy_reflects(recorded):
    y0 = torch.full((4000, 1), 1e-3, dtype=F64, requires_grad=recorded)
    ys, _, _ = switching(torch.sqrt, torch.ones_like, y0, 0.05)
    assert errors_off(ys[-1], math.sqrt(1 / math.pi), bias=1e-3) < 4.5


@pytest.mark.parametrize("recorded", [False, True])
def test_absorption_that_begins_later_is_seen_at_once(recorded):
    y0 = torch.zeros(2000, 1, dtype=F64, requires_grad=recorded)
    ys, up, _ = switching(torch.ones_like, lambda y: 1.0 * (y > 0), y0, 0.005)
    assert (up[2] - up[1]).mean() < 1e-3  # Reflection would give 0.23.
    # Half of the paths of Brownian motion have a zero between ½ and 1.
    assert errors_off((ys[-1] == 0).double(), 0.5, bias=0.02) < 4.5


def test_noise_that_vanishes_only_on_the_wall_of_another_coordinate():
    """On all walls at once g is 0, but the second coordinate is reflected Brownian motion."""
    y0, mask = torch.tensor([[1.0, 0]], dtype=F64).expand(4000, 2), torch.tensor([0, 1])
    ys = run(torch.zeros_like, lambda y: y[:, :1] * mask, y0, (0, None), dt=0.25)
    assert errors_off(ys[-1, :, 1], math.sqrt(2 / math.pi)) < 4.5


def test_f_and_g_may_write_into_buffers():
    f, g = lambda y: 0.04 - y, lambda y: (y + 1e-3).sqrt()
    out = torch.empty(2, 100, 1, dtype=F64)
    reusing = lambda y: out[0].copy_(f(y)), lambda y: out[1].copy_(g(y))
    paths = (run(*pair, 0.04, (0, 1), 100, kind=Joint) for pair in ((f, g), reusing))
    assert torch.equal(*paths)


@pytest.mark.parametrize(("dtype", "kind"), [(F32, SDE), (F64, Joint)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_gradients_of_a_mean_with_a_closed_form(scheme, dtype, kind):
    """Euler's mean is θ + (y₀ - θ)·0.95²⁰, whatever the size c of the noise."""
    y0, level, c = (torch.full((4000, 1), v, dtype=dtype).requires_grad_() for v in (0.2, 0.1, 0.5))
    f, g = lambda y: level - y, lambda y: (c * y * (1 - y)).sqrt()
    run(f, g, y0, (0, 1), scheme=scheme, dt=0.05, kind=kind)[-1].sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in (y0, level, c))
    if scheme != "projection":
        for leaf, slope in (y0, 0.95**20), (level, 1 - 0.95**20), (c, 0):
            assert errors_off(leaf.grad, slope) < 4.5


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gradients_from_the_wall_and_through_another_coordinate(scheme):
    y0 = torch.tensor([[0.0, 1.0]] * 50, dtype=F64, requires_grad=True)
    mask = torch.tensor([1.0, 0.0])
    f, g = lambda y: 0.02 * mask - y, lambda y: y[:, :1].sqrt() * (mask + (1 - mask) * y)
    run(f, g, y0, ([0, None], None), scheme=scheme, dt=0.1)[-1].sum().backward()
    assert y0.grad.isfinite().all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gradients_against_finite_differences(scheme):
    def end(y0, level, c):
        f, g = lambda y: level - y, lambda y: (c * y).sqrt()
        return run(f, g, y0, (0, 1), scheme=scheme, dt=0.1)[-1]

    values = [[0.01], [0.05], [0.1], [0.9], [0.97], [0.02]], 0.05, 0.5
    inputs = [torch.tensor(value, dtype=F64, requires_grad=True) for value in values]
    assert torch.autograd.gradcheck(end, inputs, fast_mode=True)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("box", [(0, None), (1000, 1001), (None, 1000.00390625)])
def test_float32_keeps_a_drift_below_its_rounding(box, scheme):
    options = {"dt": 0.002, "scheme": scheme, "local_times": True}
    ys, _, down = run(lambda y: 0 * y + 0.01, torch.zeros_like, 1000.0, box, 1, F32, **options)
    end = min(1000.01, box[1] or math.inf)
    assert ys[-1].item() == pytest.approx(end, abs=2e-4)
    assert down[-1].item() == pytest.approx(1000.01 - end, abs=2e-4)
