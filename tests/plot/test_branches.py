import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv


@pytest.fixture
def branch():
    """Stable up to a fold at point 2, and then unstable through a branch point at 4."""
    within, points = np.linspace(0.1, 0.4, 6), np.arange(6)
    gamma = np.array([[within, 1 - within], [1 - within, within]]).transpose(2, 0, 1)
    columns = {
        "parameter": [0, 0.8, 1, 0.8, 0.5, 0],
        "growth_rate": points - 2.0,
        "stable": points < 2,
        "fold": points == 2,
        "branch_point": points == 4,
        "hopf": points < 0,
    }
    variables = {name: ("point", values) for name, values in columns.items()}
    return xr.Dataset(variables | {"gamma": (("point", "x", "y"), gamma)})


def drawn(ax, style):
    lines = [line for line in ax.lines if len(line.get_xdata())]
    return [line.get_xydata() for line in lines if style in (line.get_ls(), line.get_marker())]


def test_stable_parts_are_solid_up_to_the_fold_and_the_rest_dashed(branch):
    ax = gmv.plot.branches(branch, names=["blocks"])
    assert [line[:, 0].tolist() for line in drawn(ax, "-")] == [[0, 0.8, 1]] * 2
    assert [line[:, 0].tolist() for line in drawn(ax, "--")] == [[1, 0.8, 0.5, 0]] * 2
    np.testing.assert_allclose(np.vstack(drawn(ax, "o")), [[1, 0.22], [1, 0.78]])
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend == ["blocks", "stable", "unstable", "branch point", "fold"]


@pytest.mark.parametrize("variable", ["growth_rate", lambda branch: branch.growth_rate])
def test_another_variable(branch, variable):
    ax = gmv.plot.branches([branch, branch], variable=variable)
    assert [line.tolist() for line in drawn(ax, "s")] == [[[0.5, 2]]] * 2


def test_many_blocks_are_drawn_by_their_extremes(branch):
    gamma = np.random.default_rng(0).random((6, 8, 8))
    many = branch.drop_vars("gamma").assign(gamma=(("point", "x", "y"), gamma))
    lowest, highest = drawn(gmv.plot.branches(many), "o")
    assert (lowest[0, 1], highest[0, 1]) == (gamma[2].min(), gamma[2].max())


def test_refusals(branch):
    with pytest.raises(ValueError, match="Did you mean 'gamma'"):
        gmv.plot.branches(branch, variable="gama")
    with pytest.raises(ValueError, match="results of continuation"):
        gmv.plot.branches(branch.drop_vars("fold"))
    with pytest.raises(ValueError, match="one branch"):
        gmv.plot.branches(branch.isel(point=0))
