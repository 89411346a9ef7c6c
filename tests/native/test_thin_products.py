from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from graphon_mv.native import thin_products
from graphon_mv.native.thin_products import ThinProducts


def whole(*shape):
    """Small whole numbers, whose sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).float()


LAYOUTS = [
    whole,
    lambda m, n: whole(n, m).T,
    lambda m, n: whole(m + 1, 2 * n)[1:, ::2],
    lambda m, n: whole(1, n).expand(m, n),
]
SIZES, LAYOUT = st.integers(1, 300), st.sampled_from(LAYOUTS)


@given(SIZES, SIZES, SIZES, LAYOUT, LAYOUT)
def test_any_shapes_and_layouts_give_torchs_product(m, k, n, left, right):
    a, b = left(m, k), right(k, n)
    found = thin_products._product(a, b)
    assert found.is_contiguous()
    assert torch.equal(found, a @ b)


def test_callers_on_two_threads_do_not_disturb_each_other(set_threads):
    set_threads(1)
    a, b = whole(600, 400), whole(400, 32)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda k: thin_products._product(k * a, b), range(100))
        assert all(torch.equal(each, k * a @ b) for k, each in enumerate(found))


@pytest.mark.parametrize(
    ("layer", "calls"),
    [
        (lambda x, w: x @ w.T, True),
        (lambda x, w: torch.mm(w, x.T).T, True),
        (lambda x, w: linear(x, w, w[:, 0]), True),
        (lambda x, w: (x.double() @ w.T.double()).float(), False),
        (lambda x, w: torch.vmap(lambda x: x @ w.T)(x[None])[0], False),
    ],
)
def test_values_and_two_derivatives_are_torchs(layer, calls, monkeypatch, set_threads):
    def derivatives():
        x, w = whole(33, 390).requires_grad_(), whole(350, 390).requires_grad_()
        value = layer(x, w)
        first = torch.autograd.grad((value * whole(33, 350)).sum(), (x, w), create_graph=True)
        return value, *first, *torch.autograd.grad(first[0].abs().sum() + first[1].sum(), (x, w))

    set_threads(2)
    expected, seen, product = derivatives(), [], thin_products._product
    monkeypatch.setattr(thin_products, "_product", lambda *x: seen.append(x) or product(*x))
    with ThinProducts():
        found = derivatives()
    assert bool(seen) == calls
    assert all(map(torch.equal, found, expected))
