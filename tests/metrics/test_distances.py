from itertools import permutations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphon_mv as gmv
from graphon_mv.metrics import distances, lower_bounds

BOTH = pytest.mark.parametrize("distance", [gmv.cut_distance, gmv.delta2])
CUT_THEOREMS = lower_bounds.degree_bound, lower_bounds.norm_bound, lower_bounds.counting_bound
L2_THEOREMS = lower_bounds.value_bound, lower_bounds.spectral_bound, lower_bounds.profile_bound
SEEDS = st.integers(0, 10**6)


def symmetric(matrix):
    return np.triu(matrix) + np.triu(matrix, 1).T


def noise(size, seed):
    return symmetric(np.random.default_rng(seed).normal(size=(size, size)))


def shuffled(matrix, seed=0):
    order = np.random.default_rng(seed).permutation(len(matrix))
    return matrix[np.ix_(order, order)]


def unequal(size, seed):
    widths = np.random.default_rng(seed).dirichlet(np.full(size, 2))
    return gmv.StepGraphon(noise(size, seed), widths)


def norm_of(distance, gap):
    """The norm that a distance minimises."""
    gap = gmv.as_step_graphon(gap)
    if distance is gmv.cut_distance:
        return gmv.cut_norm(gap).upper
    return np.sqrt(gap.widths @ gap.values**2 @ gap.widths)


def under(distance, alignment, a, b):
    first, second = alignment.apply(a, b)
    return norm_of(distance, gmv.StepGraphon(first.values - second.values, first.widths))


def rooks_and_shrikhande():
    """Two strongly regular graphs that neither spectra nor colour refinement tell apart."""
    shrikhande = nx.grid_2d_graph(4, 4, periodic=True)
    shrikhande.add_edges_from(((i, j), ((i + 1) % 4, (j + 1) % 4)) for i, j in list(shrikhande))
    return nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4)), shrikhande


COPIES = {
    "K44": nx.complete_bipartite_graph(4, 4),
    "C8": nx.cycle_graph(8),
    "C101": nx.cycle_graph(101),
    "three cycles": nx.disjoint_union_all(map(nx.cycle_graph, [3, 3, 6])),
    "Petersen": nx.petersen_graph(),
    "karate": nx.karate_club_graph(),
    "Les Misérables": nx.les_miserables_graph(),
    "cubic": nx.random_regular_graph(3, 100, seed=0),
    "strongly regular": nx.disjoint_union(*rooks_and_shrikhande()),
    "block model": gmv.sample_matrix(unequal(5, 0), 90, rng=0),
    "random": noise(200, 0),
    "far from zero": 1e9 + nx.to_numpy_array(nx.cycle_graph(30)),
    "tiny": 1e-100 * nx.to_numpy_array(nx.cycle_graph(30)),
}


@BOTH
@pytest.mark.parametrize("name", COPIES)
def test_a_shuffled_copy_is_at_distance_zero(distance, name):
    matrix = gmv.as_step_graphon(COPIES[name]).values
    copy = shuffled(matrix)
    found = distance(COPIES[name], copy)
    assert found.lower == found.upper == 0
    np.testing.assert_array_equal(copy[np.ix_(*[found.witness.second] * 2)], matrix)


@BOTH
def test_copies_of_other_sizes_widths_and_precision(distance):
    petersen = 0.1 * nx.to_numpy_array(nx.petersen_graph())
    assert distance(shuffled(np.kron(petersen, np.ones((7, 7)))), petersen).upper == 0
    assert distance(petersen, shuffled(petersen).astype(np.float32)).upper < 1e-8
    model = unequal(6, 1)
    assert distance(model, model.permuted([3, 1, 0, 5, 2, 4])).upper == 0


@BOTH
def test_graphs_that_only_look_alike_are_apart(distance):
    a, b = rooks_and_shrikhande()
    found = distance(a, b)
    assert found.upper > 0.01
    assert under(distance, found.witness, a, b) == pytest.approx(found.upper)


@pytest.mark.parametrize(
    ("a", "b", "cut", "l2"),
    [
        (0.2, 0.7, 0.5, 0.5),
        (np.ones((3, 3)), np.zeros((4, 4)), 1, 1),
        (gmv.complete_multipartite(2), 0.5, 1 / 8, 1 / 2),
        (gmv.product(), 0, 1 / 4, 1 / 3),
        (
            gmv.block_model([[1, 0], [0, 0]], [1, 1]),
            [[0, 0, 0]] * 2 + [[0, 0, 1]],
            5 / 36,
            5**0.5 / 6,
        ),
    ],
)
def test_known_distances_are_pinned_from_both_sides(a, b, cut, l2):
    for found, truth in (gmv.cut_distance(a, b), cut), (gmv.delta2(a, b), l2):
        assert (found.lower, found.upper) == pytest.approx((truth, truth), rel=1e-5)


def test_splitting_blocks_can_beat_every_permutation():
    a, b = np.eye(2), 1 - np.eye(2)  # Either permutation leaves a difference of ±1 everywhere.
    found = gmv.delta2(a, b)
    assert (found.lower, found.upper) == pytest.approx((0.5**0.5, 0.5**0.5))
    np.testing.assert_allclose(found.witness.coupling, np.full((2, 2), 0.25))


