import networkx as nx
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import graphon_mv as gmv
from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.objectives.objective import Power

from reference import fast_derivative

DEGREES = gmv.functional(lambda w: (w.mean(1) ** 2).mean())
OBJECTIVES = [
    gmv.edge(),
    gmv.triangle() - gmv.edge(),
    gmv.triangle() - 2 * gmv.cycle(4) + gmv.cycle(5) + gmv.path(4) + gmv.star(2) + 3,
    gmv.hom_density([(0, 1), (0, 1), (1, 2), (2, 0), (2, 3)]),
    gmv.hom_density([(0, 1), (2, 3), (3, 4), (4, 2)]),
    gmv.entropy() + 50 * (gmv.edge() - 0.5) ** 2 + 50 * (gmv.triangle() - 0.1) ** 2,
    gmv.triangle() * gmv.triangle() * gmv.path(3),
    gmv.triangle() ** 3 + gmv.triangle() ** 6,
    gmv.cycle(4) / gmv.triangle() + gmv.triangle() ** 0.5,
    gmv.star(2) ** gmv.triangle(),
    2 * (gmv.entropy() + gmv.triangle()).at_mean(),
    (gmv.entropy() * gmv.triangle()).at_mean() ** 2,
]


def matrices(replicas, size, dtype=torch.float64):
    """Rows that differ a lot, so that a biased estimate shows."""
    rng = np.random.default_rng(size)
    rows = rng.permuted(np.tile(np.linspace(0.3, 0.95, size), (replicas, 1)), axis=1)
    noise = rng.uniform(0.7, 1, (replicas, size, size)) * rows[:, None] * rows[..., None]
    return torch.tensor((noise + noise.swapaxes(1, 2)) / 2, dtype=dtype)


def worst_score(objective, batch, replicas=4000, calls=5):
    """The largest gap between the estimates' mean and DR, in standard errors."""
    matrix = matrices(1, 3)
    stack = matrix.repeat(replicas, 1, 1)
    gradient = fast_derivative(objective, stack, batch, np.random.default_rng(0))
    estimates = torch.cat([gradient(stack).triu() for _ in range(calls)])
    gap = estimates.mean(0) - objective.derivative(matrix)[0].triu()
    return (gap.abs() / (estimates.std(0) / len(estimates) ** 0.5 + 1e-12)).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("replicas", "size"), [(1, 1), (3, 7), (2, 270)])
@pytest.mark.parametrize("objective", [*OBJECTIVES, DEGREES - gmv.triangle()], ids=str)
def test_the_upper_triangle_is_the_derivative(objective, replicas, size, dtype):
    stack = matrices(replicas, size, dtype)
    gradient = fast_derivative(objective, stack, None, None)
    for _ in range(2):
        result, expected = gradient(stack.mul_(0.9)), objective.derivative(stack)
        assert result.is_contiguous()
        assert result.dtype == dtype
        error = (result - expected).triu().abs().max()
        assert error <= 100 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("batch", [None, 17])
def test_half_products_agree_with_whole_ones_for_every_motif(batch, monkeypatch):
    monkeypatch.setattr("graphon_mv.objectives.buffered.gradient._HALVED_SAMPLES_FROM", 0)
    stack = matrices(2, 9)
    for motif in nx.graph_atlas_g()[:209]:
        slopes = []
        for halved in False, True:
            monkeypatch.setattr(
                "graphon_mv.objectives.buffered.gradient.worth_halving",
                lambda _, answer=halved: answer,
            )
            rng = np.random.default_rng(0)
            slopes.append(fast_derivative(gmv.hom_density(motif), stack, batch, rng)(stack).triu())
        torch.testing.assert_close(*slopes, rtol=1e-12, atol=0)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_estimates_are_unbiased(objective, batch):
    assert worst_score(objective, batch) < 4.5


def test_estimates_are_unbiased_for_every_motif_on_up_to_five_vertices():
    motifs = nx.graph_atlas_g()[:53]
    assert max(worst_score(gmv.hom_density(motif), 2, calls=1) for motif in motifs) < 4.5


def test_the_power_of_an_estimate_would_be_biased(monkeypatch):
    monkeypatch.setattr(Power, "_power", lambda self, at, p: self.parts[0].evaluate(at) ** p)
    assert worst_score(gmv.triangle() ** 3, 1) > 10


def test_a_triangle_step_samples_rows_independently_in_each_replica():
    stack = matrices(1, 20).repeat(2, 1, 1)
    options = 3 * stack[0, :, :, None] * stack[0, :, None]
    gradient = fast_derivative(gmv.triangle(), stack, 1, np.random.default_rng(0))
    gaps = [(gradient(stack)[:, None] - options).triu().abs().amax((2, 3)) for _ in range(600)]
    gap, vertices = torch.stack(gaps).min(-1)
    assert gap.max() < 1e-14
    assert len(vertices.unique()) == 20
    assert abs((vertices[:, 0] == vertices[:, 1]).sum() - 30) < 4.5 * 30**0.5
    assert abs((vertices[256:, 0] == vertices[:-256, 0]).sum() - 17.2) < 4.5 * 17.2**0.5


def test_a_large_batch_on_a_large_matrix_is_close():
    stack, objective = matrices(1, 270), gmv.cycle(4) + gmv.triangle() - gmv.edge()
    estimate = fast_derivative(objective, stack, 5000, np.random.default_rng(0))(stack)
    assert 0 < (estimate - objective.derivative(stack)).triu().abs().max() < 0.05


def test_sampling_makes_a_hopeless_motif_cheap():
    stack = torch.full((1, 200, 200), 0.5, dtype=torch.float64)
    with pytest.raises(ValueError, match="operations"):
        fast_derivative(gmv.clique(8), stack, None, None)
    estimate = fast_derivative(gmv.clique(8), stack, 2, np.random.default_rng(0))(stack)
    np.testing.assert_allclose(estimate.triu(), 28 * 0.5**26 * stack.triu())


def test_a_triangle_step_is_one_operation():
    class Record(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            operations.extend([function.__name__] if torch.is_tensor(result) else [])
            return result

    operations, stack = [], matrices(1, 7)
    gradient = Gradient(gmv.triangle() - gmv.edge(), stack, None, None)
    with Record():
        gradient(stack)
    assert operations == ["baddbmm_"]


def test_a_functional_is_exact_beside_motifs_but_cannot_be_sampled_alone():
    assert worst_score(DEGREES + gmv.triangle(), 1, replicas=200) < 4.5
    with pytest.raises(ValueError, match=r"batch=4.*gradient="):
        fast_derivative((DEGREES + gmv.entropy()), matrices(1, 3), 4, np.random.default_rng(0))
    with pytest.raises(MemoryError, match="batch="):
        fast_derivative(gmv.triangle(), matrices(1, 3), 10**14, np.random.default_rng(0))
