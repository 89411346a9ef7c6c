import numpy as np

import graphon_mv as gmv
from graphon_mv.studies.common.interpolation import interpolated


def test_unequal_cells_give_a_smooth_function_back():
    def f(x, y):
        return np.sin(3 * x * y)

    edges = np.linspace(0, 1, 25) ** 1.2
    x = (edges[1:] + edges[:-1]) / 2
    fine = interpolated(gmv.StepGraphon(f(x[:, None], x), np.diff(edges)), 100)
    np.testing.assert_allclose(fine.values, gmv.as_step_graphon(f, 100).values, atol=1e-4)


def test_a_jump_between_cells_stays_sharp():
    def f(x, y):
        return x * y / 2 + 0.4 * ((x < 0.25) == (y < 0.25))

    fine = interpolated(gmv.as_step_graphon(f, 16), 100)
    np.testing.assert_allclose(fine.values, gmv.as_step_graphon(f, 100).values, atol=1e-12)
