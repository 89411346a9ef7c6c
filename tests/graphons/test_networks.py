import networkx as nx
import numpy as np
import pytest

import graphon_mv as gmv


def test_a_weighted_graph_with_any_names_round_trips():
    graph = nx.les_miserables_graph()
    graph.add_edge(("a", 1), ("a", 1), weight=-0.5)
    graph.add_node(frozenset())
    graphon = gmv.from_networkx(graph)
    assert nx.utils.graphs_equal(gmv.to_networkx(graphon, nodes=graph), graph)
    assert (gmv.to_sparse(graphon) != nx.to_scipy_sparse_array(graph)).nnz == 0


def test_nodes_weights_and_parallel_edges():
    graph = nx.MultiGraph([("a", "b", {"weight": 2, "km": 5}), ("a", "b"), ("b", "c")])
    assert gmv.from_networkx(graph).values[1].tolist() == [3, 0, 1]
    assert gmv.from_networkx(graph, weight=None).values[1].tolist() == [2, 0, 1]
    assert gmv.from_networkx(graph, weight="km").values[1].tolist() == [6, 0, 1]
    assert gmv.from_networkx(graph, nodes="cb").values.tolist() == [[0, 1], [1, 0]]


def test_a_directed_graph_with_every_edge_both_ways_is_read():
    graph = nx.karate_club_graph()
    both_ways = gmv.as_step_graphon(graph.to_directed())
    np.testing.assert_array_equal(both_ways.values, nx.to_numpy_array(graph))


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (nx.DiGraph([("a", "b")]), {}, "directed, with weight 1 from 'a' to 'b'.*to_undirected"),
        (nx.Graph(), {}, "graph has no nodes"),
        (np.eye(2), {}, "graph must be a networkx graph"),
        (nx.Graph([("a", "b", {"weight": np.nan})]), {}, r"nan on the edge \('a', 'b'\)"),
        (nx.Graph([(0, 1, {"weight": "heavy"})]), {}, "'weight' that is not a number"),
        (nx.path_graph(2), {"weight": "wieght"}, "weight='wieght' is on no edge"),
        (nx.path_graph(2), {"nodes": [0, 5]}, "nodes must be distinct nodes of graph"),
        (nx.empty_graph(200_000), {}, "graph, as a dense array.*GB"),
    ],
)
def test_mistakes_are_named(graph, options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        gmv.from_networkx(graph, **options)


@pytest.mark.parametrize("export", [gmv.to_networkx, gmv.to_sparse])
def test_widths_are_never_dropped_silently(export):
    with pytest.raises(ValueError, match="graphon has unequal blocks"):
        export(gmv.complete_multipartite([1, 2]))
