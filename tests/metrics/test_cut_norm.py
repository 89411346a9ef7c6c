import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import graphon_mv as gmv
from graphon_mv.metrics import cut_norm as module


def brute_force(values, widths=None):
    areas = 1 / values.size if widths is None else np.outer(widths, widths)
    masses, size, best = values * areas, len(values), 0
    for start in range(0, 2**size, 2**14):
        sets = np.arange(start, min(start + 2**14, 2**size))[:, None] >> np.arange(size) & 1
        sums = sets @ masses
        best = max(best, sums.clip(0).sum(axis=1).max(), (-sums).clip(0).sum(axis=1).max())
    return best


def integral(kernel, sets):
    masses = kernel.values * np.outer(kernel.widths, kernel.widths)
    return abs(masses[np.ix_(*sets)].sum())


def symmetric(matrix):
    return np.triu(matrix) + np.triu(matrix, 1).T


def random_kernel(seed, size, kind):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=size)
    values = {
        "noise": rng.normal(size=(size, size)),
        "shifted": rng.normal(0.5, size=(size, size)),
        "heavy": rng.standard_cauchy((size, size)),
        "sparse": rng.choice([-1, 0, 1], (size, size), p=[0.1, 0.8, 0.1]),
        "rank one": np.outer(factor, factor),
        "diagonal": np.diag(factor),
    }[kind]
    return gmv.StepGraphon(symmetric(values), rng.dirichlet(np.ones(size)) if seed % 2 else None)


KINDS = ["noise", "shifted", "heavy", "sparse", "rank one", "diagonal"]
SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.integers(1, 12), st.sampled_from(KINDS))
def test_small_kernels_are_exact(seed, size, kind):
    kernel = random_kernel(seed, size, kind)
    norm = gmv.cut_norm(kernel)
    assert norm.lower == norm.upper == pytest.approx(brute_force(kernel.values, kernel.widths))
    assert integral(kernel, norm.witness) == pytest.approx(norm.lower)


@pytest.mark.parametrize("size", [17, 20])
def test_exact_up_to_twenty_blocks(size):
    kernel = random_kernel(size, size, "noise")
    norm = gmv.cut_norm(kernel)
    truth = brute_force(kernel.values, kernel.widths)
    assert norm.lower == norm.upper == pytest.approx(truth, rel=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@given(seed=SEEDS, size=st.integers(2, 12))
def test_the_relaxation_brackets_the_truth(kind, seed, size):
    kernel = random_kernel(seed, size, kind)
    truth = brute_force(kernel.values, kernel.widths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "EXACT_SIZE", 0)
        norm = gmv.cut_norm(kernel)
    assert 0.97 * truth <= norm.lower <= truth * (1 + 1e-12)
    assert truth * (1 - 1e-12) <= norm.upper <= 1.79 * truth  # Grothendieck's constant
    assert integral(kernel, norm.witness) == pytest.approx(norm.lower)


def random_matrix(seed, shape, kind):
    """A corner of a symmetric kernel, away from its diagonal unless that is all it has."""
    values, skip = (
        random_kernel(seed, sum(shape), kind).values,
        1 if kind == "diagonal" else shape[0],
    )
    return values[: shape[0], skip : skip + shape[1]]


@pytest.mark.parametrize("kind", KINDS)
@given(seed=SEEDS, shape=st.tuples(st.integers(1, 11), st.integers(1, 14)))
def test_rectangular_and_directed_matrices_against_brute_force(kind, seed, shape):
    matrix = random_matrix(seed, shape, kind)
    truth, exact = brute_force(matrix), gmv.cut_norm(matrix)
    assert exact.lower == exact.upper == pytest.approx(truth)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "EXACT_SIZE", 0)
        relaxed = gmv.cut_norm(matrix)
    assert 0.95 * truth <= relaxed.lower <= truth * (1 + 1e-12)
    assert truth * (1 - 1e-12) <= relaxed.upper <= 1.79 * truth
    for norm in exact, relaxed:
        assert abs(matrix[np.ix_(*norm.witness)].sum()) / matrix.size == pytest.approx(norm.lower)


@pytest.mark.parametrize("shape", [(300, 300), (512, 128), (40, 700)])
def test_directed_noise_is_bracketed_within_a_quarter(shape):
    noise = np.random.default_rng(0).normal(size=shape)
    norm = gmv.cut_norm(noise)
    assert norm.lower < norm.upper < 1.25 * norm.lower
    assert abs(noise[np.ix_(*norm.witness)].sum()) / noise.size == pytest.approx(norm.lower)


