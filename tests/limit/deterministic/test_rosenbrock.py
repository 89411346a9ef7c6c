"""Stiff problems and long horizons, where steps turn linearly implicit."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import graphon_mv as gmv
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.deterministic.flow import Flow
from graphon_mv.limit.fokker_planck.solve import solve
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.request import Request

from reference import reflected_moments, turan

EDGE = gmv.edge()
PENALTY = 1e6 * (EDGE - 0.5) ** 2


def test_the_implicit_step_is_of_third_order():
    problem = gmv.Problem(gmv.triangle() - EDGE, 0.2, sigma=0, box=(0, 1))
    classes = CellClasses(MeanField(problem, problem.cells()), 1e-9)

    def local_error(step):
        flow = Flow(classes, 1e-9, 0)
        flow.implicit = True
        flow.attempt(step)
        flow.accept(step)
        return flow.values.item() - np.tanh(3**0.5 * step + np.arctanh(0.2 * 3**0.5)) / 3**0.5

    assert local_error(0.01) / local_error(0.005) == pytest.approx(16, rel=0.1)


def test_a_stiff_penalty_holds_the_mean_while_the_law_spreads():
    times = [0, 0.05, 10]
    result = gmv.solve_fokker_planck(gmv.Problem(PENALTY, 0.4, sigma=0.25, box=(0, 1)), times)
    assert result.gamma.values.ravel() == pytest.approx([0.4, 0.5, 0.5], abs=1e-6)
    free = [reflected_moments(t, 0.5, drift=1e-9, sigma=0.25, box=(0, 1))[1] for t in times[1:]]
    assert result.variance.values.ravel() ** 0.5 == pytest.approx(np.sqrt([0, *free]), abs=1e-6)


def test_a_fast_transient_that_presses_a_cell_onto_a_wall():
    # Half of the mass stays at 1, so the other half must rise from 0 to 0.2.
    problem = gmv.Problem(1e6 * (EDGE - 0.6) ** 2, gmv.Bernoulli(0.5), sigma=0.05, box=(0, 1))
    result = gmv.solve_fokker_planck(problem, 0.01, tolerance=1e-4).squeeze()
    assert result.gamma.item() == pytest.approx(0.6, abs=1e-4)
    # The walls take back all that the drift gives to the upper half.
    assert 0.1 < result.local_time_hi.item() < 0.11
    assert result.local_time_lo.item() == pytest.approx(0, abs=1e-4)


def test_a_stiff_flow_against_scipy():
    start, times = np.array([[0.3, 0.6], [0.6, 0.4]]), [1e-6, 0.1, 0.5]

    def drift(t, flat):
        gamma = flat.reshape(2, 2)
        return -(2e6 * (gamma.mean() - 0.5) + 1.5 * gamma @ gamma).ravel()

    exact = solve_ivp(drift, (0, 0.5), start.ravel(), "Radau", times, rtol=1e-10, atol=1e-10).y
    result = gmv.gradient_flow(
        gmv.Problem(PENALTY + gmv.triangle(), start, sigma=0, box=(0, 1)), times
    )
    assert result.gamma.values.reshape(3, 4) == pytest.approx(exact.T, abs=1e-6)
    assert result.attrs["steps"] < 1000  # Explicit steps would be 400,000.


def test_implicit_steps_do_not_hold_a_flow_on_a_saddle():
    # With e held, the two diagonal cells part at the rate 1 from a difference of 2e-9.
    objective = PENALTY - 0.5 * gmv.entrywise(2)
    start = [[0.5 + 1e-9, 0.5], [0.5, 0.5 - 1e-9]]
    for term in objective, objective.at_mean():
        problem = gmv.Problem(term, start, sigma=0, box=(0, 1))
        result = gmv.gradient_flow(problem, 1e4, tolerance=1e-3)
        assert result.gamma.values.ravel() == pytest.approx([1, 0.5, 0.5, 0], abs=1e-3)
        assert result.attrs["steps"] < 1000


def test_a_slow_drift_after_a_fast_one_is_not_taken_for_rest():
    objective = (
        100 * gmv.entrywise(lambda x: (x - 0.5) ** 2) - 100 * (EDGE - 0.5) ** 2 - 1e-6 * EDGE
    )
    result = gmv.gradient_flow(
        gmv.Problem(objective, [[0.2, 0.5], [0.5, 0.6]], sigma=0, box=(0, 1)), 2e5
    )
    assert result.gamma.values == pytest.approx(0.45 + 0.2, abs=1e-6)


def test_work_is_bounded():
    problem = turan([[0.1, 0.9], [0.9, 0.1]], 0.03)
    field, request = MeanField(problem, problem.cells()), Request(np.array([200.0]), 1e-6)
    with pytest.raises(EngineLimitError, match=r"over 0\.2 seconds of work.*solve_limit"):
        solve(field, replace(request, most_work=0.2))


def test_a_drift_that_chatters_is_refused_early():
    problem = gmv.Problem(
        gmv.entrywise(lambda x: (x - 0.3).abs()).at_mean(), 0.5, sigma=0, box=(0, 1)
    )
    with pytest.raises(EngineLimitError, match=r"but [\d,]{5} steps led only to t = 0\.2"):
        gmv.gradient_flow(problem, 100)
