import numpy as np
import pytest

import graphon_mv as gmv

LABELS = np.random.default_rng(0).permutation(np.arange(120) + 0.5) / 120


@pytest.mark.parametrize("within", [0.1, 0.9])
def test_the_blocks_of_a_sampled_graph_come_together(within):
    model = np.where(np.eye(4), within, 1 - within)
    graph = gmv.sample_graph(model, labels=LABELS, rng=0)

    def changes(order):
        return np.count_nonzero(np.diff((4 * LABELS[order]).astype(int)))

    assert changes(gmv.vertex_order(graph)) == 3
    assert changes(gmv.vertex_order(graph, by="degree")) > 30  # The degrees say nothing.


@pytest.mark.parametrize("by", ["blocks", "degree"])
def test_a_monotone_graphon_is_sorted(by):
    order = gmv.vertex_order(np.outer(LABELS, LABELS), by=by)
    assert (np.diff(LABELS[order]) > 0).all()


@pytest.mark.parametrize("graphon", [0.5, np.eye(2), np.eye(3), np.zeros((40, 40)), np.eye(40)])
def test_a_graphon_without_structure_still_gets_a_permutation(graphon):
    assert sorted(gmv.vertex_order(graphon)) == list(range(gmv.as_step_graphon(graphon).size))
