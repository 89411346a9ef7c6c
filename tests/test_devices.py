"""Every entry point, from end to end, on an accelerator and under a caller's torch settings.

Each call must give what it gives by torch operations on the CPU. The pretend accelerator draws the
CPU's random numbers, so it must agree to rounding. A real one draws others, and a call with noise
then has to agree within its sampling error.
"""

from contextlib import ExitStack, nullcontext

import numpy as np
import pytest
import torch
import torchsde
import xarray as xr

import graphon_mv as gmv
from graphon_mv.tensors import plain_torch

from accelerator import Accelerator

START = [[0.2, 0.7], [0.7, 0.4]]


def problem(data, sigma=True):
    """Each of a user's functions holds tensors on the device ``data``, and makes some itself."""
    c = torch.tensor([0.2, 0.1], device=data)

    def degrees(w):
        weights = torch.ones(len(w)) * c[0]
        return (w.float() @ torch.ones(len(w), 2, device=data) / len(w)).square().mean() * (
            weights.mean() + w @ weights / len(w)
        ).mean()

    def noise(t, gamma):
        return c[0] + c[1] * gamma.mean(0) * gamma.mean(0)[:, None] + c[1] * t

    objective = gmv.triangle() + gmv.entrywise(lambda x: (x[..., None] * c).square().sum(-1))
    return gmv.Problem(
        objective + gmv.functional(degrees),
        torch.tensor(START, device=data),
        sigma=noise if sigma is True else sigma,
        box=torch.tensor([0, 1], device=data),
    )


def plain(data, start=START):
    start = torch.tensor(start, device=data) if isinstance(start, list) else start
    return gmv.Problem(gmv.triangle() - gmv.edge(), start, sigma=0.25, box=(0, 1))


def kernel(device, size=24, seed=0):
    values = np.random.default_rng(seed).random((size, size))
    return torch.tensor(values + values.T, dtype=torch.float32, device=device) / 2


def run_pnsgd(device, data, dtype=torch.float64, **options):
    weights = torch.linspace(0, 1, 64, device=data)
    observe = {"t": gmv.clique(3), "weighted": lambda w: (w @ weights).mean() / 64}
    run = gmv.pnsgd(
        problem(data), 0.1, n=64, step=0.05, observe=observe, device=device, dtype=dtype, rng=0,
        **options,
    )  # fmt: skip
    return run.mean(["x", "y"])


def own_gradient(device, data):
    target = kernel(data, 8)
    run = gmv.pnsgd(
        plain(data).replace(sigma=0), 1, n=8, step=0.25, gradient=lambda w: w - target,
        device=device, dtype=torch.float32,
    )  # fmt: skip
    return run.weights


def particles(device, data, make=problem, **options):
    options = {"particles": 512, "dt": 0.02} | options
    result = gmv.simulate_limit(make(data), [0.02, 0.04], device=device, rng=0, **options)
    return result[[name for name in ("gamma", "variance", "objective", "t") if name in result]]


def objective(device, data):
    w = kernel(device, 6).requires_grad_()
    whole = problem(data).objective + gmv.clique(4) + gmv.entropy().at_mean()
    whole += gmv.induced_density([(0, 1), (1, 2), (3, 4)]) + gmv.relative_entropy(0.3).complement()
    value, derivative = whole(w), whole.derivative(w)
    with plain_torch():  # This backward pass is the caller's own.
        return value, derivative, *torch.autograd.grad(value, w)


def optimizer(device, data, **options):
    w = torch.nn.Parameter(kernel(device, 64))
    options = {"lr": 0.05, "sigma": 0.1, "box": (0, 1), "scheme": "bridge"} | options
    training = gmv.optim.PNSGD([w], rng=0, **options)
    for _ in range(3):
        training.zero_grad()
        w.square().mean().backward()
        training.step()
        training.load_state_dict(training.state_dict())
    return w.mean()


def reflected(device, data, **options):
    level = torch.tensor([0.1, 0.3], device=device, requires_grad=True)

    class SDE:
        noise_type, sde_type = "diagonal", "ito"

        def f_and_g(self, t, y):
            return level - y, (y / 4).sqrt()

    y0, ts = torch.full((4000, 2), 0.05, device=device), torch.tensor([0, 0.5], device=data)
    box = torch.zeros(2, device=data), [None, 0.4]
    paths = gmv.sdeint(SDE(), y0, ts, box=box, dt=0.1, local_times=True, rng=0, **options)
    means = torch.stack(paths)[:, -1].mean(1)
    return means, *torch.autograd.grad(means[0].sum(), level)


def brownian(device, *size):
    return torchsde.BrownianInterval(0, 1, size, torch.float32, device, entropy=0)


