import itertools
import math

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import graphon_mv as gmv
from graphon_mv.objectives.features import IDENTITY, power
from graphon_mv.objectives.motifs import contraction, plan
from graphon_mv.objectives.motifs.tiling import Tiling

from reference import fast_derivative

SMALL_MOTIFS = nx.graph_atlas_g()[:53]
seeds = st.integers(0, 2**32)


def random_blocks(seed, size, equal=False):
    rng = np.random.default_rng(seed)
    values = rng.uniform(-0.5, 1, (size, size))
    widths = np.ones(size) if equal else rng.uniform(0.2, 1, size)
    return gmv.StepGraphon(values + values.T, widths / widths.sum())


def brute_force(edges, values, widths):
    """The sum over every map from the motif's vertices to the blocks."""
    vertices = 1 + max((max(edge) for edge in edges), default=0)
    maps = np.indices((len(widths),) * vertices).reshape(vertices, -1)
    return math.prod((values[maps[u], maps[v]] for u, v in edges), start=widths[maps].prod(0)).sum()


def differences(edges, graphon):
    """Finite differences of the brute-force sum, with an imaginary step so that none cancel."""
    gradient = np.empty_like(graphon.values)
    for entry in np.ndindex(gradient.shape):
        moved = graphon.values.astype(complex)
        moved[entry] += 1e-20j
        gradient[entry] = brute_force(edges, moved, graphon.widths).imag / 1e-20
    return (gradient + gradient.T) / 2 / np.outer(graphon.widths, graphon.widths)


def assert_matches_brute_force(density, edges, graphon):
    value = brute_force(edges, graphon.values, graphon.widths)
    np.testing.assert_allclose(density(graphon), value, rtol=1e-9, atol=1e-12)
    expected = differences(edges, graphon)
    np.testing.assert_allclose(density.derivative(graphon), expected, rtol=1e-9, atol=1e-11)


