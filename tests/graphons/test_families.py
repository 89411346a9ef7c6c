import math
import pickle

import networkx as nx
import numpy as np
import pytest

import graphon_mv as gmv


def on_grid(graphon, n):
    return gmv.sample_matrix(graphon, n, labels="grid")


def test_block_families_match_networkx():
    expected = nx.to_numpy_array(nx.complete_multipartite_graph(1, 2, 4))
    np.testing.assert_array_equal(on_grid(gmv.complete_multipartite([1, 2, 4]), 7), expected)
    turan = nx.to_numpy_array(nx.turan_graph(6, 3))
    np.testing.assert_array_equal(on_grid(gmv.complete_multipartite(3), 6), turan)
    assert gmv.block_model(np.eye(2), [10, 30]).mean() == pytest.approx(10 / 16)
    assert gmv.constant(0.3)(0.1, 0.9) == 0.3


@pytest.mark.parametrize("k", [1, 5, 7, 50])
def test_the_half_graphon_on_a_grid_is_the_half_graph(k):
    across = np.triu(np.ones((k, k)))
    expected = np.block([[0 * across, across], [across.T, 0 * across]])
    np.testing.assert_array_equal(on_grid(gmv.half_graph(), 2 * k), expected)


def test_products_and_the_ripple():
    assert gmv.product()(0.5, 0.25) == 0.125
    assert pickle.loads(pickle.dumps(gmv.product(math.sqrt)))([0.25, 1], 0.25).tolist() == [
        0.25,
        0.5,
    ]
    assert gmv.ripple(0.3, 0.4) == pytest.approx(math.exp(-0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gmv.block_model(np.eye(2), [1, 2, 3]), "sizes must have one entry for each of 2"),
        (lambda: gmv.complete_multipartite([1, 0]), "parts must be a list of positive sizes"),
        (lambda: gmv.complete_multipartite(2.5), "parts must be a whole number"),
        (lambda: gmv.complete_multipartite(10**6), "parts=1000000.*GB"),
        (lambda: gmv.constant(np.inf), "value must be finite"),
        (lambda: gmv.product(0.5), "factor must be a function"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call()
