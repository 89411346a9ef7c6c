"""The reference solver itself, against closed forms and figures that other methods gave."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import erf

from stress.function_starts import ripple
from stress.regenerate import CASES, WRIGHT_FISHER
from stress.solver.model import Blocks, Case, Drift, Energy, Function, Noise, Profile
from stress.solver.places import at_labels
from stress.solver.solve import FixedVolumes, MovingVolumes, solve

from reference import KNOWN, reflected_moments

TURAN = Energy(edge=-1, triangle=1)


def constant(energy, start, noise, time, box=(0, 1), bins=0):
    noise = noise if isinstance(noise, Noise) else Noise((noise,))
    return Case(energy, Blocks([[start]]), noise, (time,), box, bins)


def test_it_imports_nothing_of_the_package():
    code = "import sys, stress.families, stress.solver.solve; sys.exit('graphon_mv' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("method", [FixedVolumes, MovingVolumes])
def test_its_error_covers_the_distance_from_a_series(method):
    (found,) = solve(constant(Energy(edge=-1), 0.2, 0.4, 0.7), method=method)
    mean, variance = reflected_moments(0.7, 0.2, drift=1, sigma=0.4, box=(0, 1))
    gaps = found.gaps({"gamma": np.array([[mean]]), "std": np.array([[variance**0.5]])})
    assert max(gaps.values()) < found.error < (2e-7 if method is FixedVolumes else 2e-5)
    pushed = found.values["local_time_lo"] - found.values["local_time_hi"]
    assert 0.2 + 0.7 + pushed.item() == pytest.approx(mean, abs=found.error)


def test_a_far_tail_counts_in_the_bins():
    """From a wall the law is half-normal, and the first edge is 3.7 standard deviations away."""
    (found,) = solve(constant(Energy(), 0, 0.0068, 100, bins=4), method=MovingVolumes)
    bins = np.diff(erf(np.linspace(0, 1, 5) / 0.068 / np.sqrt(2)))
    assert found.gaps({"bins": bins[None, None]})["bins"] < found.errors["bins"] < 2e-5


def test_the_two_kinds_of_volumes_agree_at_a_kink():
    energy = Energy(edge=-0.6, triangle=1, kink=(0.7, 0.45))
    start = Blocks([[0.1, 0.9], [0.9, 0.4]], (0.25, 0.75), bernoulli=True)
    case = Case(energy, start, Noise((0.3,)), (0.6,), bins=7)
    (fixed,), (moving,) = (solve(case, method=method) for method in (FixedVolumes, MovingVolumes))
    assert max(fixed.gaps(moving.values).values()) < moving.error < 1e-3


@pytest.mark.parametrize(
    ("case", "name", "figure"),
    [
        (constant(Energy(-3, triangle=10, cycle=-7.5), 0, 0.05, 20), "gamma", "0.4127"),
        (constant(Energy(5, entropy=1), 0.5, 0.005, 10, (0.001, 0.999)), "gamma", "0.00670"),
        (constant(Energy(well=(5, 0)), 0, 0.5, 2, (-1, 1)), "objective", "0.0625"),
        (constant(Energy(), 0.1, Noise((0.5, 0.1), (0.37,)), 2), "gamma", "0.27447"),
        (constant(Energy(-0.02), 1, Noise((0.05,), (), 0.8, 50), 5), "gamma", "0.9375"),
        (constant(Energy(0.05), 0, Noise((0.1, 0.6, 0.1), (9.02, 9.05)), 10), "gamma", "0.1179"),
        (constant(Energy(-0.5, kink=(1, 0)), 1, 0, 1), "gamma", "0.50000000"),
        (constant(Energy(0.02, double_well=(10, 0.2, 0.8)), 0.8, 0.05, 1000), "gamma", "0.796"),
        (constant(Energy(edge_penalty=(1e6, 0.5)), 0.4, 0.25, 10), "gamma", "0.5000000"),
    ],
)
def test_known_figures_to_their_last_digit(case, name, figure):
    (found,) = solve(case, goal=1e-5)
    assert f"{found.values[name].item():.{len(figure) - 2}f}" == figure


@pytest.mark.parametrize("name", CASES)
def test_the_stored_values_are_its_own(name):
    (found,) = solve(CASES[name], goal=1e-6)
    assert found.values["gamma"].ravel() == pytest.approx(KNOWN[name], abs=1e-6)


@pytest.mark.parametrize("method", [FixedVolumes, MovingVolumes])
def test_a_gradient_written_as_a_drift(method):
    drift = Drift((0.5,), (-1.5,), schedule=Noise((2,)))
    case = replace(CASES["turan_constant"], energy=Energy(), drift=drift)
    (found,) = solve(case, goal=1e-5, method=method)
    assert found.values["gamma"].ravel() == pytest.approx(KNOWN["turan_constant"], abs=found.error)


@pytest.mark.parametrize(
    ("drift", "mean", "variance"),
    [
        # A martingale that the walls absorb: E X(1 - X) decays at the rate σ².
        (Drift(), 0.3, 0.21 * -np.expm1(-2 * 0.64)),
        # Stratonovich's mean would differ. E X² solves m′ = σ²·E X - (2 + σ²)·m.
        (
            Drift((0, -1)),
            0.3 * np.exp(-2),
            0.192 / 1.64 * (np.exp(-2) - np.exp(-5.28)) + 0.09 * (np.exp(-5.28) - np.exp(-4)),
        ),
    ],
)
def test_noise_that_vanishes_at_the_walls(drift, mean, variance):
    case = replace(constant(Energy(), 0.3, 0.8, 2), drift=drift, profile=WRIGHT_FISHER)
    (found,) = solve(case, goal=1e-6)
    exact = {"gamma": mean, "std": variance**0.5, "local_time_lo": 0, "local_time_hi": 0}
    assert max(found.gaps(exact).values()) < found.error < 1e-6


def test_a_wall_without_noise_holds_an_outward_drift():
    case = replace(
        constant(Energy(), 0.3, 0.4, 1), drift=Drift((-0.5,)), profile=Profile((0, 1), 0.5)
    )
    (found,) = solve(case, goal=1e-5)
    lo, hi = (found.values[f"local_time_{wall}"].item() for wall in ("lo", "hi"))
    assert lo > 0.2
    assert found.values["gamma"].item() == pytest.approx(0.3 - 0.5 + lo - hi, abs=found.error)


def on_function(start, time, labels):
    case = Case(TURAN, start, Noise((0.25,)), (time,))
    return solve(case, [at_labels(start, labels)], goal=1e-5, enough=1e-4)[0]


def test_a_jump_along_a_curve():
    half_graph = Function(
        "half_graph",
        lambda x, y: 0 * x,
        panels=(0.5,),
        region=lambda x, y: abs(x - y) > 0.5,
        inside=lambda x, y: 0 * x + 1,
        crossings=lambda x: [x - 0.5, x + 0.5],
    )
    found = on_function(half_graph, 1, [0.3])
    gaps = found.gaps({"triangles": np.array([0.135572]), "edges": np.array([0.534274])})
    assert max(gaps.values()) < found.error < 1e-4


def test_a_jump_along_an_axis():
    start = Function("blocks", lambda x, y: np.where((x < 0.3) == (y < 0.3), 0.2, 0.8), (0.3,))
    found = on_function(start, 2, [0.1, 0.7])
    known = {"gamma": np.array([[0.0456022, 0.8931290, 0.3747512]]), "triangles": 0.1567582}
    assert max(found.gaps(known).values()) < found.error < 2e-5


def test_gamma_at_labels():
    found = on_function(Function("ripple", ripple), 1, [0.1, 0.3, 0.7])
    gamma, triangles = found.values["gamma"][0, [1, 5]], found.values["triangles"]
    assert gamma == pytest.approx([0.3964195, 0.7299036], abs=found.errors["gamma"])
    assert triangles == pytest.approx(0.1719200, abs=found.errors["triangles"])
    assert found.error < 3e-4


def test_a_cell_that_a_jump_crosses_holds_its_mean():
    start = Function("blocks", lambda x, y: np.where((x < 0.3) == (y < 0.3), 0.2, 0.8), (0.3,))
    case = Case(Energy(), start, Noise((0,)), (1,))
    (found,) = solve(case, [at_labels(start, [0.25, 0.75], [0.5, 0.5], averaged=True)])
    across = np.array([2 * 0.6 * 0.4, 0.6, 0])
    assert found.values["gamma"][0] == pytest.approx(0.2 + 0.6 * across, abs=3e-4)
    assert found.values["std"][0] == pytest.approx(0.6 * np.sqrt(across - across**2), abs=3e-4)
