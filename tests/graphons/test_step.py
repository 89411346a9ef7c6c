import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphon_mv as gmv
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import common_refinement, equal_refinement, merge_twins

MODEL = gmv.StepGraphon([[0.1, 0.9], [0.9, 0.3]], [0.25, 0.75])
SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=6).map(np.array)


def test_values_degrees_and_mean():
    assert MODEL([0, 0.2499, 0.25, 1], 0).tolist() == [0.1, 0.1, 0.9, 0.9]
    np.testing.assert_allclose(MODEL.degrees(), [0.7, 0.45])
    assert MODEL.mean() == pytest.approx(0.5125)
    assert MODEL.permuted([1, 0])(0.7, 0.8) == 0.9


def test_a_graphon_owns_its_values_prints_and_pickles():
    values = np.eye(2)
    graphon = gmv.StepGraphon(values)
    values[0, 0] = 5
    assert repr(graphon) == "StepGraphon([[1.0, 0.0], [0.0, 1.0]])"
    assert not graphon.values.flags.writeable
    assert repr(pickle.loads(pickle.dumps(MODEL))) == repr(MODEL)


def test_rounding_is_forgiven():
    graphon = gmv.StepGraphon([[0, 1], [1 + 1e-7, 0]], np.float32([0.1, 0.9]))
    assert graphon.values[0, 1] == graphon.values[1, 0]
    assert graphon.widths.tolist() == [0.1, 0.9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gmv.StepGraphon([[0, 1], [0.9, 0]]), r"\[0, 1\] is 1 but \[1, 0\] is 0.9"),
        (lambda: gmv.StepGraphon([[0, np.nan], [1, 0]]), r"values\[0, 1\] is nan"),
        (lambda: gmv.StepGraphon(np.ones((2, 3))), "square matrix"),
        (lambda: gmv.StepGraphon(np.eye(2), [1, 1]), "widths must be positive with sum 1"),
        (lambda: gmv.StepGraphon(np.eye(2), [0, 1]), "widths must be positive"),
        (lambda: gmv.StepGraphon(np.eye(2), [1]), "one length for each of 2 blocks"),
        (lambda: MODEL.permuted([0, 0]), "order must be a permutation"),
        (lambda: MODEL(0.5, 2), r"y must lie in \[0, 1\]"),
        (lambda: MODEL(np.nan, 0), r"x must lie in \[0, 1\]"),
        (lambda: equal_refinement(np.array([1 / np.pi, 1 - 1 / np.pi]), "fn"), "resolution="),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(SIZES, SIZES)
def test_refinements_against_integer_arithmetic(first, second):
    widths, i, j = common_refinement(first / first.sum(), second / second.sum())
    left = np.repeat(np.arange(len(first)), first * second.sum())
    right = np.repeat(np.arange(len(second)), second * first.sum())
    pairs, counts = np.unique([left, right], axis=1, return_counts=True)
    np.testing.assert_array_equal([i, j], pairs)
    np.testing.assert_allclose(widths, counts / counts.sum())
    cells = np.bincount(equal_refinement(first / first.sum(), "fn"))
    np.testing.assert_array_equal(cells, first // np.gcd.reduce(first))


def test_twins_are_merged():
    values = np.array([[0.0, 1, -0.0], [1, 2, 1], [-0.0, 1, 0]])
    merged, widths, block = merge_twins(values, np.array([0.125, 0.5, 0.375]))
    assert merged.tolist() == [[0, 1], [1, 2]]
    assert (widths.tolist(), block.tolist()) == ([0.5, 0.5], [0, 1, 0])


def test_cells_pack_the_upper_triangle():
    cells = Cells(MODEL.widths)
    assert cells.pack(MODEL.values).tolist() == MODEL(*cells.labels).tolist() == [0.1, 0.9, 0.3]
    np.testing.assert_array_equal(cells.unpack(cells.pack(MODEL.values)), MODEL.values)
    assert cells.at(np.array([0.9, 0.9]), np.array([0.1, 0.3])).tolist() == [1, 2]
