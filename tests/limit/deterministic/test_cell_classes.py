import numpy as np
import pytest

import graphon_mv as gmv
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.mean_field import MeanField

#: A path on four vertices. Its reflection leaves six kinds of cell, with two values between them.
PATH = 0.2 + 0.5 * (np.eye(4, k=1) + np.eye(4, k=-1))


def count_classes(objective, start, **given):
    problem = gmv.Problem(objective, start, **{"sigma": 0.3, "box": (0, 1)} | given)
    return CellClasses(MeanField(problem, problem.cells()), 1e-6).count


@pytest.mark.parametrize(
    ("objective", "given", "count"),
    [
        (gmv.edge(), {}, 2),
        (gmv.triangle(), {}, 6),
        (None, {"drift": lambda t, x, gamma: gamma @ gamma / len(gamma) - x}, 6),
        (gmv.edge(), {"sigma": lambda t, gamma: gamma @ gamma / len(gamma)}, 6),
    ],
)
def test_cells_are_told_apart_before_the_run_by_all_that_moves_them(objective, given, count):
    assert count_classes(objective, PATH, **given) == count


def test_many_equal_cells_are_merged_even_without_a_symmetry():
    assert count_classes(gmv.edge(), 0.1 + np.diag(np.linspace(0.1, 0.8, 8))) == 9
