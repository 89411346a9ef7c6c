import math
import weakref

import numpy as np
import pytest
import torch
import torchsde
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, norm

import graphon_mv as gmv

from reference import reflected_moments

SCHEMES = ["bridge", "mirror", "projection"]
INF = math.inf


class SDE:
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, drift=0.0, sigma=1.0):
        self.drift, self.sigma, self.times = drift, sigma, []

    def f(self, t, y):
        self.times.append(t)
        return self.drift(t, y) if callable(self.drift) else torch.ones_like(y) * self.drift

    def g(self, t, y):
        return self.sigma(t, y) if callable(self.sigma) else torch.ones_like(y) * self.sigma


def full(value, batch=1, d=1, dtype=torch.float64):
    return torch.full((batch, d), value, dtype=dtype)


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def errors_off(samples, expected):
    return abs(float(samples.mean()) - expected) / float(samples.std() / len(samples) ** 0.5)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("box", [(-INF, INF), (-1e12, 1e12), (-30, None)])
def test_far_from_the_walls_it_is_torchsdes_euler(scheme, box):
    sde = SDE(lambda t, y: torch.sin(t) - y.flip(1), lambda t, y: 0.3 + 0.2 * torch.cos(y))
    y0, ts = torch.linspace(-1, 1, 6, dtype=torch.float64).view(3, 2), [-0.5, 0.25, 1.0]
    bm = torchsde.BrownianInterval(-0.5, 1, (3, 2), torch.float64, entropy=1)
    options = {"bm": bm, "method": "euler", "dt": 2**-5}
    ours = gmv.sdeint(sde, y0, ts, box=box, scheme=scheme, **options)
    torch.testing.assert_close(ours, torchsde.sdeint(sde, y0, ts, **options), atol=1e-13, rtol=0)


def test_two_walls_give_the_known_law_and_clipping_does_not():
    mean, variance = reflected_moments(1, 0, drift=1, sigma=1, box=(-1, 1))
    call = SDE(1.0), full(0.0, 40_000), [0, 1]
    end = gmv.sdeint(*call, box=(-1, 1), dt=0.05, rng=0)[-1]
    assert errors_off(end, mean) < 4.5
    assert errors_off((end - mean) ** 2, variance) < 4.5
    assert (
        errors_off(gmv.sdeint(*call, box=(-1, 1), dt=0.05, scheme="projection", rng=0)[-1], mean)
        > 9
    )


@pytest.mark.parametrize("scheme", ["bridge", "mirror"])
def test_walls_by_coordinate(scheme):
    box = [0, -INF, None], [INF, 0, None]
    ys, up, down = gmv.sdeint(
        SDE(),
        full(0.0, 20_000, 3),
        [0, 1],
        box=box,
        dt=0.25,
        scheme=scheme,
        local_times=True,
        rng=0,
    )
    for samples, law in zip(
        (ys[1] * torch.tensor([1, -1, 1])).T, ["halfnorm"] * 2 + ["norm"], strict=True
    ):
        assert kstest(samples, law).pvalue > 1e-5
    assert errors_off(up[1, :, 0], math.sqrt(2 / math.pi)) < 4.5
    assert errors_off(down[1, :, 1], math.sqrt(2 / math.pi)) < 4.5
    assert not up[..., 1:].any()
    assert not down[..., ::2].any()


def test_a_step_that_crosses_the_box_many_times():
    ys, up, down = gmv.sdeint(
        SDE(sigma=10.0), full(0.0, 3000), [0, 1], box=(-1, 1), dt=1, local_times=True, rng=0
    )
    assert kstest(ys[1, :, 0], "uniform", (-1, 2)).pvalue > 1e-5
    assert max(errors_off(up[1], 24.917), errors_off(down[1], 24.917)) < 4.5


def test_a_drift_that_carries_a_step_from_wall_to_wall():
    end = gmv.sdeint(SDE(8.0, 0.25), full(0.0, 20_000), [0, 1], box=(0, 1), dt=1, rng=0)[-1]
    assert errors_off(1 - end, 0.25**2 / 16) < 4.5


