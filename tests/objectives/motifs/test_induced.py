import itertools
import math
import pickle

import networkx as nx
import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.motifs import six_vertices

ATLAS = nx.graph_atlas_g()
WIDTHS = np.array([0.2, 0.3, 0.5])
VALUES = np.array([[0.1, 0.9, 0.4], [0.9, 0.7, 0.25], [0.4, 0.25, 0.6]])
KERNEL = gmv.StepGraphon(VALUES, WIDTHS)
PAW = [(0, 1), (1, 2), (0, 2), (2, 3)]


def on(vertices):
    return [graph for graph in ATLAS if len(graph) == vertices]


def differences(objective, step=1e-6):
    slopes = np.empty((3, 3))
    for i, j in np.ndindex(3, 3):
        change = np.zeros((3, 3))
        change[i, j] = step / 2
        up, down = (gmv.StepGraphon(VALUES + s * (change + change.T), WIDTHS) for s in (1, -1))
        slopes[i, j] = (objective(up) - objective(down)) / (2 * step * WIDTHS[i] * WIDTHS[j])
    return slopes


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6])
def test_it_counts_the_induced_subgraphs_of_a_blow_up(size):
    host = nx.to_numpy_array(nx.Graph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 0), (0, 2), (3, 3)]))
    graphs, counts = on(size), {}
    for picked in itertools.combinations_with_replacement(range(5), size):
        spanned = nx.from_numpy_array(host[np.ix_(picked, picked)] * (1 - np.eye(size)))
        k = next(k for k, graph in enumerate(graphs) if nx.is_isomorphic(graph, spanned))
        orders = math.factorial(size) / math.prod(map(math.factorial, np.bincount(picked)))
        counts[k] = counts.get(k, 0) + orders
    for k in range(len(graphs)) if size < 6 else [*list(counts)[::3], 100]:
        expected = counts.get(k, 0) / 5**size
        assert gmv.induced_density(graphs[k])(host).item() == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_chances_of_all_graphs_add_up_to_one(size):
    total = sum(map(gmv.induced_density, on(size)))
    assert total(KERNEL).item() == pytest.approx(1, abs=1e-14)
    assert total.derivative(KERNEL).abs().max() < 1e-13


