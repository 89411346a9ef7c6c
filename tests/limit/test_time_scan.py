import math

import numpy as np
import pytest
import torch

from graphon_mv.coefficient import Coefficient
from graphon_mv.limit.memoised import Memoised
from graphon_mv.limit.time_scan import TimeScan

TIMES = np.linspace(0, 1, 41)
BUFFER = torch.zeros((), dtype=torch.float64)


def in_place(t, x, gamma):
    twice = 2 * x
    alias = twice
    twice *= math.cos(t)
    return alias


def through_numpy(t, x, gamma):
    values = x + 1
    values.numpy()[:] *= math.cos(t)
    return values


def by_autograd(t, x, gamma):
    with torch.enable_grad():
        leaf = x.clone().requires_grad_()
        (leaf.sum() * (2 if 0.4 < t < 0.6 else 1)).backward()
    return leaf.grad


def degrees(t, x, gamma):
    d = gamma.mean(dim=1)
    return torch.stack([x, x * np.cos(float(t))]).sum(0) * (d[:, None] + d) / len(gamma @ gamma.T)


DRIFTS = {
    "a travelling bump": lambda t, x, gamma: torch.exp(-(((x - float(t)) / 0.1) ** 2)),
    "a branch on the time": lambda t, x, gamma: 1 - x if t < 0.5 else 0.3,
    "a branch on a value": lambda t, x, gamma: x if gamma.mean() > math.sin(t) else -gamma,
    "torch on the time": lambda t, x, gamma: t.sin() * x if t < 0.5 else x,
    "a tensor that changes": lambda t, x, gamma: x * BUFFER.fill_(math.cos(t)),
    "a test of the type": lambda t, x, gamma: x * math.cos(t) * (1 + torch.is_tensor(x)),
    "in place": in_place,
    "through NumPy": through_numpy,
    "by autograd": by_autograd,
    "degrees": degrees,
}


def scan_of(drift):
    function = Coefficient(drift, "drift", (0, 1), signed=True)
    return TimeScan(function, function.small_graphons()[0])


@pytest.mark.parametrize("name", DRIFTS)
def test_a_scan_agrees_with_one_plain_call_at_each_time(name):
    scan = scan_of(DRIFTS[name])
    plain = [scan._one_by_one(torch.tensor([t], dtype=torch.float64)).item() for t in TIMES]
    assert np.ptp(plain) > 0.01
    np.testing.assert_allclose(scan(TIMES), plain, rtol=1e-13)


def test_only_operations_that_the_time_enters_are_repeated():
    x = Memoised(torch.arange(4.0).view(2, 2), [])

    def term(factor):
        return factor * torch.sin(x @ x.T).mean(dim=1)[:, None] / len(x)

    assert term(0.5) is term(0.5)
    assert term(0.5) is not term(0.6)
    assert (x > 1) * 1 is not (x > 1) * 1.0


@pytest.mark.parametrize(
    ("drift", "expected"),
    [
        (lambda t, x, gamma: x * (2 if 0.6 < t < 0.64 else 1), [True, False]),
        # These two stay as they are at the scan's graphon, but not at a denser one.
        (lambda t, x, gamma: (gamma.mean() - 0.9).relu() * math.sin(t), [False, False]),
        (lambda t, x, gamma: x * math.sin(t) if gamma.mean() > 0.9 else x, [False, False]),
    ],
)
def test_a_function_is_steady_only_if_it_is_so_at_every_graphon(drift, expected):
    scan = scan_of(drift)
    scan(TIMES)
    assert scan.is_steady(np.array([0, 0.5]), np.array([0.5, 1])).tolist() == expected


def test_a_second_scan_skips_only_the_times_that_repeat_an_earlier_one():
    def pulse(t, x, gamma):
        return x * gamma.mean() * (2 if 0.51 < t < 0.56 else 1)

    def pulse_if_dense(t, x, gamma):
        return 2 * x if gamma.mean() > 0.9 and 0.51 < t < 0.56 else x

    for drift, expected in (pulse, [0, 0.525]), (pulse_if_dense, TIMES):
        np.testing.assert_allclose(scan_of(drift).beside(scan_of(drift), TIMES)[0], expected)