@given(
    st.sampled_from(SCHEMES),
    st.sampled_from([(0, 1), (0, INF), (-INF, 1), (-0.1, 1.1)]),
    st.floats(-5, 5),
    st.sampled_from([0.0, 0.1, -1.0, 3.0]),
    st.sampled_from([0.0, 0.3, 1.0]),
)
def test_the_skorokhod_identity(scheme, box, drift, sigma, start):
    bm, ts = torchsde.BrownianInterval(0, 0.5, (20, 1), torch.float64, entropy=0), [0, 0.2, 0.5]
    options = {"box": box, "scheme": scheme, "bm": bm, "dt": 0.1, "local_times": True, "rng": 0}
    ys, up, down = gmv.sdeint(SDE(drift, sigma), full(start, 20), ts, **options)
    free = torch.stack([start + drift * t + sigma * bm(0, t) for t in ts])
    torch.testing.assert_close(ys, free + up - down, atol=1e-11, rtol=0)
    assert box[0] <= ys.min() <= ys.max() <= box[1]
    assert min(up.diff(dim=0).min(), down.diff(dim=0).min()) >= 0


@pytest.mark.parametrize("scheme", SCHEMES)
def test_float32_stays_inside_the_true_box(scheme):
    y0 = torch.tensor([[0.7, 1.1]]).expand(50, 2)
    ys = gmv.sdeint(SDE(torch.tensor([-5, 5])), y0, [0, 0.1], box=(0.7, 1.1), scheme=scheme, rng=0)
    assert ys.dtype == torch.float32
    assert 0.7 <= ys.double().min() <= ys.double().max() <= 1.1


@pytest.mark.parametrize("side", [-1, 1])
def test_a_strong_drift_holds_float32_in_the_exponential_layer(side):
    speed, sigma = 1e5, 0.3
    y0, box = full(side * 0.5, 20_000, dtype=torch.float32), sorted((0, side * INF))
    end = gmv.sdeint(SDE(-side * speed, sigma), y0, [0, 0.01], box=box, dt=0.01, rng=0)[-1]
    assert errors_off(side * end, sigma**2 / (2 * speed)) < 4.5


@pytest.mark.parametrize("speed", [1e7, 1e25])
def test_a_huge_float32_step_ends_at_the_wall(speed):
    y0 = full(0.5, 100, dtype=torch.float32)
    y, up, _ = gmv.sdeint(
        SDE(-speed, 0.3), y0, [0, 0.01], box=(0.2, None), dt=0.01, local_times=True, rng=0
    )
    torch.testing.assert_close(y[-1], torch.full_like(y0, 0.2))
    torch.testing.assert_close(up[-1], torch.full_like(y0, speed * 0.01 - 0.3))


@pytest.mark.parametrize(
    ("drift", "sigma", "dtype"), [(0.0, 1e25, torch.float32), (-1e200, 1.0, torch.float64)]
)
def test_a_step_that_overflows_at_the_wall_is_refused(drift, sigma, dtype):
    with pytest.raises(ValueError, match="At t = 0 a step of sde overflows"):
        gmv.sdeint(SDE(drift, sigma), full(1.0, dtype=dtype), [0, 1], box=(0, None), dt=1, rng=0)


def test_an_overflow_names_its_entry():
    sde = SDE(0.0, torch.tensor([1.0, 1e25]))
    with pytest.raises(ValueError, match=r"overflows .* in entry \(0, 1\)"):
        gmv.sdeint(sde, full(1.0, d=2, dtype=torch.float32), [0, 1], box=(0, None), dt=1, rng=0)


def test_finite_values_whose_sum_overflows_are_kept():
    y0 = full(2.0**126, 100, dtype=torch.float32)
    ys = gmv.sdeint(SDE(-1e37, 0.0), y0, [0, 1], box=(2.0**126, None), dt=1, scheme="projection")
    assert torch.equal(ys[-1], y0)


def test_without_noise_the_wall_takes_up_the_drift():
    result = gmv.sdeint(SDE(1.0, 0.0), full(0.0), [0, 3], box=(-1, 1), dt=0.4, local_times=True)
    assert [float(path[-1]) for path in result] == pytest.approx([1, 0, 2])


@pytest.mark.parametrize(("dt", "steps"), [(0.1, 10), (torch.tensor(0.01), 100), (0.3, 4)])
def test_no_sliver_steps(dt, steps):
    sde = SDE()
    gmv.sdeint(sde, torch.zeros(1, 1), [0, 1], box=(None, None), dt=dt, rng=0)
    assert len(sde.times) == steps
    assert sde.times[0].dtype == torch.float32


