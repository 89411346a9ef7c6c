import copy
import io
import math

import numpy as np
import pytest
import torch

from graphon_mv.optim import PNSGD

from reference import reflected_moments

X = torch.from_numpy(np.random.default_rng(0).normal(size=(9, 3)))
SHAPES = {"U": (70, 3), "b": (70,), "W": (33, 70), "a": (2, 33), "c": (2,)}
AXES = {"U": (0,), "b": [-1], "W": (0, 1), "a": (1,), "c": ()}


def network(dtype=torch.float64, device="cpu"):
    rng = np.random.default_rng(1)
    return {
        name: torch.tensor(rng.uniform(-1, 1, shape)).to(device, dtype).requires_grad_()
        for name, shape in SHAPES.items()
    }


def loss(p):
    h = torch.tanh(X.to(p["U"]) @ p["U"].T + p["b"])
    h = torch.tanh(3 * h @ p["W"].T / 70)
    return (h @ p["a"].T / 33 + p["c"] - 3 * X[:, :2].to(h)).square().mean()


def optimizer_of(p, **options):
    groups = [{"params": p[name], "wide_axes": AXES[name]} for name in p]
    return PNSGD(groups, **{"lr": 0.05, "sigma": 0.5, "box": (-1, 1), "rng": 0} | options)


def train(p, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(p).backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_without_noise_it_is_the_plain_loop(dtype, device):
    ours, plain = network(dtype, device), network()
    train(ours, optimizer_of(ours, sigma=0), 40)
    sizes = {"U": 70, "b": 70, "W": 33 * 70, "a": 33, "c": 1}
    for _ in range(40):
        for name, g in zip(plain, torch.autograd.grad(loss(plain), [*plain.values()]), strict=True):
            plain[name].data -= 0.05 * sizes[name] * g
        plain["W"].data.clamp_(-1, 1)
    assert plain["W"].abs().max() == 1 < plain["a"].abs().max()
    for name in plain:
        np.testing.assert_allclose(
            ours[name].detach().cpu(), plain[name].detach(), atol=300 * torch.finfo(dtype).eps
        )


@pytest.mark.parametrize("noise", ["gaussian", "uniform"])
def test_every_entry_gets_its_own_noise_and_neurons_get_none(noise, device):
    w, bias = torch.zeros(101, 101, device=device), torch.zeros(101, device=device)
    w.grad, bias.grad = torch.zeros_like(w), torch.zeros_like(bias)
    groups = [{"params": w}, {"params": bias, "wide_axes": (0,)}]
    optimizer = PNSGD(groups, lr=0.04, sigma=2, box=(-9, 9), noise=noise, wide_axes=(0, 1), rng=0)
    optimizer.step()
    first = w.clone()
    optimizer.step()
    shifted = first.view(-1).roll(2048).view_as(w)
    draws = torch.stack([first, first.T, shifted, w - first]).flatten(1).cpu().numpy() / 0.4
    assert np.abs(draws @ draws.T / 101**2 - np.eye(4)).max() < 4.5 * math.sqrt(2) / 101
    assert (np.abs(draws).max() < 3**0.5 + 1e-5) == (noise == "uniform")
    assert not bias.any()


def test_the_bridge_gives_a_rectangle_the_reflected_law(device):
    mean, variance = reflected_moments(1, 0, drift=1, sigma=1, box=(-1, 1))
    gaps = {}
    for scheme in "bridge", "projection":
        w = torch.zeros(150, 210, dtype=torch.float64, device=device, requires_grad=True)
        optimizer = PNSGD([w], 1, sigma=1, box=(-1, 1), scheme=scheme, wide_axes=(0, 1), rng=0)
        (-w.mean()).backward()
        optimizer.step()
        gaps[scheme] = abs(w.mean().item() - mean) / math.sqrt(variance / w.numel())
    assert gaps["bridge"] < 4.5 < gaps["projection"]


def test_a_network_resumes_exactly_on_any_threads(set_threads):
    p, file = network(), io.BytesIO()
    p["W"] = p["W"].detach().T.contiguous().T.requires_grad_()
    optimizer = optimizer_of(p)
    train(p, optimizer, 3)
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    twin = copy.deepcopy(p)
    resumed = optimizer_of(twin, rng=None)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    train(p, optimizer, 3)
    set_threads(2)
    train(twin, resumed, 3)
    for name in p:
        torch.testing.assert_close(p[name], twin[name], atol=1e-13, rtol=0)


def test_a_neuron_keeps_the_walls_of_its_own_group():
    b = torch.zeros(4, requires_grad=True)
    optimizer = PNSGD([{"params": b, "box": (-0.5, 1)}], lr=1, wide_axes=(0,))
    b.mean().backward()
    optimizer.step()
    assert b.tolist() == 4 * [-0.5]


def test_a_network_steps_on_an_accelerator(accelerator):
    here, there = network(), network(device=accelerator)
    for p in here, there:
        train(p, optimizer_of(p, sigma=0), 3)
    torch.testing.assert_close(there["W"].cpu(), here["W"])
    train(there, optimizer_of(there, scheme="bridge"), 1)
    assert there["W"].is_cuda