@BOTH
@settings(max_examples=12)
@given(seed=SEEDS, m=st.integers(1, 5), n=st.integers(1, 7))
def test_the_witness_is_a_coupling_that_attains_the_upper_bound(distance, seed, m, n):
    a, b = unequal(m, seed), gmv.StepGraphon(gmv.sample_matrix(unequal(4, seed + 1), n, rng=seed))
    found, mirrored = distance(a, b), distance(b, a)
    np.testing.assert_allclose(found.witness.coupling.sum(axis=1), a.widths)
    np.testing.assert_allclose(found.witness.coupling.sum(axis=0), b.widths)
    assert under(distance, found.witness, a, b) == pytest.approx(found.upper)
    assert (mirrored.lower, mirrored.upper) == pytest.approx((found.lower, found.upper))


@BOTH
@settings(max_examples=6)
@given(seed=SEEDS, n=st.integers(2, 5))
def test_small_matrices_do_as_well_as_the_best_permutation(distance, seed, n):
    a, b = noise(n, seed), noise(n, seed + 1)
    best = min(norm_of(distance, a - b[np.ix_(p, p)]) for p in permutations(range(n)))
    assert distance(a, b).upper <= best * (1 + 1e-12)


@settings(max_examples=60)
@given(SEEDS, st.integers(1, 4), st.sampled_from([1e-3, 0.1, 1, 10]), st.booleans())
def test_no_theorem_exceeds_the_norm_under_any_coupling(seed, size, gap, binary):
    """Split a's blocks, disturb them and reorder: that coupling is near the best for small gaps."""
    rng, a = np.random.default_rng(seed), unequal(size, seed)
    a = gmv.StepGraphon(a.values > 0, a.widths) if binary else a
    block = np.repeat(np.arange(size), 2)
    widths = (a.widths[:, None] * rng.dirichlet([2, 2], size)).ravel()
    change = gmv.StepGraphon(gap * (noise(2 * size, seed + 1) + seed % 3), widths)
    b = gmv.StepGraphon(a.values[np.ix_(block, block)] + change.values, widths)
    b = b.permuted(rng.permutation(2 * size))
    for distance, theorems in (gmv.cut_distance, CUT_THEOREMS), (gmv.delta2, L2_THEOREMS):
        for theorem in theorems:
            assert theorem(a, b) <= norm_of(distance, change) * (1 + 1e-6), theorem


def test_each_theorem_has_its_closed_form():
    cliques, bipartite = gmv.StepGraphon(np.eye(2)), gmv.complete_multipartite(2)
    half, corner = gmv.constant(0.5), gmv.StepGraphon([[1, 0], [0, 0]])
    assert lower_bounds.counting_bound(cliques, bipartite) == pytest.approx(1 / 4 / 3)
    assert lower_bounds.degree_bound(corner, gmv.constant(0.25)) == pytest.approx(1 / 8)
    assert lower_bounds.norm_bound(half, bipartite) == pytest.approx(1 / 8)
    assert lower_bounds.spectral_bound(cliques, bipartite) == pytest.approx(0.5**0.5)
    assert lower_bounds.value_bound(corner, cliques) == pytest.approx(0.5)
    assert lower_bounds.profile_bound(corner, half) == pytest.approx(0.5)


@BOTH
@pytest.mark.parametrize("kind", ["planted", "random"])
@pytest.mark.parametrize("clean", [True, False])
def test_a_noisy_block_model_is_aligned_as_well_as_by_its_labels(distance, kind, clean):
    model = 0.2 + 0.5 * np.eye(5) if kind == "planted" else 0.5 + 0.2 * noise(5, 3)
    truth = np.kron(model, np.ones((16, 16)))
    a, b = truth + (0 if clean else 0.2 * noise(80, 1)), truth + 0.2 * noise(80, 2)
    by_labels = norm_of(distance, a - b)
    # The certificate of one cut norm moves by 0.1% with the order of the vertices.
    assert distance(model if clean else a, shuffled(b)).upper <= 1.005 * by_labels
    assert norm_of(distance, a - shuffled(b)) > 1.2 * by_labels


def test_a_noisy_copy_without_blocks_is_recovered():
    a, change = noise(120, 0), 0.7 * noise(120, 1)
    found = gmv.delta2(a, shuffled(a + change))
    assert found.upper == pytest.approx(np.sqrt((change**2).mean()))


@BOTH
def test_mistakes_are_named(distance, monkeypatch):
    with pytest.raises(ValueError, match="b is not symmetric"):
        distance(0.5, [[0, 1], [0, 0]])
    with pytest.raises(ValueError, match="a has other blocks than those aligned"):
        distance(np.eye(2), 0).witness.apply(np.eye(3), 0)
    monkeypatch.setattr(distances, "MOST_PAIRS", 10)
    with pytest.raises(ValueError, match=r"a and b have 3 and 4 blocks.*coarsen"):
        distance(np.eye(3), np.eye(4))
