"""The compiled step against its twin on tensors, which a state that requires grad takes."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import graphon_mv as gmv

F32, F64 = torch.float32, torch.float64


class SDE:
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, f, g):
        self.f, self.g = f, g


def pull(t, y):
    return 2 * t - 3 * y.flip(-1)


#: g, and a box that holds (0.3, 0.7).
NOISES = {
    "additive": (lambda t, y: (0.3 + t).expand_as(y), ([0, 0.1, 0.2], [1, 0.8, 5])),
    "one wall": (lambda t, y: 0.3 + y.abs(), ([0.25, None, None], [None, 0.75, None])),
    "smooth": (lambda t, y: 0.3 + y / (9 - 20 * t), (0.3, 0.7)),
    "vanishing": (lambda t, y: (y * (1 - y)).sqrt() / 2, (0, 1)),
    "vanishing below": (lambda t, y: (y - 0.25).sqrt() / 4, (0.25, 0.75)),
    "vanishing to rounding": (lambda t, y: (math.pi * y).sin().abs().sqrt() / 2, (0, 1)),
    "coupled": (lambda t, y: y.roll(1, -1) * y / 2 + y.std() / 4, (0, 1)),
    "split steps": (lambda t, y: torch.full_like(y, 2.0), (0.3, 0.7)),
    "silent": (lambda t, y: torch.zeros_like(y), (0.3, 0.7)),
}


def start(paths=699, dtype=F64):
    """Its 2,097 entries fill a block and a vector and leave some, and are not contiguous."""
    return torch.linspace(0.31, 0.69, 3 * paths, dtype=dtype).view(3, paths).T


def run(sde, y0, box=(0, 1), **options):
    options = {"dt": 0.02, "local_times": True, "rng": 0} | options
    return torch.stack(gmv.sdeint(sde, y0, [0, 0.1, 0.3], box=box, **options))


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("bridge", F64), ("bridge", F32), ("mirror", F64), ("projection", F64)]
)
@pytest.mark.parametrize("name", NOISES)
def test_a_seed_gives_one_path_with_autograd_and_without(name, scheme, dtype):
    g, box = NOISES[name]
    fused, plain, other = (
        run(SDE(pull, g), start(dtype=dtype).requires_grad_(grad), box, scheme=scheme, rng=rng)
        for grad, rng in [(False, 0), (True, 0), (False, 1)]
    )
    assert fused[1:].any()
    # A square root at the wall turns a rounding error ε into √ε.
    torch.testing.assert_close(fused, plain, rtol=0, atol=torch.finfo(dtype).eps ** 0.5)
    assert torch.equal(fused, other) == (name == "silent")


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # Within forward_ad.
def test_a_parameter_that_acts_only_later_gets_its_gradient():
    def end(rate):
        sde = SDE(lambda t, y: -rate * y if t > 0.15 else -y, NOISES["additive"][0])
        return run(sde, start())[:, -1].mean(dim=(1, 2))

    rate = torch.tensor(2.0, dtype=F64)
    expected = (end(rate + 1e-6) - end(rate - 1e-6)) / 2e-6
    torch.testing.assert_close(torch.autograd.functional.jacobian(end, rate), expected)
    with forward_ad.dual_level():
        dual = end(forward_ad.make_dual(rate, torch.ones_like(rate)))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected)


def test_the_states_that_f_has_seen_are_not_overwritten():
    seen = []
    sde = SDE(lambda t, y: seen.append((y, y.clone())) or y, NOISES["vanishing"][0])
    run(sde, start())
    assert all(torch.equal(*pair) for pair in seen)


def test_threads_change_nothing():
    before, found = torch.get_num_threads(), []
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            found.append(run(SDE(pull, NOISES["vanishing"][0]), start(3000)))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


def test_paths_in_different_blocks_have_independent_noise():
    sde = SDE(lambda t, y: 0 * y, lambda t, y: torch.ones_like(y))
    steps = run(sde, torch.zeros(8, 8192, dtype=F64), (None, None), dt=1)[0].diff(dim=0)
    correlations = steps.reshape(64, 2048).corrcoef() - torch.eye(64)
    assert correlations.abs().max() < 5.5 / 2048**0.5
