import numpy as np
import pytest
import torch

from graphon_mv.stepping.clock import as_times, iterations_at, steps_between


@pytest.mark.parametrize(
    "times",
    [
        tuple(k / 10 for k in range(11)),
        np.linspace(0, 1, 11, dtype=np.float32),
        torch.linspace(0, 1, 11),
    ],
)
def test_every_form_of_times_is_the_same(times):
    assert as_times(times).tolist() == [k / 10 for k in range(11)]


def test_ranges_and_single_numbers():
    assert as_times(range(3)).tolist() == [0, 1, 2]
    assert as_times(2).tolist() == [2]


@pytest.mark.parametrize("times", [[1, 0.5], [1, 1], [-1, 1], [], [[1, 2]], [np.nan], None, "1"])
def test_bad_times_are_named(times):
    with pytest.raises((ValueError, TypeError), match="times"):
        as_times(times)


def test_iterations_round_down_unless_within_rounding():
    assert iterations_at(np.array([0.05, 0.3, 0.39, 0.7]), 0.1).tolist() == [0, 3, 3, 7]
    assert iterations_at(np.array([1.0]), float(np.float32(0.1))).tolist() == [10]


def test_no_sliver_step():
    assert steps_between(0, 1, 0.1) == 10
    assert steps_between(0, 1, float(np.float32(0.01))) == 100
    assert steps_between(0, 1.001, 0.1) == 11
    assert steps_between(0, 1e-9, 0.1) == 1
