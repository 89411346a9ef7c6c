import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.studies.common.default_step import measure_scales, steps_for

from reference import turan

TIMES = np.array([0.5, 1, 2])
STIFF = gmv.Problem(100 * (gmv.edge() - 0.5) ** 2, 0.3, sigma=0.25, box=(0, 1))


def scale(problem, times=TIMES, n=32):
    return n * steps_for(None, problem, [n], np.array(times, float))[n]


@pytest.mark.parametrize("sigma", [0, 0.01, 0.25])
def test_the_ripple_steps_by_one_over_n(sigma):
    assert scale(turan(sigma=sigma), n=8) == 1


def test_a_slow_problem_takes_the_steps_of_its_fast_twin():
    slow = gmv.Problem(0.01 * turan().objective, gmv.ripple, sigma=0.025, box=(0, 1))
    assert scale(slow, 100 * TIMES) == 100


def test_a_stiff_penalty_shortens_the_step_until_it_is_stable():
    assert measure_scales(STIFF, TIMES, [32]).stiffness == pytest.approx(200, rel=1e-4)
    assert 0.5 < 200 * scale(STIFF) / 32 <= 1


def test_one_steps_noise_stays_within_a_quarter_of_the_box():
    loud = gmv.Problem(-gmv.edge(), 0.5, sigma=5, box=(0, 1))
    assert 1 / 8 < 5 * np.sqrt(scale(loud) / 32) <= 1 / 4


def test_a_stiff_problem_converges_by_default_and_not_at_one_over_n():
    settings = {"sizes": [16, 32, 64], "rng": 0}
    assert gmv.convergence_study(STIFF, 0.5, **settings).verdict == "converges"
    assert gmv.convergence_study(STIFF, 0.5, step=lambda n: 1 / n, **settings).gap.min() > 0.1


def test_the_other_studies_share_the_default():
    assert gmv.chaos_study(STIFF, 0.05, sizes=4, replicas=32, rng=0).step * 200 <= 1
    assert gmv.step_study(STIFF, 0.2, n=2, replicas=3, rng=0).step.max() * 200 <= 1


def test_a_problem_that_the_engines_refuse_has_a_step_too():
    hidden = gmv.Problem(gmv.functional(lambda w: 50 * (w**2).mean()), 0.5, sigma=0, box=(0, 1))
    assert measure_scales(hidden, TIMES, [32]).stiffness == pytest.approx(100, rel=1e-4)


def test_a_stiffness_that_only_fine_cells_show():
    def penalty(w):
        mode = torch.cos(8 * torch.pi * (torch.arange(len(w), dtype=w.dtype) + 0.5) / len(w))
        return 400 * (mode @ w @ mode / len(w) ** 2) ** 2

    # The mode is 0 at the midpoints of 4 cells. Its rate is 2·400·(∫mode²)² = 200.
    problem = gmv.Problem(gmv.functional(penalty), 0.5, sigma=0.1, box=(0, 1))
    assert 0.5 < 200 * scale(problem, [0.25]) / 32 <= 1


def test_a_stiffness_that_only_entries_far_from_their_mean_feel():
    wells = gmv.entrywise(lambda w: 40 * (w - 0.5) ** 4)
    problem = gmv.Problem(wells, gmv.Bernoulli(0.5), sigma=0, box=(0, 1))
    # The curvature is 0 at the mean, and 120 at both starting values.
    assert 0.4 < 120 * scale(problem, [0.25]) / 32 <= 1
