import math

import numpy as np
import pytest
import torch
from nn.reference_networks import DEEP_LOSS, TIMES, deep, deep_forward, deep_loss, recurrent

import graphon_mv as gmv
from graphon_mv.nn import Edges, Network, Neurons, Shared, parameters, train

SMALL = {"widths": (4, 3, 2), "labels": "grid", "step": 0.05, "rng": 0}
X = torch.linspace(-1, 1, 5, dtype=torch.float64)


def mixed():
    """Every kind of parameter and setting, without noise."""

    def init(u, v):
        kernel = torch.stack([u.T * v, u.T - v], -1) / 2
        features = {"square": torch.square}
        return {
            "U": Neurons(2 * u[:, 0], rate=2, decay=0.1),
            "W": Edges(kernel, sigma=0, box=(-0.5, 0.6), rate=3, decay=0.2, features=features),
            "a": 4 * v[:, 0],
            "c": Shared(0.1, rate=0.5),
        }

    def loss(p):
        h = torch.tanh(X[:, None] * p["U"])
        h = torch.tanh(h @ p["W"][..., 0].T / h.shape[1] + p["W"][..., 1].mean(1))
        return ((h * p["a"]).mean(1) + p["c"] - 3 * X).square().mean() + p["square"].mean() / 10

    return Network(init, loss, label_dims=(1, 1))


@pytest.mark.parametrize("replicas", [None, 2])
def test_without_noise_it_is_the_plain_loop(replicas, device):
    network = mixed()
    run = train(network, [0, 2], widths=(5, 3), step=0.05, replicas=replicas, device=device, rng=0)
    run = run.isel(replica=-1, missing_dims="ignore")
    p = parameters(run, 0)
    settings = {"U": (5, 2, 0.1), "W": (15, 3, 0.2), "c": (1, 0.5, 0)}
    for _ in range(40):
        leaves = [p[name].requires_grad_() for name in settings]
        gradients = torch.autograd.grad(network.loss(p | {"square": p["W"] ** 2}), leaves)
        for (name, (size, rate, decay)), g in zip(settings.items(), gradients, strict=True):
            p[name] = (p[name] - 0.05 * rate * (size * g + decay * p[name])).detach()
        p["W"].clamp_(-0.5, 0.6)
    assert p["W"].max() == 0.6
    torch.testing.assert_close(parameters(run), p | {"square": p["W"] ** 2}, atol=1e-12, rtol=0)
    assert run.loss[-1] == pytest.approx(network.loss(parameters(run)).item())


def test_wide_runs_follow_the_known_limit_and_not_the_flow():
    options = SMALL | {"clones": 16, "step": 0.01, "scheme": "bridge", "replicas": 8}
    loss = train(deep(), TIMES, **options).loss
    errors = abs(loss.mean("replica") - DEEP_LOSS)
    # The allowance for Euler's bias is τ/10.
    assert (errors < 4.5 * loss.std("replica", ddof=1) / math.sqrt(8) + 1e-3).all()
    assert loss[:, -1].min() > 0.131 + 0.005


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_entries_have_their_own_spread_and_noise(dtype, device):
    def init(u, v):
        idle = {name: Edges(0 * (u - v.T), spread=0.3, sigma=2, box=(-9, 9)) for name in "AB"}
        return idle | {"c": Shared(1)}

    network = Network(init, lambda p: p["c"] ** 2, label_dims=(1, 1))
    run = train(
        network,
        [0, 0.04],
        widths=(90, 110),
        step=0.01,
        replicas=2,
        dtype=dtype,
        device=device,
        rng=0,
    )
    assert run.A.dtype == torch.empty(0, dtype=dtype).numpy().dtype
    kernels = np.array([run.A, run.B]).reshape(4, 2, -1)
    draws = np.concatenate([kernels[:, 0] / (0.3 / 3**0.5), (kernels[:, 1] - kernels[:, 0]) / 0.4])
    assert np.abs(draws @ draws.T / 9900 - np.eye(8)).max() < 4.5 * math.sqrt(2 / 9900)


@pytest.mark.parametrize("loss", [lambda c, y: c * y.mean(), lambda c, y: c * y.mean().item()])
def test_minibatches_are_distinct_rows_and_fresh_for_each_step_and_replica(loss):
    """Rows are powers of two, so a step's sum spells out its batch. vmap cannot follow item()."""
    network = Network(
        lambda u: {"c": Shared(0)},
        lambda p, y: loss(p["c"], y),
        label_dims=1,
        data=2.0 ** np.arange(8),
    )
    run = train(network, np.arange(101), widths=1, step=1, batch=3, replicas=4, rng=0)
    sums = np.round(-3 * run.c.diff("time").to_numpy()).astype(int)
    drawn = sums[..., None] >> np.arange(8) & 1
    assert (drawn.sum(-1) == 3).all()
    assert np.abs(drawn.mean((0, 1)) - 3 / 8).max() < 4.5 * math.sqrt(15 / 64 / 400)
    assert (sums[1:] == sums[0]).mean() < 0.1 > (sums[:, 1:] == sums[:, :-1]).mean()
    whole = train(network, 1, widths=1, step=1, batch=50)
    assert whole.c.item() == -255 / 8


