import numpy as np
import pytest

import graphon_mv as gmv

from reference import turan


@pytest.fixture(scope="module")
def tagged():
    problem = gmv.Problem(-gmv.edge(), 0, sigma=2, box=(-1, 1))
    labels = [(0.1, 0.7), (0.5, 0.5)]
    times = np.linspace(0, 3, 31)
    return gmv.simulate_limit(problem, times, particles=32, dt=0.1, paths=labels, rng=0)


def stairs(ax):
    """The heights and the edges of the sample, and of the limit."""
    return [patch.get_data()[:2] for patch in ax.patches]


def test_paths_lie_between_the_walls_above_their_local_times(tagged):
    top, bottom = gmv.plot.paths(tagged)
    assert np.array_equal([line.get_ydata() for line in top.lines[:2]], tagged.path.T)
    assert [line.get_ydata()[0] for line in top.lines[2:]] == [-1, 1]
    assert [text.get_text() for text in top.get_legend().texts] == ["(0.1, 0.7)", "(0.5, 0.5)"]
    legend = bottom.get_legend()
    dashes = {
        text.get_text(): key.get_linestyle()
        for text, key in zip(legend.texts, legend.get_lines(), strict=True)
    }
    for tag, path in enumerate(top.lines[:2]):
        own = {x.get_linestyle(): x for x in bottom.lines if x.get_color() == path.get_color()}
        assert np.array_equal(own[dashes["$L^-$"]].get_ydata(), tagged.path_local_time_lo[:, tag])
        assert np.array_equal(own[dashes["$L^+$"]].get_ydata(), tagged.path_local_time_hi[:, tag])
    assert tagged.path_local_time_hi.max() > 0


def test_one_selected_path(tagged):
    top, _ = gmv.plot.paths(tagged.isel(tag=1))
    assert np.array_equal(top.lines[0].get_ydata(), tagged.path[:, 1])


def test_histogram_pools_the_cell_over_replicas(limit, run):
    ax = gmv.plot.histogram(limit, run, at=(0.9, 0.3), time=0.3, bins=5)
    (heights, _), (density, edges) = stairs(ax)
    sample = run.weights[:, 1, 9:, 3:6].to_numpy()
    assert heights == pytest.approx(np.histogram(sample, 5, (0, 1))[0] * 5 / 27)
    assert np.array_equal(density, limit.density[3, 3, 1])
    assert edges == pytest.approx(np.arange(17) / 16)


def test_a_diagonal_cell_counts_each_entry_once(limit, run):
    legend = gmv.plot.histogram(limit, run, at=(0.1, 0.1)).get_legend()
    assert "18 entries" in legend.texts[0].get_text()


def test_random_labels_decide_which_entries_count(limit):
    run = gmv.pnsgd(turan(), 0.3, n=12, step=0.1, labels="random", replicas=5, rng=0)
    count = int(((run.label < 0.25).sum("x") * (run.label > 0.75).sum("x")).sum())
    legend = gmv.plot.histogram(limit, run, at=(0.1, 0.9)).get_legend()
    assert f" {count} entries" in legend.texts[0].get_text()


def test_a_cell_without_entries_gives_way_to_the_nearest_entry(limit):
    run = gmv.pnsgd(turan(), 0.3, n=2, step=0.1, replicas=8, rng=0)
    ax = gmv.plot.histogram(limit, run, at=(0.05, 0.6))
    assert ax.get_title().startswith("$(x, y)$ = (0.25, 0.75)")
    assert np.array_equal(stairs(ax)[1][0], limit.density[3, 1, 3])


def test_refusals_say_what_to_run(limit, run, tagged):
    for message, call in {
        "paths=": lambda: gmv.plot.paths(limit),
        "one time": lambda: gmv.plot.paths(tagged.isel(time=[3])),
        "density=True": lambda: gmv.plot.histogram(tagged, run, at=(0, 1)),
        "keep_weights=True": lambda: gmv.plot.histogram(limit, run[["objective"]], at=(0, 1)),
        r"at must lie in \[0, 1\]": lambda: gmv.plot.histogram(limit, run, at=(3, 5)),
        "one pair of labels": lambda: gmv.plot.histogram(limit, run, at=0.5),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="whole result"):
        gmv.plot.paths(tagged.path)
