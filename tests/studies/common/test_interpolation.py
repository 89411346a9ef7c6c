import numpy as np

import graphon_mv as gmv
from graphon_mv.studies.common.interpolation import interpolated


def test_gauss_nodes_give_a_smooth_function_back():
    nodes, weights = np.polynomial.legendre.leggauss(16)
    x, f = (nodes + 1) / 2, lambda x, y: np.sin(3 * x * y)
    fine = interpolated(gmv.StepGraphon(f(x[:, None], x), weights / 2), 100, x)
    np.testing.assert_allclose(fine.values, gmv.as_step_graphon(f, 100).values, atol=1e-4)


def test_a_jump_between_cells_stays_sharp():
    def f(x, y):
        return x * y / 2 + 0.4 * ((x < 0.25) == (y < 0.25))

    fine = interpolated(gmv.as_step_graphon(f, 16), 100)
    np.testing.assert_allclose(fine.values, gmv.as_step_graphon(f, 100).values, atol=1e-12)