def test_the_clock_keeps_float64_under_a_float32_state():
    ys = gmv.sdeint(SDE(1.0, 0.0), torch.zeros(1, 1), [1e6, 1e6 + 1], box=(0, 9), dt=0.01)
    assert float(ys[-1]) == pytest.approx(1, abs=1e-5)


def test_it_steps_onto_a_save_time():
    ys = gmv.sdeint(SDE(), full(0.0, 20_000), [0, 0.05, 0.1], box=(-9, 9), dt=0.1, rng=0)
    assert errors_off(ys[1] ** 2, 0.05) < 4.5 < errors_off(ys[1] ** 2, 0.025)


def test_inputs_as_people_hold_them():
    def run(y0, ts):
        return gmv.sdeint(SDE(), y0, ts, box=(0, 1), dt=0.05, rng=0)

    y0 = torch.tensor([[0.0, 1], [1, 1]], dtype=torch.float64)
    expected, frozen = run(y0, [0, 0.1, 0.2]), y0.numpy().copy()
    frozen.flags.writeable = False
    for ts in (0, 0.1, 0.2), np.array([0, 0.1, 0.2]), torch.linspace(0, 0.2, 3):
        assert torch.equal(run(y0, ts), expected)
    for start in frozen, frozen.astype(bool), y0.T, y0.tolist():
        assert torch.equal(run(start, [0, 0.1, 0.2]), expected)
    assert torch.equal(run(y0.long(), range(2)), run(y0.float(), [0, 1]))
    assert torch.equal(run(y0, [3]), y0[None])


def test_seeds_and_global_state():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    a, b, c = (
        gmv.sdeint(SDE(), full(0.0, 2), [0, 1], box=(-1, 1), dt=0.1, rng=rng)[-1]
        for rng in (1, 1, 1 + 2**32)
    )
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
    assert a[0] != a[1]
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()  # noqa: NPY002


def test_memory_follows_the_saves():
    alive, counts = weakref.WeakValueDictionary(), []

    def drift(t, y):
        alive[len(counts)] = y
        counts.append(len(alive))
        return -rate * y

    rate = leaf(1.0)
    with torch.no_grad():
        gmv.sdeint(SDE(drift), full(0.0), [0, 0.5, 1], box=(0, 1), local_times=True, rng=0)
    assert len(counts) == 1000
    assert max(counts) <= 4


def test_f_and_g_and_names():
    class Joint:
        noise_type, sde_type = "diagonal", "ito"

        def f_and_g(self, t, y):
            return -y, torch.ones_like(y)

    class Renamed(SDE):
        f_and_g = Joint.f_and_g

        def h(self, t, y):
            return -2 * y

    def run(sde, **options):
        return gmv.sdeint(sde, full(0.5, 3), [0, 1], box=(0, 1), dt=0.05, rng=0, **options)

    assert torch.equal(run(Joint(), adaptive=False), run(SDE(lambda t, y: -y)))
    assert torch.equal(run(Renamed(), names={"drift": "h"}), run(SDE(lambda t, y: -2 * y)))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("box", [(0, 1), (0, INF)])
def test_gradients_against_finite_differences(scheme, box):
    def run(y0, a, b):
        sde = SDE(lambda t, y: a * (y - 0.4), lambda t, y: b * (1 + y) * torch.tensor([1, 0]))
        options = {"box": box, "scheme": scheme, "dt": 0.05, "local_times": True, "rng": 3}
        return torch.stack(gmv.sdeint(sde, y0, [0, 0.5], **options))[:, -1]

    inputs = leaf([[0.05, 0.1], [0.95, 0.9], [0.02, 0.45]]), leaf(3.0), leaf(0.4)
    assert run(*inputs)[1].count_nonzero() > 1
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("scheme", ["bridge", "mirror"])
def test_gradients_of_the_mean_against_the_formula(scheme):
    y0, sigma = full(0.3, 20_000).requires_grad_(), full(0.8, 20_000).requires_grad_()
    ys = gmv.sdeint(SDE(0.0, sigma), y0, [0, 1], box=(0, INF), dt=0.25, scheme=scheme, rng=0)
    ys[-1].sum().backward()
    assert errors_off(y0.grad, 2 * norm.cdf(0.3 / 0.8) - 1) < 4.5 < errors_off(y0.grad, 1)
    assert errors_off(sigma.grad, 2 * norm.pdf(0.3 / 0.8)) < 4.5


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("start", [0.0, 0.5])
def test_gradients_where_drift_and_noise_vanish(scheme, start):
    y0, sigma = full(start).requires_grad_(), leaf(0.3)
    bm = torchsde.BrownianInterval(0, 1, (1, 1), torch.float64, entropy=0)
    sde = SDE(lambda t, y: y - start, lambda t, y: sigma * (y - start))
    end = gmv.sdeint(sde, y0, [0, 1], box=(0, INF), dt=0.25, scheme=scheme, bm=bm, rng=0)[-1]
    end.sum().backward()
    growth = math.prod(1.25 + 0.3 * float(bm(k / 4, (k + 1) / 4)) for k in range(4))
    assert (end.item(), sigma.grad.item()) == (start, 0)
    assert y0.grad.item() == pytest.approx(growth)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("bad", [INF, math.nan])