def test_a_result_is_saved_replayed_and_predicts(tmp_path, set_threads):
    def predictions(p):
        return deep_forward(p | {"W1": p["W1"].mul_(2) / 2}, X)

    options = SMALL | {"clones": (20, 20, 3), "batch": 4, "rng": None}
    run = train(deep(), [0.12, 0.5], **options, observe={"f": predictions})
    gmv.save(run, tmp_path / "run.nc")
    loaded = gmv.load(tmp_path / "run.nc")
    assert loaded.identical(run)
    assert run.iteration.values.tolist() == [2, 10]
    assert run.W1.shape == (2, 60, 80)
    set_threads(2)
    again = train(deep(), 0.5, **options | {"rng": run.attrs["seed"]})
    np.testing.assert_allclose(again.W1[0], run.W1[1], atol=1e-13)
    np.testing.assert_allclose(deep_forward(parameters(again), X), run.f[1], atol=1e-13)
    assert set(train(deep(), 0.5, **options, keep_weights=False)) == {"loss"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_and_generator_are_left_alone(mode):
    expected, state = train(recurrent(), 0.2, widths=3, step=0.1, rng=0), torch.get_rng_state()
    with mode():
        assert train(recurrent(), 0.2, widths=3, step=0.1, rng=0).identical(expected)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("replicas", [None, 2])
def test_an_accelerator_gives_the_same_run(replicas, accelerator):
    for network, batch in (mixed(), None), (deep(sigma=0), 4):
        options = {"widths": 3, "step": 0.1, "batch": batch, "replicas": replicas, "rng": 0}
        here = train(network, 0.3, **options)
        there = train(network, 0.3, **options, device=accelerator, dtype=torch.float32)
        np.testing.assert_allclose(there.loss, here.loss, atol=1e-5)
    noisy = train(recurrent(), 0.2, widths=3, step=0.1, scheme="bridge", device=accelerator)
    assert noisy.loss.notnull().all()


def explosive(p, x, y):
    return (p["a"].square().mean() * 1e3) ** 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"network": 3}, TypeError, "must be a Network"),
        ({"widths": (4, 3)}, ValueError, "each of the 3 layers"),
        ({"clones": 0}, ValueError, "clones must be a whole number"),
        ({"step": 2}, ValueError, "longer than the last time"),
        ({"batch": 0.5}, ValueError, "batch must be a whole number"),
        ({"network": mixed(), "widths": 2, "batch": 2}, ValueError, r"data=\(X, y\)"),
        ({"noise": "uniform", "scheme": "bridge"}, ValueError, "Brownian"),
        ({"dtype": torch.float16}, ValueError, "dtype must be"),
        ({"network": deep(sigma=0), "dtype": torch.float32, "step": 1e-7}, ValueError, "coarse"),
        ({"device": "gpu"}, ValueError, "device='gpu' cannot be used"),
        ({"observe": {"U": sum}}, ValueError, "cannot use the name 'U'"),
        ({"observe": {"f": lambda p: p["V"]}, "step": 1e-9}, (KeyError, TypeError), "V"),
        ({"widths": 10**6}, MemoryError, r"\(1000000, 1000000, 1000000\) neurons"),
        ({"clones": 500, "times": np.arange(10**5)}, MemoryError, "at 100000 times"),
        ({"replicas": 10**12, "keep_weights": False}, MemoryError, "Recording loss"),
        ({"network": deep(lambda p, x, y: p["a"].sum())}, ValueError, "Average over each"),
        ({"network": deep(lambda p, x, y: deep_loss(p, x, y).detach())}, ValueError, "detach"),
        ({"network": deep(explosive)}, ValueError, "'a' turned NaN or infinite.*Shorten step"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        train(**{"network": deep(), "times": 1} | SMALL | change)


def test_a_wide_float32_run_with_minibatches_is_the_float64_one():
    """Only the first takes the loop for thin products."""
    x = torch.linspace(-2, 2, 50)
    network = Network(deep(sigma=0).init, deep_loss, label_dims=(1, 1, 1), data=(x, x.sin()))
    options = SMALL | {"widths": (401, 370, 390), "batch": 32}
    single, double = (train(network, 0.5, **options, dtype=d) for d in (torch.float, torch.double))
    torch.testing.assert_close(parameters(single), parameters(double), check_dtype=False)
