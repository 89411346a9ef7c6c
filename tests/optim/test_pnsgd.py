import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.optim import PNSGD

from reference import reflected_moments, turan

NOISY = {"lr": 0.01, "sigma": 0.5, "box": (0, 1), "rng": 0}


def matrix(n=6, batch=(), dtype=torch.float64, device="cpu"):
    values = torch.from_numpy(np.random.default_rng(n).uniform(0.2, 0.8, (*batch, n, n)))
    return torch.nn.Parameter(((values + values.mT) / 2).to(device, dtype))


def loss(w):
    return ((w @ w) * w).mean((-2, -1)).sum() / w.shape[-1] - w.mean((-2, -1)).sum()


def train(optimizer, steps, scheduler=None, objective=loss):
    parameters = [w for group in optimizer.param_groups for w in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum(map(objective, parameters)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return parameters[0].detach()


def test_it_matches_pnsgd_without_noise(device):
    w = matrix(batch=(2, 1), device=device)
    starts = w.detach().cpu().clone()
    train(gmv.optim.PNSGD([w], lr=0.05, sigma=0, box=(0, 1)), 200)
    for start, end in zip(starts[:, 0], w.detach().cpu()[:, 0], strict=True):
        expected = gmv.pnsgd(turan(start, sigma=0), 10, step=0.05).weights[0]
        np.testing.assert_allclose(end, expected, atol=1e-12)
    assert (w.min(), w.max()) == (0, 1)


def test_how_the_loss_reads_the_symmetric_matrix_does_not_matter():
    def upper(w):
        return loss(w.triu() + w.triu(1).T)

    ends = [train(PNSGD([matrix()], **NOISY), 20, objective=f) for f in (loss, upper)]
    torch.testing.assert_close(*ends, atol=1e-13, rtol=0)


@pytest.mark.parametrize("noise", ["gaussian", "rademacher"])
def test_noise_is_symmetric_fresh_and_of_the_stated_size(noise, device):
    a, b = (torch.zeros(100, 100, dtype=torch.float64, device=device) for _ in range(2))
    a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
    optimizer = PNSGD([a, b], lr=0.04, sigma=2, box=(-9, 9), noise=noise, rng=0)
    optimizer.step()
    first = a.clone()
    optimizer.step()
    assert torch.equal(a, a.T)
    draws = torch.stack([first / 0.4, (a - first) / 0.4, b / 0.4 / 2**0.5])
    draws = draws[:, *np.triu_indices(100)].cpu().numpy()
    assert np.abs(draws @ draws.T / 5050 - np.eye(3)).max() < 4.5 * math.sqrt(2 / 5050)
    assert np.allclose(np.abs(draws[0]), 1) == (noise == "rademacher")


def test_the_bridge_splits_a_long_step_and_has_the_reflected_law():
    mean, variance = reflected_moments(1, 0, drift=1, sigma=1, box=(-1, 1))
    gaps = {}
    for scheme in "bridge", "projection":
        w = torch.zeros(200, 200, dtype=torch.float64, requires_grad=True)
        optimizer = PNSGD([w], lr=1, sigma=1, box=(-1, 1), scheme=scheme, rng=0)
        entries = train(optimizer, 1, objective=lambda w: -w.mean())[np.triu_indices(200)]
        gaps[scheme] = abs(entries.mean() - mean) / math.sqrt(variance / len(entries))
    assert gaps["bridge"] < 4.5 < gaps["projection"]


def test_groups_schedulers_closures_and_missing_gradients():
    a, b, idle = (torch.zeros(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(3))
    groups = [{"params": a}, {"params": b, "box": (0, 0.25)}, {"params": idle, "sigma": 1}]
    optimizer = PNSGD(groups, lr=0.2, sigma=0, box=(0, 1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure():
        optimizer.zero_grad()
        value = -(a + b).mean()
        value.backward()
        return value.item()

    values = []
    for _ in range(3):
        with torch.no_grad():
            values.append(optimizer.step(closure))
        scheduler.step()
    assert values == pytest.approx([0, -0.4, -0.55])
    assert [w[0, 1].item() for w in (a, b, idle)] == pytest.approx([0.35, 0.25, 0])


def test_options_can_change_between_steps():
    optimizer = PNSGD([matrix()], **NOISY | {"sigma": 0})
    before = train(optimizer, 1, objective=lambda w: 0 * w.sum()).clone()
    optimizer.param_groups[0]["sigma"] = 0.5
    noisy = train(optimizer, 1, objective=lambda w: 0 * w.sum()).clone()
    optimizer.param_groups[0]["lr"] = 0
    assert (noisy != before).all()
    assert torch.equal(train(optimizer, 1), noisy)


def test_a_state_dict_resumes_exactly(device):
    def build(rng):
        groups = [
            {"params": matrix(device=device)},
            {"params": matrix(4, device=device), "lr": 0.1},
        ]
        return PNSGD(
            groups, np.float64(0.01), sigma=torch.tensor(0.5), box=np.array([0, 1]), rng=rng
        )

    whole, file = build(2**100), io.BytesIO()
    train(whole, 5)
    torch.save([whole.state_dict(), [group["params"][0] for group in whole.param_groups]], file)
    file.seek(0)
    state, weights = torch.load(file, weights_only=True)
    resumed = build(None)
    train(resumed, 2)
    resumed.load_state_dict(state)
    for group, saved in zip(resumed.param_groups, weights, strict=True):
        group["params"][0].data.copy_(saved)
    for optimizer in whole, resumed:
        optimizer.add_param_group({"params": matrix(3, device=device)})
        train(optimizer, 5)
    for ours, theirs in zip(whole.param_groups, resumed.param_groups, strict=True):
        assert torch.equal(ours["params"][0], theirs["params"][0])


def test_a_state_dict_kept_in_memory_rolls_back():
    w = matrix()
    optimizer = PNSGD([w], **NOISY)
    saved = train(optimizer, 3).clone(), optimizer.state_dict()
    first = train(optimizer, 4).clone()
    for _ in range(2):
        w.data.copy_(saved[0])
        optimizer.load_state_dict(saved[1])
        assert torch.equal(train(optimizer, 4), first)


def test_float32_keeps_steps_below_its_rounding_and_resumes_them():
    w = torch.full((2, 2), 1000.0, requires_grad=True)
    optimizer = PNSGD([w], lr=1e-3, sigma=0, box=(1000, 1001))
    for _ in range(100):
        train(optimizer, 1, objective=lambda w: -0.01 * w.mean())
        optimizer.load_state_dict(optimizer.state_dict())
    assert w[0, 1].item() == pytest.approx(1000.001, abs=4e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone_and_alike(clone):
    optimizer = PNSGD([matrix()], **NOISY)
    train(optimizer, 3)
    twin = clone(optimizer)
    assert torch.equal(train(twin, 4).clone(), train(optimizer, 4))


def test_seeds_and_the_global_generator():
    before = torch.get_rng_state()
    a, b, c = (train(PNSGD([matrix()], **NOISY | {"rng": r}), 2) for r in (1, 1, 1 + 2**32))
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
    assert torch.equal(torch.get_rng_state(), before)


def test_transposed_and_replaced_storage():
    expected = train(PNSGD([matrix()], **NOISY), 4)
    w = torch.nn.Parameter(matrix().detach().T)
    optimizer = PNSGD([w], **NOISY)
    train(optimizer, 2)
    w.data = w.data.contiguous()
    torch.testing.assert_close(train(optimizer, 2), expected, atol=1e-14, rtol=0)


def test_float32_with_asymmetry_at_rounding_level():
    w = torch.tensor([[0.7, 0.9], [0.9 + 1e-7, 1.1]], requires_grad=True)
    end = train(PNSGD([w], **NOISY | {"box": (0.7, 1.1)}), 30).double()
    assert torch.equal(end, end.T)
    assert 0.7 <= end.min() <= end.max() <= 1.1


def test_autograd_sees_the_update():
    w = matrix()
    optimizer = PNSGD([w], **NOISY)
    train(optimizer, 1)
    stale = w.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_gradient_changes_nothing(bad):
    optimizer = PNSGD([matrix(), matrix(4)], **NOISY)
    train(optimizer, 1)
    twin, (a, b) = copy.deepcopy(optimizer), optimizer.param_groups[0]["params"]
    b.grad[3, 0] = bad
    with pytest.raises(ValueError, match=r"gradient of params\[1\] is NaN or infinite"):
        optimizer.step()
    assert all(map(torch.equal, (a, b), twin.param_groups[0]["params"]))
    assert torch.equal(train(optimizer, 2), train(twin, 2))


def test_a_parameter_spoilt_between_steps_is_refused():
    w = matrix()
    optimizer = PNSGD([w], **NOISY)
    train(optimizer, 1)
    with torch.no_grad():
        w[0, 1] = 0
    with pytest.raises(ValueError, match="must be symmetric"):
        optimizer.step()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"params": [torch.eye(2).triu().roll(1)]}, ValueError, r"symmetric.*\(0, 1\)"),
        ({"params": [1.1 * torch.eye(2)]}, ValueError, r"is 1.1 at \(0, 0\), outside box"),
        ({"params": [math.nan * torch.eye(2)]}, ValueError, "is nan"),
        ({"params": [torch.zeros(2, 3)]}, ValueError, "square matrices"),
        ({"params": [torch.zeros(2)]}, ValueError, "square matrices"),
        ({"params": [torch.eye(2).half()]}, TypeError, "float32 or float64"),
        ({"params": [{"params": torch.eye(2), "sgima": 1}]}, ValueError, "'sgima'"),
        ({"params": [{"params": torch.eye(2), "momentum": 0.9}]}, ValueError, "'momentum'"),
        ({"wide_axes": 2}, TypeError, "tuple of at most two axes"),
        ({"wide_axes": (0, 2)}, ValueError, r"shape \(6, 6\), which lacks wide_axes"),
        ({"wide_axes": (1, -1)}, ValueError, "distinct axes"),
        ({"wide_axes": (0, 1), "box": (0.5, 1)}, ValueError, "outside box"),
        ({"params": [{"params": matrix(), "wide_axes": (0,), "sigma": 1}]}, ValueError, "averages"),
        ({"params": [{"params": matrix(), "wide_axis": (0,)}]}, ValueError, "'wide_axis'"),
        ({"lr": -1.0}, ValueError, "lr must be at least 0"),
        ({"sigma": math.nan}, ValueError, "sigma must be finite"),
        ({"sigma": None}, TypeError, "sigma is required"),
        ({"box": (0, math.inf)}, ValueError, "two finite numbers"),
        ({"noise": "gausian"}, ValueError, "Did you mean 'gaussian'"),
        ({"noise": "uniform", "scheme": "bridge"}, ValueError, "Brownian"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        PNSGD(**{"params": [matrix()], **NOISY, **change})


@pytest.mark.parametrize("scheme", ["projection", "bridge"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e9, -1e9, 1e21, -1e30])
def test_a_huge_gradient_ends_at_the_wall(size, dtype, scheme, device):
    w = matrix(9, dtype=dtype, device=device)
    optimizer = PNSGD([w], **NOISY | {"box": (-1, 1)}, scheme=scheme)
    w.grad = torch.full_like(w, size)
    optimizer.step()
    rounding = 2 * torch.finfo(dtype).eps ** 0.5
    torch.testing.assert_close(w.detach(), -w.grad.sign(), rtol=0, atol=rounding)