def test_a_non_finite_run_says_when(scheme, bad):
    def late(t, y):
        return torch.full_like(y, bad if t > 0.45 else 0.1)

    for role, sde in ("drift", SDE(late, 0.1)), ("diffusion", SDE(0.0, late)):
        with pytest.raises(ValueError, match=f"{role} of sde turned {bad} at t = 0.5,"):
            gmv.sdeint(sde, full(0.5), [0, 1], box=(0, 1), dt=0.1, scheme=scheme, rng=0)


def typed(**attributes):
    return type("Other", (SDE,), attributes)()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sde": typed(noise_type="general")}, ValueError, "noise_type is 'general'"),
        ({"sde": typed(noise_type="scalar")}, ValueError, "noise_type is 'scalar'"),
        ({"sde": typed(sde_type="stratonovich")}, ValueError, "sde_type"),
        ({"sde": typed(g=None)}, TypeError, "methods f"),
        ({"sde": math.sin}, TypeError, "sde must have the attributes"),
        ({"sde": SDE(sigma=lambda t, y: 1.0)}, TypeError, "float as its diffusion"),
        ({"sde": SDE(lambda t, y: y[:, 0])}, ValueError, r"drift of shape \(2,\)"),
        ({"sde": SDE(sigma=1e9)}, ValueError, "pieces"),
        ({"y0": full(1.1, 2, 2)}, ValueError, r"y0 is 1.1 at \(0, 0\), outside box=\(-1, 1\)"),
        ({"y0": full(math.nan, 2, 2)}, ValueError, "y0 is nan"),
        ({"y0": full(INF, 2, 2), "box": (0, INF)}, ValueError, "y0 is inf"),
        ({"y0": full(0.0, dtype=torch.float16)}, TypeError, "y0 must be float32"),
        ({"ts": [0, 2, 1]}, ValueError, "ts must be finite and increase"),
        ({"ts": [0, 1, 1]}, ValueError, "ts must be finite and increase"),
        ({"ts": 1}, ValueError, "time of y0"),
        ({"ts": leaf([0.0, 1])}, ValueError, "requires grad"),
        ({"box": (1, -1)}, ValueError, "lo < hi"),
        ({"box": (math.nan, 1)}, ValueError, "lo < hi"),
        ({"box": 1}, TypeError, "box must be a pair"),
        ({"box": ([-1] * 3, 1)}, ValueError, "does not broadcast"),
        ({"box": (leaf(-1.0), 1)}, ValueError, "box requires grad"),
        ({"scheme": "brige"}, ValueError, "Did you mean 'bridge'"),
        ({"method": "srk"}, ValueError, "method='srk'"),
        ({"adaptive": True}, ValueError, "adaptive=True"),
        ({"rtol": 1e-3}, ValueError, "rtol"),
        ({"local_time": True}, TypeError, "unexpected keyword 'local_time'"),
        ({"names": {"drift": "h"}}, ValueError, "no such method"),
        ({"names": {"prior_drift": "f"}}, ValueError, "key of names"),
        ({"dt": 0}, ValueError, "dt must be positive"),
        ({"dt": 1e-12}, ValueError, "dt=1e-12 takes"),
        ({"bm": torchsde.BrownianInterval(0, 0.5, (2, 2), entropy=0)}, ValueError, "bm covers"),
        ({"y0": full(0.0).expand(10**5, 10**5), "ts": range(99)}, MemoryError, "GB"),
    ],
)
def test_refusals(change, error, message):
    call = {"sde": SDE(), "y0": full(0.0, 2, 2), "ts": [0, 1], "box": (-1, 1)}
    with pytest.raises(error, match=message):
        gmv.sdeint(**call | change)