class Products(TorchFunctionMode):
    """Count the matrix-matrix products."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in ("matmul", "baddbmm_") and min(arguments[-1].shape[-2:]) > 2:
            self.count += 1
        return function(*arguments, **(keywords or {}))


@given(seeds, st.integers(1, 3), st.booleans())
def test_every_motif_on_up_to_five_vertices(seed, size, equal):
    assert nx.is_isomorphic(SMALL_MOTIFS[-1], nx.complete_graph(5))
    graphon = random_blocks(seed, size, equal)
    for motif in SMALL_MOTIFS:
        assert_matches_brute_force(gmv.hom_density(motif), list(motif.edges), graphon)


@given(seeds, st.lists(st.sampled_from([*itertools.permutations(range(7), 2)]), max_size=22))
def test_larger_motifs_with_repeated_edges(seed, edges):
    assert_matches_brute_force(gmv.hom_density(edges), edges, random_blocks(seed, 2))


@pytest.mark.parametrize(
    "motif",
    [
        nx.petersen_graph(),
        nx.complete_bipartite_graph(3, 3),
        nx.barbell_graph(4, 1),
        nx.windmill_graph(2, 4),
        nx.lollipop_graph(4, 2),
        nx.disjoint_union(nx.complete_graph(4), nx.wheel_graph(5)),
        nx.Graph([*nx.complete_graph(4).edges, (0, 4), (4, 5), (5, 1), (4, 6)]),
    ],
    ids=str,
)
def test_motifs_that_are_not_matrix_products(motif):
    assert_matches_brute_force(gmv.hom_density(motif), list(motif.edges), random_blocks(0, 2))


@pytest.mark.parametrize(
    ("density", "motif"),
    [
        (gmv.edge(), nx.path_graph(2)),
        (gmv.triangle(), nx.cycle_graph(3)),
        (gmv.cycle(6), nx.cycle_graph(6)),
        (gmv.clique(1), nx.complete_graph(1)),
        (gmv.clique(4), nx.complete_graph(4)),
        (gmv.path(4), nx.path_graph(4)),
        (gmv.star(4), nx.star_graph(4)),
    ],
    ids=str,
)
def test_names_follow_networkx(density, motif):
    assert_matches_brute_force(density, list(motif.edges), random_blocks(1, 3))


@pytest.mark.parametrize("k", [3, 4, 5, 64])
def test_cycles_on_a_large_matrix_are_traces(k):
    values = random_blocks(2, 300).values
    powers = np.linalg.matrix_power(values / 300, k - 1)
    np.testing.assert_allclose(gmv.cycle(k)(values), (powers * values).sum() / 300, rtol=1e-11)
    np.testing.assert_allclose(gmv.cycle(k).derivative(values), k * 300 * powers, rtol=1e-10)


@pytest.mark.parametrize(
    ("motif", "counts"),
    [
        (nx.cycle_graph(7), [7]),
        (nx.complete_graph(5), [10]),
        (nx.petersen_graph(), [15]),
        (nx.path_graph(6), [1, 2, 2]),
        (nx.wheel_graph(5), [4, 4]),
        (nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3)), [6]),
    ],
    ids=str,
)
def test_one_term_for_each_orbit_of_edges(motif, counts):
    assert sorted(orbit.count for orbit in plan.orbits(gmv.hom_density(motif).edges)) == counts


@pytest.mark.parametrize(
    ("objective", "most"),
    [
        (gmv.triangle(), 1),
        (gmv.cycle(17), 4),
        (gmv.path(9) + gmv.star(5) + gmv.hom_density(nx.balanced_tree(2, 3)), 0),
        (gmv.triangle() + gmv.cycle(4) + gmv.cycle(5), 3),
        ((gmv.triangle() - 0.1) ** 2, 1),
    ],
    ids=str,
)
def test_products_are_few_and_shared(objective, most):
    matrices = torch.ones(1, 6, 6)
    for derivative in objective.derivative, fast_derivative(objective, matrices, None, None):
        with Products() as products:
            derivative(matrices)
        assert products.count == most


@pytest.mark.parametrize("tile", [(1, 1, 1), (1, 1, 3), (1, 2, 4), (2, 4, 4)])
@pytest.mark.parametrize("motif", [nx.complete_graph(4), nx.wheel_graph(5)], ids=str)
def test_slices_of_a_stack_on_unequal_blocks(motif, tile, monkeypatch):
    monkeypatch.setattr(contraction, "tiling", lambda *_: Tiling(0, 0, tile))
    widths = random_blocks(0, 4).widths
    graphons = [gmv.StepGraphon(random_blocks(seed, 4).values, widths) for seed in range(3)]
    stack = {IDENTITY: torch.tensor(np.array([graphon.values for graphon in graphons]))}
    partials = gmv.hom_density(motif).partials_at(stack, torch.tensor(widths))[IDENTITY]
    np.testing.assert_allclose(
        partials, [differences(motif.edges, g) for g in graphons], atol=1e-11
    )


class Largest(TorchFunctionMode):
    """Find the largest tensor of the first few slices."""

    entries = calls = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function is torch.einsum:
            self.entries, self.calls = max(self.entries, result.numel()), self.calls + 1
            if self.calls == 30:
                raise StopIteration
        return result


@pytest.mark.parametrize(("k", "size"), [(4, 512), (5, 64)])
def test_large_cliques_are_sliced(k, size):
    with pytest.raises(StopIteration), Largest() as largest:
        gmv.clique(k).derivative(torch.ones(size, size))
    assert 8 * largest.entries < 0.2e9


def test_a_hopeless_contraction_is_refused_with_its_cost():
    for call in gmv.clique(8), gmv.clique(8).derivative:
        with pytest.raises(ValueError, match=r"256 blocks a side costs .*e\+1\d operations"):
            call(gmv.ripple)


def test_the_cost_counts_all_the_orbits():
    with pytest.raises(ValueError, match="operations"):
        gmv.hom_density(nx.karate_club_graph()).derivative(torch.ones(48, 48))


def test_a_repeated_edge_is_a_feature():
    density = gmv.hom_density(nx.MultiGraph([("a", "b"), ("b", "a"), ("b", "c")]))
    assert density.features == (IDENTITY, power(2))
    moments = {IDENTITY: torch.tensor([[0.5]]), power(2): torch.tensor([[0.375]])}
    assert density.value_at(moments, None) == 0.5 * 0.375
    assert density.partials_at(moments, None) == {IDENTITY: 0.375, power(2): 0.5}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gmv.hom_density(nx.DiGraph([(0, 1)])), "directed.*to_undirected"),
        (lambda: gmv.hom_density([(0, 1), ("a", "a")]), "loop at 'a'"),
        (lambda: gmv.hom_density(np.ones((3, 3))), "list of edges.*from_numpy_array"),
        (lambda: gmv.hom_density(3), "list of edges"),
        (lambda: gmv.cycle(2), "k must be a whole number of at least 3"),
        (lambda: gmv.clique(10**9), "more than 200 edges"),
    ],
)
def test_bad_motifs(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
