import networkx as nx
import numpy as np
import pytest
from scipy import stats

import graphon_mv as gmv


def labels_of(graph):
    return np.array(list(nx.get_node_attributes(graph, "label").values()))


def z_scores(adjacency, chances):
    """The count of edges in each quadrant of the upper triangle, against its mean."""
    half = len(chances) // 2
    excess, variance = (
        np.triu(cells, 1).reshape(2, half, 2, half).sum(axis=(1, 3))[np.triu_indices(2)]
        for cells in (adjacency - chances, chances * (1 - chances))
    )
    return np.abs(excess) / np.sqrt(variance)


def test_given_labels_keep_their_order():
    labels = np.random.default_rng(0).random(700)
    matrix = gmv.sample_matrix(gmv.product(), labels=labels)
    np.testing.assert_array_equal(matrix, np.outer(labels, labels))


def test_a_graph_is_simple_and_has_the_graphons_edge_probabilities():
    graph = gmv.sample_graph(gmv.product(), 600, rng=0)
    labels, adjacency = labels_of(graph), nx.to_numpy_array(graph)
    chances = gmv.sample_matrix(gmv.product(), 600, rng=0)
    np.testing.assert_array_equal(chances, np.outer(labels, labels))
    assert (np.diff(labels) > 0).all()
    assert stats.kstest(labels, "uniform").pvalue > 1e-5
    assert not nx.number_of_selfloops(graph)
    assert z_scores(adjacency, chances).max() < 4.5
    assert z_scores(adjacency, 0.95 * chances).max() > 4.5


def test_laws_give_independent_symmetric_entries():
    matrix = gmv.sample_matrix(gmv.Bernoulli(0.3), 200, rng=0)
    np.testing.assert_array_equal(matrix, matrix.T)
    assert set(matrix.diagonal()) == {0, 1}
    assert z_scores(matrix, np.full((200, 200), 0.3)).max() < 4.5
    squares = gmv.sample_matrix(gmv.Quantile(lambda u, x, y: u**2), 100, rng=0)
    entries = squares[np.triu_indices(100)]
    assert stats.kstest(entries**0.5, "uniform").pvalue > 1e-5
    assert stats.kstest(entries, "uniform").pvalue < 1e-5


@pytest.mark.parametrize("n", [1, 2, 513])
def test_no_pair_is_missed(n):
    assert gmv.sample_graph(1, n).size() == n * (n - 1) // 2


def test_seeds():
    first, again, other = (gmv.sample_matrix(gmv.ripple, 9, rng=s) for s in (1, 1, 1 + 2**32))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("graphon", "options", "message"),
    [
        (1.5, {"n": 4}, "graphon is 1.5 at .* not a probability"),
        (0.5, {}, "n is required"),
        (0.5, {"n": 3, "labels": [0.1, 0.2]}, "labels must be a list of n=3 numbers"),
        (0.5, {"labels": [0, 1, 2]}, r"labels must lie in \[0, 1\]"),
        (0.5, {"n": 3, "labels": "gird"}, "Did you mean 'grid'"),
        (0.5, {"n": 10**5}, "n=100000, with about 2,500,000,000 edges"),
        (0.5, {"n": 10**10}, "past the limit"),
    ],
)
def test_mistakes_are_named(graphon, options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        gmv.sample_graph(graphon, **options)