def folded(device, data):
    sde = gmv.as_sde(problem(data), particles=16, rng=0)
    t = torch.zeros((), device="cpu")
    return sde.f(t, sde.y0), sde.g(t, sde.y0), sde.gamma(sde.y0[None])


def distances(device, data):
    a, b = kernel(data), kernel(data, 30, 1)
    brackets = gmv.cut_norm(a - 0.5), gmv.cut_norm(a[:9, :9] - 0.5), gmv.delta2(a, b[:5, :5])
    return [bracket.upper for bracket in (*brackets, gmv.cut_distance(a, b))]


def conversions(device, data):
    w = kernel(data, 6)
    return (
        gmv.vertex_order(w),
        gmv.coarsen(w, 2).values,
        gmv.sample_matrix(gmv.Bernoulli(w), 5, rng=0),
        gmv.to_sparse(w).toarray(),
        gmv.as_step_graphon(lambda x, y: w[0, 0] * w.new_tensor(x * y), 3).values,
    )


def diagnostics(device, data):
    model = plain(data)
    result = gmv.solve_fokker_planck(model, [0.1], tolerance=1e-4)
    return gmv.free_energy(model, result), gmv.velocity(model, result)


def general(data):
    c = torch.tensor([0.5, 2.0], device=data)
    return gmv.Problem(
        None,
        torch.tensor(START, device=data),
        drift=lambda t, x, gamma: c[1] * (1 - x) * (gamma @ gamma) / len(gamma) - x,
        sigma=lambda t, x, gamma: c[0] * (x * (1 - x)).sqrt(),
        box=(0, 1),
    )


def trained(device, data):
    x = torch.linspace(0, 1, 8, device=data)
    network = gmv.nn.mlp(x, x * x, sigma=0)
    run = gmv.nn.train(
        network, 0.2, widths=3, step=0.1, batch=4, dtype=torch.float32, device=device, rng=0
    )
    return [run["loss"].values, network.predict(run, x)]


def network_limit(device, data):
    x = torch.linspace(0, 1, 8, device=data)
    return gmv.nn.limit(gmv.nn.mlp(x, x * x), 0.02, widths=2, tolerance=1e-2, rng=0)["loss"].values


def study(name, **options):
    def call(device, data):
        result = getattr(gmv, name)(plain(data), [0.125], device=device, rng=0, **options)
        return result[next(iter(result))].mean()

    return call


#: Calls of (the device of the run, the device of the user's data) that work in float32 there.
IN_FLOAT32 = {
    "nn.train": trained,
    "pnsgd in float32": lambda *on: run_pnsgd(*on, torch.float32, batch=2, scheme="bridge"),
    "pnsgd on a path": lambda *on: run_pnsgd(*on, torch.float32, bm=brownian(on[1], 64, 64)),
    "gradient": own_gradient,
    "objective": objective,
    "optimizer": optimizer,
    "optimizer, tiny steps": lambda *on: optimizer(*on, lr=1e-8, sigma=0),
    "sdeint": reflected,
    "sdeint, mirror": lambda *on: reflected(*on, scheme="mirror", bm=brownian(on[1], 4000, 2)),
    "sdeint, projection": lambda *on: reflected(*on, scheme="projection"),
    "distances": distances,
    "conversions": conversions,
    "compare": lambda _, data: gmv.compare(kernel(data), 0.5),
    "solve_limit": lambda _, data: gmv.solve_limit(problem(data), 0.01),
}
CALLS = IN_FLOAT32 | {
    "pnsgd": lambda *on: run_pnsgd(*on, replicas=2, labels="random", noise="uniform"),
    "particles": lambda *on: particles(
        *on, density=4, paths=[(0.1, 0.9)], labels=[0.3], observe={"t": gmv.triangle()}
    ),
    "particles to a tolerance": lambda *on: particles(
        *on, plain, particles=None, dt=None, tolerance=0.02
    ),
    "particles on chosen cells": lambda *on: particles(
        *on, lambda data: plain(data, gmv.product()), particles=64, scheme="mirror"
    ),
    "particles by torchsde": lambda *on: particles(*on, plain, scheme="torchsde"),
    "particles, any equation": lambda *on: particles(*on, general),
    "pnsgd, any equation": lambda device, data: gmv.pnsgd(
        general(data), 0.1, n=64, step=0.05, scheme="bridge", device=device, rng=0
    ).mean(["x", "y"]),
    "solve_limit, any equation": lambda _, data: gmv.solve_limit(general(data), 0.02).gamma.values,
    "differentiable_limit": lambda _, data: gmv.differentiable_limit(
        plain(data), 0.02, tolerance=1e-3
    ),
    "fluctuations": lambda _, data: (
        gmv.fluctuations(plain(data), 0.02, tolerance=0.05).entry_variance.values
    ),
    "stability": lambda _, data: (
        gmv.stability(p := plain(data), gmv.stationary(p), count=1).growth_rate.values
    ),
    "continuation": lambda _, data: (
        gmv.continuation(
            lambda sigma: plain(data, 0.5).replace(sigma=sigma), (1, 1.1), tolerance=1e-3
        ).gamma.values
    ),
    "minimize": lambda *_: gmv.minimize(gmv.triangle() - gmv.edge(), starts=2, rng=0).gamma.values,
    "nn.limit": network_limit,
    "as_sde": folded,
    "gradient_flow": lambda _, data: gmv.gradient_flow(problem(data), 0.02, tolerance=1e-3),
    "stationary": lambda _, data: gmv.stationary(problem(data, sigma=1), tolerance=1e-3),
    "diagnostics": diagnostics,
    "coupled_paths": lambda _, data: gmv.coupled_paths(plain(data), 0.02, n=2, step=0.02, rng=0),
    "convergence_study": study("convergence_study", sizes=[8, 16, 32], replicas=2, step=1 / 16),
    "step_study": study("step_study", n=8, steps=[1 / 8, 1 / 16, 1 / 32], replicas=3),
    "chaos_study": study("chaos_study", sizes=[4, 8], replicas=32, step=1 / 16),
}
#: The device of the run and that of the data. If both are the accelerator, it is also torch's
#: default device, and autocast is on.
CASES = [(name, "cuda", "cuda") for name in CALLS] + [
    (name, *devices)
    for name in ("pnsgd", "gradient", "objective", "particles", "sdeint, mirror")
    for devices in (("cpu", "cuda"), ("cuda", "cpu"))
]


