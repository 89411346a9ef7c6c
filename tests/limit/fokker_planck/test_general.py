"""The deterministic engines with a user's drift, and noise that depends on the entry."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.integrate import quad, solve_ivp

import graphon_mv as gmv
from graphon_mv.limit.deterministic.cell_classes import CellClasses
from graphon_mv.limit.fokker_planck.equation import Equation
from graphon_mv.limit.fokker_planck.legendre import Basis
from graphon_mv.limit.mean_field import MeanField

from reference import GENERAL, KNOWN, general

START = [[0.2, 0.7], [0.7, 0.4]]
CELLS = [0, 0, 1], [0, 1, 1]


def wright_fisher(t, x, gamma):
    return 0.5 * (x * (1 - x)).sqrt()


def paths(gamma):
    return gamma @ gamma / len(gamma)


def unit(drift, sigma, start=START, objective=None):
    return gmv.Problem(objective, start, drift=drift, sigma=sigma, box=(0, 1))


@pytest.mark.parametrize("name", GENERAL)
def test_reference_values(name):
    result = gmv.solve_fokker_planck(general(name), 2)
    assert "objective" not in result
    for variable, known in ("gamma", KNOWN[name]), ("variance", KNOWN[f"{name}_variance"]):
        gaps = np.abs(result[variable].values[-1][CELLS] - known)
        assert gaps.max() < 3 * result.estimated_error + 2e-8 < 4e-6


@pytest.mark.parametrize("engine", [gmv.solve_fokker_planck, gmv.gradient_flow])
def test_a_gradient_written_as_a_drift_agrees_with_its_objective(engine):
    start, labels = gmv.StepGraphon(START, [0.3, 0.7]), [0.1, 0.5]
    well = gmv.entrywise(lambda x: (x - 0.5) ** 4)
    stated = unit(None, 0.25, start, gmv.triangle() - gmv.edge() + well)
    written = unit(
        lambda t, x, gamma: -3 * paths(gamma) - 4 * (x - 0.5) ** 3, 0.25, start, -gmv.edge()
    )
    one, other = (engine(problem, [0.5, 2], labels=labels) for problem in (stated, written))
    for name in "gamma", "gamma_at", "variance", "local_time_lo", "local_time_hi":
        np.testing.assert_allclose(one[name], other[name], atol=2e-6)


@pytest.mark.parametrize("engine", [gmv.solve_fokker_planck, gmv.gradient_flow])
def test_a_function_start_at_given_labels(engine):
    def start(x, y):
        return 0.3 + 0.4 * x * y

    def mean(t, flat):
        gamma = flat.reshape(len(nodes), -1)
        return (2 * (1 - gamma) * (gamma * weights @ gamma) - 0.6 * gamma).ravel()

    # The drift is linear in x and points inward, so Γ solves an ODE, here on Gauss's nodes.
    nodes, weights = np.polynomial.legendre.leggauss(12)
    nodes, weights = np.append((nodes + 1) / 2, [0.1, 0.8]), np.append(weights / 2, [0, 0])
    known = solve_ivp(mean, (0, 1), start(nodes[:, None], nodes).ravel(), rtol=1e-10, atol=1e-12)
    problem = unit(lambda t, x, gamma: 2 * (1 - x) * paths(gamma) - 0.6 * x, wright_fisher, start)
    result = engine(problem, 1, labels=[0.1, 0.8], tolerance=1e-5)
    known = known.y[:, -1].reshape(14, 14)[-2:, -2:]
    np.testing.assert_allclose(result.gamma_at[-1], known, atol=1e-5)


def test_a_wall_with_no_noise_holds_against_an_outward_drift():
    # While it is free, dX = -dt/10 + √X dB/2 is a squared Bessel process of dimension -1.6. It
    # reaches 0 at the time 2.4/G, where G has a Gamma law of shape 1.8, and then stays there.
    problem = gmv.Problem(
        None,
        0.3,
        drift=lambda t, x, gamma: -0.1,
        sigma=lambda t, x, gamma: x.sqrt() / 2,
        box=(0, 6),
    )
    result = gmv.solve_fokker_planck(problem, 2, tolerance=1e-5)
    pushed = 0.1 * quad(lambda t: stats.gamma(1.8).sf(2.4 / t), 0, 2)[0]
    assert result.local_time_lo.item() == pytest.approx(pushed, abs=1e-5)
    assert result.gamma.item() == pytest.approx(0.1 + pushed, abs=1e-5)
    rate = gmv.velocity(problem, result).wall_lo.item()
    assert rate == pytest.approx(0.1 * stats.gamma(1.8).sf(1.2), abs=1e-4)


def test_a_density_that_is_singular_at_both_walls():
    problem = unit(lambda t, x, gamma: 0.04 * (1 - x) - 0.08 * x, wright_fisher, 1 / 3)
    result = gmv.solve_fokker_planck(problem, 100, density=16, tolerance=1e-4)
    masses = np.diff(stats.beta(0.32, 0.64).cdf(np.linspace(0, 1, 17)))
    np.testing.assert_allclose(result.density.values.ravel() / 16, masses, atol=2e-4)


def test_a_run_goes_on_with_its_atoms():
    problem = unit(lambda t, x, gamma: 1 - 3 * paths(gamma), wright_fisher)
    whole, half = (gmv.solve_fokker_planck(problem, t, tolerance=1e-5) for t in (1.2, 0.6))
    rest = gmv.solve_fokker_planck(problem.replace(initial=half), 0.6, tolerance=1e-5)
    np.testing.assert_allclose(rest.gamma, whole.gamma, atol=2e-5)


@pytest.mark.parametrize("engine", [gmv.solve_fokker_planck, gmv.gradient_flow])
def test_a_drift_that_changes_in_time_is_never_at_rest(engine):
    def drift(t, x, gamma):
        return 10 * ((t > 4.02) & (t < 4.03)) + 0.5 * torch.sin(30 * t) * (t > 4.5)

    problem = gmv.Problem(None, 0, drift=drift, sigma=0.05, box=(-1, 1))
    known = 0.1 + (math.cos(135) - math.cos(150)) / 60
    assert engine(problem, 5).gamma.item() == pytest.approx(known, abs=2e-6)


def test_noise_that_jumps_in_the_entry_is_read_as_ito_reads_it():
    # At rest σ²·p is constant, so the quiet half holds four fifths of the mass.
    problem = unit(None, lambda t, x, gamma: torch.where(x < 0.5, 0.5, 1.0), 0.4)
    result = gmv.solve_limit(problem, 8, rng=0)
    assert result.gamma.item() == pytest.approx(0.35, abs=2e-3)


def test_a_stiff_drift_through_the_graphon():
    problem = unit(lambda t, x, gamma: 1e5 * (0.5 - gamma.mean()), 0.25, 0.5001)
    result = gmv.solve_fokker_planck(problem, 5)
    assert result.gamma.item() == pytest.approx(0.5, abs=1e-6)
    assert result.steps < 500


def test_a_result_knows_its_drift():
    result = gmv.solve_fokker_planck(unit(lambda t, x, gamma: 0.5 - x, 0.3), 1)
    with pytest.raises(ValueError, match="its drift"):
        gmv.velocity(unit(lambda t, x, gamma: x - 0.5, 0.3), result)


def test_a_drift_that_reads_the_graphon_only_later():
    def drift(t, x, gamma):
        return 0.2 if float(t) < 1 else -gamma.mean()

    result = gmv.solve_fokker_planck(gmv.Problem(None, 0, drift=drift, sigma=0.1, box=(-1, 1)), 2)
    assert result.gamma.item() == pytest.approx(0.2 / math.e, abs=1e-6)


@pytest.mark.parametrize("objective", [None, gmv.triangle() + gmv.entrywise(lambda x: x**3)])
def test_the_matrices_of_an_implicit_step_give_the_rate(objective):
    # The drift presses some cells on one wall and some on the other, where there is no noise.
    problem = unit(lambda t, x, gamma: 2 - x - 7 * paths(gamma), wright_fisher, START, objective)
    classes = CellClasses(MeanField(problem, problem.cells()), 1e-6)
    equation = Equation(classes, Basis(12, (0.2,)), 1e-6)
    state = torch.from_numpy(np.random.default_rng(0).normal(size=(3, len(equation.decay))))
    point = equation.at(0, state, None, classes.moments(*classes.atoms(1, 1e-6)))
    rate = (state[:, None] @ equation.matrices(point))[:, 0]
    torch.testing.assert_close(rate, equation.full_rate(point), rtol=1e-9, atol=1e-7)
