import numpy as np
import pytest

import graphon_mv as gmv
from graphon_mv.studies.convergence.cut_solver import CutSolver

from reference import turan

TIMES = np.array([0.5, 1, 2])


@pytest.mark.parametrize("start", [gmv.ripple, gmv.Bernoulli(gmv.ripple)])
def test_the_stated_cut_error_is_the_true_one(start):
    problem, tolerance = turan(start, 1e-4), 1e-4
    limit = CutSolver(problem, TIMES, np.random.default_rng(0))(32, tolerance)
    # So faint a noise moves Γ by about σ², and by σ in the few cells that are just at a wall.
    true = gmv.compare(limit, gmv.gradient_flow(problem, TIMES, resolution=32)).max()
    assert limit.engine == "simulate_limit"
    assert limit.cut_error <= tolerance
    assert limit.cut_error / 5 < true.cut_lower < 1.3 * limit.cut_error


def test_a_faint_noise_takes_few_particles():
    result = gmv.convergence_study(turan(sigma=0.01), TIMES, sizes=[8, 16, 32], rng=0)
    assert (result.limit_engine, result.verdict) == ("simulate_limit", "converges")
    assert result.limit_particles <= 64
