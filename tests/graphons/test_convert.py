import math

import networkx as nx
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import graphon_mv as gmv
from graphon_mv.graphons.convert import block_averages
from graphon_mv.results.datasets import grid_coordinates

PATH = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def on_grid(widths):
    size = len(widths)
    return xr.DataArray(np.eye(size), grid_coordinates(np.array(widths)), ("x", "y"))


@pytest.mark.parametrize(
    "held",
    [
        PATH.tolist(),
        PATH.astype(bool),
        PATH.astype(np.uint8).T,
        np.broadcast_to(PATH, (3, 3)),
        torch.tensor(PATH, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(PATH).to_sparse(),
        sparse.coo_matrix(PATH),
        sparse.csr_array(PATH),
        xr.DataArray(PATH),
        nx.path_graph("abc"),
    ],
)
def test_every_form_of_a_matrix_is_the_same(held):
    graphon = gmv.as_step_graphon(held)
    np.testing.assert_array_equal(graphon.values, PATH.astype(float), strict=True)
    assert graphon.has_equal_blocks


@pytest.mark.parametrize(
    "function",
    [
        np.maximum,
        max,
        lambda x, y: np.max([x, y]),
        lambda x, y: x if x > y else y,
        lambda x, y: math.fabs(x - y) / 2 + (x + y) / 2,
        lambda x, y: torch.tensor(np.maximum(x, y)),
        lambda x, y: np.maximum(x, y, out=x),
    ],
)
def test_functions_of_arrays_and_of_scalars_agree(function):
    assert gmv.as_step_graphon(function, 2).values.tolist() == [[0.25, 0.75], [0.75, 0.75]]


def test_a_first_value_that_is_an_integer_does_not_round_the_rest():
    graphon = gmv.as_step_graphon(lambda x, y: 0 if x == y else 0.5, 2)
    assert graphon.values.tolist() == [[0, 0.5], [0.5, 0]]


def test_a_kernel_of_a_result_keeps_its_widths():
    kernel = on_grid([0.125, 0.375, 0.5])
    assert gmv.as_step_graphon(kernel).widths.tolist() == [0.125, 0.375, 0.5]
    assert gmv.as_step_graphon(kernel[:2, :2]).widths.tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("graphon", "error", "message"),
    [
        (lambda x, y: x, ValueError, "start is not symmetric"),
        (lambda x, y: 1 / (x - y), ValueError, "start is inf at"),
        (lambda x: x, TypeError, "start must be a function of 2 NumPy arrays"),
        (lambda x, y: (x + y).keys(), TypeError, "start must be a function of 2 NumPy arrays"),
        (lambda x, y: np.exp(1j * x * y), TypeError, "real numbers"),
        ("ripple", TypeError, "start must be a graphon, got the text"),
        (xr.Dataset(), TypeError, "start is a whole result"),
        (on_grid([0.25] * 4) - on_grid([1 / 12] * 12), ValueError, "different grids"),
        (on_grid([0.25] * 4)[:2, 2:], ValueError, "other cells in x than in y"),
        (sparse.eye_array(10**6), MemoryError, "start, as a dense array.*GB"),
    ],
)
def test_mistakes_are_named(graphon, error, message):
    with pytest.raises(error, match=message):
        gmv.as_step_graphon(graphon, name="start")


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(1, 7))
def test_coarsening_averages_exactly(sizes, resolution):
    values = np.random.default_rng(0).normal(size=(len(sizes),) * 2)
    model, total = gmv.block_model(values + values.T, sizes), sum(sizes)
    block = np.repeat(np.arange(len(sizes)), np.multiply(sizes, resolution))
    fine = model.values[np.ix_(block, block)].reshape(resolution, total, resolution, total)
    coarse = gmv.coarsen(model, resolution)
    np.testing.assert_allclose(coarse.values, fine.mean(axis=(1, 3)), atol=1e-12)
    batch = block_averages(np.stack([values, model.values]), model.widths, coarse.widths)
    np.testing.assert_allclose(batch[0] + batch[0].T, batch[1], atol=1e-12)


def test_coarsening_a_function_and_a_kernel_that_cancels():
    means = gmv.coarsen(lambda x, y: (x * y) ** 2, 2).values
    np.testing.assert_allclose(means, np.outer([1, 7], [1, 7]) / 144, rtol=1e-4)
    signs = np.tile([0.1, 0.2, -0.3], 5)
    assert np.abs(gmv.coarsen(np.outer(signs, signs), 5).values).max() < 1e-16