def test_six_vertices_as_a_triangle_of_pairs_agree_with_elimination(monkeypatch):
    objective = gmv.induced_density([(0, 1), (1, 2), (2, 3), (3, 4), (1, 5), (2, 5)])
    noise = torch.rand(2, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    moments, widths = {IDENTITY: (noise + noise.mT) / 2}, torch.tensor([*WIDTHS, 0])

    def both():
        partials = objective.partials_at(moments, widths)[IDENTITY]
        return partials + 10 * objective.value_at(moments, widths)[..., None, None]

    monkeypatch.setattr(six_vertices, "_PIECE", 4 * 4**4)
    by_pairs = both()
    monkeypatch.setattr(six_vertices, "_MOST_BLOCKS", 0)
    assert torch.allclose(by_pairs, both(), rtol=0, atol=1e-14)


def soft(x):
    return torch.log(x + 0.1)


OBJECTIVES = [
    gmv.induced_density(PAW),
    gmv.induced_density([], vertices=2),
    gmv.induced_density([(0, 1)], vertices=3),
    gmv.induced_density(ATLAS[130]),
    gmv.relative_entropy(0.2),
    gmv.hom_density([(0, 1), (0, 1), (1, 2)]) + gmv.triangle() * gmv.edge() - gmv.entropy(),
    gmv.entrywise(soft).at_mean() + gmv.entrywise(soft) + gmv.entrywise(soft).complement(),
    gmv.functional(lambda w, w3: (w @ w3).mean() / len(w), features=[1, 3]),
]


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_complements_and_derivatives(objective):
    complement, flipped = objective.complement(), gmv.StepGraphon(1 - VALUES, WIDTHS)
    assert np.allclose(objective.derivative(KERNEL), differences(objective), atol=1e-7)
    assert complement(KERNEL).item() == pytest.approx(objective(flipped).item(), abs=1e-14)
    assert torch.allclose(complement.derivative(KERNEL), -objective.derivative(flipped))
    assert complement.complement()(KERNEL).item() == pytest.approx(objective(KERNEL).item())

    matrix = torch.tensor(VALUES, requires_grad=True)
    (gradient,) = torch.autograd.grad(complement(matrix), matrix)
    assert torch.allclose(9 * gradient, complement.derivative(VALUES))
    stack = matrix.detach()[None]
    buffered = Gradient(complement, stack, None, None)(stack).dense()
    assert torch.allclose(buffered.triu(), 9 * gradient.triu())


@pytest.mark.parametrize(
    "objective",
    [gmv.induced_density(PAW), gmv.triangle().complement(), (gmv.triangle() ** 2).complement()],
    ids=str,
)
def test_minibatches_are_unbiased(objective):
    stack = torch.tensor(VALUES).repeat(4000, 1, 1)
    draws = Gradient(objective, stack, 2, np.random.default_rng(0))(stack).dense().triu()
    mean, allowed = draws.mean(0), 4.5 * draws.std(0) / 4000**0.5
    assert ((mean - objective.derivative(VALUES).triu()).abs() <= allowed).all()
    assert not ((mean - 1.2 * objective.derivative(VALUES).triu()).abs() <= allowed).all()


@pytest.mark.parametrize(
    ("engine", "options", "allowed"),
    [
        (gmv.solve_fokker_planck, {}, 1e-5),
        (gmv.gradient_flow, {}, 1e-5),
        (gmv.simulate_limit, {"rng": 0, "tolerance": 3e-3}, 1e-2),
    ],
)
def test_the_limit_of_a_complement_is_the_mirror_image(engine, options, allowed):
    objective = gmv.relative_entropy(0.3) - gmv.induced_density(PAW) + gmv.entrywise(soft) / 4
    first = gmv.Problem(objective, KERNEL, sigma=0.2, box=(0.05, 0.92))
    second = gmv.Problem(
        objective.complement(), gmv.StepGraphon(1 - VALUES, WIDTHS), sigma=0.2, box=(0.08, 0.95)
    )
    gammas = [engine(problem, [0.2], **options).gamma.values[-1] for problem in (first, second)]
    assert np.abs(gammas[0] + gammas[1] - 1).max() < allowed < np.abs(gammas[0] - VALUES).max()


def test_a_complement_is_checked_on_the_box_that_it_sees():
    logarithm = gmv.entrywise(torch.log)
    gmv.Problem(logarithm.complement(), 0.2, sigma=0, box=(0, 0.5))
    with pytest.raises(ValueError, match=r"holds 1, .* log of 1 - W"):
        gmv.Problem(logarithm.complement(), 0.7, sigma=0, box=(0.5, 1))
    with pytest.raises(ValueError, match="strictly inside"):
        gmv.Problem(gmv.relative_entropy(0.3).complement(), 0.5, sigma=0, box=(0, 1))


def test_relative_entropy():
    divergence = gmv.relative_entropy(0.2)
    assert divergence(0.2).item() == pytest.approx(0, abs=1e-15)
    assert divergence(1).item() == pytest.approx(-math.log(0.2))
    assert divergence(0.5).item() == pytest.approx(0.5 * math.log(2.5) + 0.5 * math.log(0.625))
    assert repr(pickle.loads(pickle.dumps(divergence))) == "relative_entropy(0.2)"
    for p in 0, 1, -0.5:
        with pytest.raises(ValueError, match="strictly between"):
            gmv.relative_entropy(p)


def test_forms_of_a_graph():
    expected = gmv.induced_density(PAW)(KERNEL).item()
    both_ways = np.argwhere(nx.to_numpy_array(nx.Graph(PAW)))
    for graph in nx.Graph(PAW), torch.tensor(PAW), both_ways, ["ab", "bc", "ca", "cd"]:
        assert gmv.induced_density(graph)(KERNEL).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("graph", "vertices", "message"),
    [
        ([], None, "pass vertices="),
        (nx.path_graph(8), None, "from 1 to 7"),
        (PAW, 3, "at least 4"),
        ([(0, 0)], None, "loop"),
        (nx.DiGraph(PAW), None, "directed"),
    ],
)
def test_bad_graphs(graph, vertices, message):
    with pytest.raises(ValueError, match=message):
        gmv.induced_density(graph, vertices=vertices)
