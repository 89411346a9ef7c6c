import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphon_mv as gmv

from reference import turan


def densities(values, widths):
    weighted = values * widths
    return widths @ values @ widths, np.trace(weighted @ weighted @ weighted)


@pytest.mark.parametrize("equal", [1, 2, 3, 7])
@pytest.mark.parametrize("smaller", [0.2, 0.7, 1])
def test_complete_multipartite_graphons_attain_the_least(equal, smaller):
    sizes = np.append(np.ones(equal), smaller)
    edges, triangles = densities(1 - np.eye(equal + 1), sizes / sizes.sum())
    assert gmv.plot.triangle_bounds(edges)[0] == pytest.approx(triangles, abs=1e-12)


@pytest.mark.parametrize("share", [0, 0.3, 0.8, 1])
def test_a_clique_attains_the_most(share):
    edges, triangles = densities(np.diag([1, 0]), np.array([share, 1 - share]))
    assert gmv.plot.triangle_bounds(edges)[1] == pytest.approx(triangles)


def test_the_bounds_meet_at_the_ends():
    assert np.array(gmv.plot.triangle_bounds([0, 1])) == pytest.approx(np.array([[0, 1], [0, 1]]))


@given(st.integers(0, 2**32), st.integers(2, 6))
def test_no_graphon_leaves_the_bounds(seed, size):
    rng = np.random.default_rng(seed)
    values = np.triu(rng.random((size, size)) < 0.8, 1).astype(float)
    edges, triangles = densities(values + values.T, rng.dirichlet(np.full(size, 5)))
    least, most = gmv.plot.triangle_bounds(edges)
    assert least - 1e-12 <= triangles <= most + 1e-12


def test_each_replica_has_a_path_and_the_bounds_are_drawn_once(limit, run):
    ax = gmv.plot.edge_triangle(run, label="finite")
    most, least, constants, *paths, starts, ends = ax.lines
    expected = np.array([[densities(w, np.full(12, 1 / 12)) for w in r] for r in run.weights.data])
    assert np.array([path.get_xydata() for path in paths]) == pytest.approx(expected)
    assert starts.get_xydata() == pytest.approx(expected[:, 0])
    assert ends.get_xydata() == pytest.approx(expected[:, -1])
    bounds = gmv.plot.triangle_bounds(most.get_xdata())
    assert np.array_equal([least.get_ydata(), most.get_ydata()], bounds)
    assert constants.get_ydata() == pytest.approx(constants.get_xdata() ** 3)
    gmv.plot.edge_triangle(limit, label="limit", ax=ax)
    names = [text.get_text() for text in ax.get_legend().texts]
    assert names == ["Kruskal–Katona", "Razborov", "Erdős–Rényi", "finite", "limit"]


def test_observed_densities_stand_in_for_weights(run):
    observe = {"triangle": gmv.triangle(), "edge": gmv.edge()}
    light = gmv.pnsgd(
        turan(), run.time, n=12, step=0.01, replicas=3, observe=observe, keep_weights=False, rng=0
    )
    lines = [gmv.plot.edge_triangle(result).lines for result in (light, run)]
    for ours, theirs in zip(*lines, strict=True):
        assert ours.get_xydata() == pytest.approx(theirs.get_xydata())
    with pytest.raises(ValueError, match="observe="):
        gmv.plot.edge_triangle(light[["objective"]])


def test_the_bounds_are_refused_where_they_do_not_hold():
    with pytest.raises(ValueError, match="bounds=False"):
        gmv.plot.edge_triangle(-0.5)
    assert gmv.plot.edge_triangle(-0.5, bounds=False).lines[0].get_xydata().tolist() == [
        [-0.5, -0.125]
    ]
