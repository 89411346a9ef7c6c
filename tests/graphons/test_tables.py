import io

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import graphon_mv as gmv

PATH = nx.to_numpy_array(nx.path_graph(3))
READERS = [
    gmv.StepGraphon,
    lambda table: gmv.StepGraphon(table, [0.2, 0.3, 0.5]),
    gmv.edge(),
    gmv.Bernoulli,
    gmv.to_sparse,
    lambda table: gmv.compare(table, 0.5),
    lambda table: gmv.Problem(gmv.edge(), table, sigma=0, box=(0, 1)),
]


def crosstab(rows, columns):
    return pd.crosstab(pd.Series(list(rows)), pd.Series(list(columns)))


@pytest.mark.parametrize("hold", [pd.DataFrame, xr.DataArray])
@pytest.mark.parametrize(
    "table",
    [
        crosstab("abc", "bcd"),
        crosstab([0, 1, 2], [1, 2, 3]),
        crosstab([0, 1, 2], [3, 4, 5]),
        crosstab("abc", "xyz"),
        pd.DataFrame(np.eye(3), columns=[1, 2, 3]),
        pd.DataFrame(np.eye(3), list("aab"), list("aba")),
    ],
)
def test_rows_and_columns_that_name_other_vertices_are_refused(table, hold):
    for read in READERS:
        with pytest.raises(ValueError, match="Both must name the same vertices"):
            read(hold(table))


@pytest.mark.parametrize(
    "table",
    [
        crosstab("abbc", "bacb"),
        pd.DataFrame(PATH),
        pd.DataFrame(PATH, columns=list("cab")),
        pd.DataFrame(PATH, index=list("cab")),
        pd.DataFrame(PATH[:, [1, 0, 2]], [1.0, 2.0, 3.0], [2, 1, 3]),
        pd.read_csv(io.StringIO(", 2, 1, 3\n1, 1, 0, 0\n2, 0, 1, 1\n3, 1, 0, 0"), index_col=0),
        xr.DataArray(PATH, {"i": list("cab")}, ("i", "j")),
    ],
)
def test_the_same_names_are_matched_and_an_axis_without_names_is_taken_in_order(table):
    np.testing.assert_array_equal(gmv.StepGraphon(table).values, PATH)


def test_given_widths_and_other_dimensions_do_not_hide_a_shuffle():
    kernel = xr.DataArray(np.eye(2), {"i": [0, 1], "j": [1, 0]}, ("i", "j"))
    with pytest.raises(ValueError, match="another order than its rows"):
        gmv.StepGraphon(kernel, [0.3, 0.7])
    with pytest.raises(ValueError, match="another order than its rows"):
        gmv.edge()(kernel.assign_coords(width=("i", [0.3, 0.7])).expand_dims("sigma"))


@pytest.mark.parametrize("read", [gmv.StepGraphon, gmv.block_model])
def test_named_sizes_go_to_the_blocks_of_those_names(read):
    sizes = pd.Series(list("abbb")).value_counts(normalize=True)
    for rows in list("ab"), None:
        table = pd.DataFrame(np.eye(2), rows, list("ab"))
        assert read(table, sizes).widths.tolist() == [0.25, 0.75]
        assert read(table, pd.Series([0.25, 0.75])).widths.tolist() == [0.25, 0.75]
        with pytest.raises(ValueError, match="must name the same vertices"):
            read(table, sizes.rename({"a": "c"}))