def numbers(result):
    if isinstance(result, xr.Dataset):
        result = [array.values for array in result.values() if array.dtype.kind == "f"]
    if isinstance(result, list | tuple):
        return np.concatenate([numbers(part) for part in result])
    return np.ravel(result.numpy(force=True) if torch.is_tensor(result) else result).astype(float)


@pytest.fixture
def expected(name, monkeypatch, _known={}):  # noqa: B006
    monkeypatch.setattr("graphon_mv.stepping.devices.has_loops", lambda device: False)
    if name not in _known:
        _known[name] = numbers(CALLS[name]("cpu", "cpu"))
    return _known[name]


def require_agreement(found, expected, is_real):
    np.testing.assert_allclose(numbers(found), expected, atol=0.03 if is_real else 1e-6)


@pytest.mark.parametrize(("name", "device", "data"), CASES)
def test_on_an_accelerator(name, device, data, expected, accelerator):
    switched_on = device == data
    with ExitStack() as stack:
        if switched_on:
            torch.set_default_device(accelerator)
            stack.callback(torch.set_default_device, None)
            stack.enter_context(torch.autocast("cuda" if torch.cuda.is_available() else "cpu"))
        found = CALLS[name](device, data)
        assert torch.empty(0).is_cuda == switched_on
    require_agreement(found, expected, torch.cuda.is_available())


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_on_a_device_without_float64(name, expected, monkeypatch):
    is_real = torch.backends.mps.is_available()
    with nullcontext() if is_real else Accelerator("mps", monkeypatch):
        require_agreement(CALLS[name]("mps", "mps"), expected, is_real)


def test_what_needs_float64_is_refused_without_it(monkeypatch):
    with Accelerator("mps", monkeypatch), pytest.raises(ValueError, match="cannot be used"):
        gmv.simulate_limit(plain("cpu"), 1, device="mps")


def test_values_on_the_device_are_checked(accelerator):
    with pytest.raises(ValueError, match="not symmetric"):
        gmv.edge()(kernel(accelerator).triu())
    fading = plain("cpu").replace(sigma=lambda t, gamma: gamma.mean() - t)
    with pytest.raises(ValueError, match="stay finite and at least 0"):
        gmv.pnsgd(fading, 1, step=0.1, device=accelerator, rng=0)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2) * x[0],
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.nn.Parameter(x).detach().numpy(),
        lambda x: np.sin(x),
        lambda x: x.clone().uniform_(generator=torch.Generator()),
    ],
)
def test_the_accelerator_enforces_its_rules(mistake, accelerator):
    x = torch.ones(2, device=accelerator)
    assert (x[torch.tensor([0])] * torch.tensor(2.0)).cpu().numpy() == 2
    with pytest.raises((RuntimeError, TypeError), match=r"device|numpy"):
        mistake(x)