def test_a_thin_or_blown_up_rectangle_is_exact():
    rng = np.random.default_rng(0)
    thin, small = rng.normal(size=(10, 900)), rng.normal(size=(6, 7))
    for matrix, truth in (thin.T, brute_force(thin)), (np.tile(small, (9, 20)), brute_force(small)):
        norm = gmv.cut_norm(matrix)
        assert norm.lower == norm.upper == pytest.approx(truth)
        assert abs(matrix[np.ix_(*norm.witness)].sum()) / matrix.size == pytest.approx(truth)


def test_gaussian_noise_is_bracketed_within_a_fifth():
    noise = symmetric(np.random.default_rng(0).normal(size=(512, 512)))
    norm = gmv.cut_norm(noise)
    assert norm.lower < norm.upper < 1.2 * norm.lower
    assert integral(gmv.StepGraphon(noise), norm.witness) == pytest.approx(norm.lower, rel=1e-12)
    cheap = module.cut_bracket(noise, np.full(512, 1 / 512), tight=False)
    assert cheap.lower == norm.lower
    assert cheap.upper > norm.upper


def test_a_planted_rectangle_is_found_at_4096():
    kernel = symmetric(np.random.default_rng(0).normal(size=(4096, 4096)))
    kernel[:1024, :1024] += 1
    norm = gmv.cut_norm(kernel)
    assert kernel[:1024, :1024].sum() / 4096**2 <= norm.lower <= norm.upper < 1.1 * norm.lower


def test_a_large_product_kernel_has_its_closed_form():
    factor = np.random.default_rng(0).normal(0.1, size=300)
    truth = max(factor.clip(0).mean(), -factor.clip(None, 0).mean()) ** 2
    norm = gmv.cut_norm(np.outer(factor, factor))
    assert norm.lower == pytest.approx(truth, rel=1e-12)
    assert truth <= norm.upper < 1.001 * truth


def test_a_blown_up_block_model_is_exact():
    small = random_kernel(0, 9, "noise")
    block = np.random.default_rng(0).permutation(np.repeat(np.arange(9), 30))
    large = gmv.StepGraphon(small.values[np.ix_(block, block)])
    norm = gmv.cut_norm(large)
    assert norm.lower == norm.upper == pytest.approx(brute_force(small.values, small.widths))
    assert integral(large, norm.witness) == pytest.approx(norm.lower)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ([[1, -1], [-1, -3]], 1),
        (torch.tensor([[1, -1], [-1, -3]]), 1),
        (xr.DataArray([[1, -1], [-1, -3]]), 1),
        (np.full((30, 30), 1e-9), 1e-9),
        (np.zeros((30, 30)), 0),
        (-0.3, 0.3),
        (lambda x, y: (x - 0.5) * (y - 0.5), 1 / 64),
        (nx.cycle_graph(50), 2 / 50),
        (np.eye(4, dtype=bool), 1 / 4),
        ([[0, 1], [-1, 0]], 1 / 4),
        (nx.DiGraph([(0, 1, {"weight": 2}), (1, 2, {"weight": -1})]), 2 / 9),
        (pd.DataFrame([[1, -3], [2, 1]], list("ab"), list("xy")), 3 / 4),
        (xr.DataArray([[1, -1, 2]], dims=("to", "from")), 1),
        (torch.tensor([[1.0], [-4.0], [2.0]], requires_grad=True), 4 / 3),
        (scipy.sparse.eye_array(2, 5), 1 / 5),
    ],
)
def test_known_values(kernel, expected):
    norm = gmv.cut_norm(kernel)
    assert norm.lower == pytest.approx(expected, rel=1e-12, abs=0)
    assert norm.upper == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize("scale", [1e-200, -1, 1e200])
def test_the_bracket_scales(scale):
    values = random_kernel(0, 40, "noise").values
    plain, scaled = gmv.cut_norm(values), gmv.cut_norm(scale * values)
    assert scaled.lower / abs(scale) == pytest.approx(plain.lower)
    assert scaled.upper / abs(scale) == pytest.approx(plain.upper, rel=1e-3)


def test_deterministic_and_leaves_generators_alone():
    kernel, state = random_kernel(0, 60, "noise"), torch.get_rng_state()
    first, second = gmv.cut_norm(kernel), gmv.cut_norm(kernel)
    assert (first.lower, first.upper) == (second.lower, second.upper)
    assert torch.equal(state, torch.get_rng_state())


def test_bad_kernels_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"kernel\[0, 2\] is inf"):
        gmv.cut_norm([[0, 1, np.inf], [0, 0, 0]])
    with pytest.raises(ValueError, match=r"kernel\[0, 0\] is nan"):
        gmv.cut_norm([[np.nan]])
    monkeypatch.setattr(module, "MOST_BLOCKS", 10)
    with pytest.raises(ValueError, match=r"kernel has 11 blocks.*coarsen"):
        gmv.cut_norm(np.eye(11))
