"""With no settings the particle engine is right, or refuses. The other engines are the judges."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import graphon_mv as gmv
from graphon_mv.errors import EngineLimitError

from reference import KNOWN, turan, worst_rms

TURAN = gmv.triangle() - gmv.edge()
PENALTIES = 50 * (gmv.edge() - 0.5) ** 2 + 50 * (gmv.triangle() - 0.1) ** 2
BLOCKS = gmv.StepGraphon([[0.2, 0.9], [0.9, 0.4]], widths=[0.25, 0.75])


def degree_noise(t, gamma):
    degrees = gamma.mean(0)
    return 0.1 + torch.outer(degrees, degrees)


HARD = {
    "stiff": (gmv.Problem(20 * PENALTIES, BLOCKS, sigma=0.3, box=(0, 1)), [0.001, 0.1]),
    "entropy": (
        gmv.Problem(gmv.entropy() + PENALTIES, BLOCKS, sigma=0.3, box=(0.01, 0.99)),
        [0.1, 0.5],
    ),
    "slow": (gmv.Problem(1e-3 * TURAN, BLOCKS, sigma=0.01, box=(0, 1)), [100, 3000]),
    "loud": (turan(BLOCKS, sigma=5), [0.001, 0.5]),
    "narrow": (gmv.Problem(TURAN, 0.5, sigma=0.05, box=(0.495, 0.505)), [0.01, 0.3]),
    "shifted": (gmv.Problem((gmv.edge() - 100.7) ** 2, 100, sigma=0.3, box=(100, 101)), [0.2, 3]),
    "annealed": (turan(BLOCKS, sigma=lambda t, gamma: 0.2 + 0.6 * torch.exp(-3 * t)), [0.3, 2]),
    "quenched": (turan(BLOCKS, sigma=lambda t, gamma: 0.8 if t < 0.37 else 0.2), [0.5, 1]),
    "degrees": (turan(BLOCKS, sigma=degree_noise), [0.3, 2]),
    "close times": (turan(BLOCKS), [1e-7, 0.5, 0.5 + 1e-7, 2]),
    "features": (
        gmv.Problem(20 * (gmv.entrywise(torch.square) - 0.1) ** 2, 0.9, sigma=0.5, box=(-1, 1)),
        [0.05, 0.5],
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_problems_meet_the_default_tolerance(name):
    problem, times = HARD[name]
    exact = gmv.solve_fokker_planck(problem, times, tolerance=1e-5 * problem.width)
    limit = gmv.simulate_limit(problem, times, rng=0)
    assert worst_rms(limit.gamma - exact.gamma) < 1e-3 * problem.width
    np.testing.assert_allclose(limit.variance, exact.variance, atol=2e-3 * problem.width**2)


@pytest.mark.parametrize("c", [100, 0.01])
def test_rescaling_time_changes_nothing(c):
    plain = gmv.simulate_limit(turan(), [0.5, 2], resolution=6, rng=0)
    problem = gmv.Problem(c * TURAN, gmv.ripple, sigma=0.25 * c**0.5, box=(0, 1))
    scaled = gmv.simulate_limit(problem, [0.5 / c, 2 / c], resolution=6, rng=0)
    assert scaled.attrs["steps"] == plain.attrs["steps"]
    assert worst_rms(scaled.gamma.values - plain.gamma.values) < 1e-3


@pytest.mark.parametrize("start", [gmv.ripple, gmv.Bernoulli(gmv.ripple)])
@pytest.mark.parametrize("sigma", [0, 0.001])
def test_with_little_or_no_noise_it_is_the_gradient_flow(start, sigma):
    flow = gmv.gradient_flow(turan(start), [0.5, 3], resolution=5)
    limit = gmv.simulate_limit(turan(start, sigma), [0.5, 3], resolution=5, rng=0)
    assert worst_rms(limit.gamma - flow.gamma) < 1e-3


def test_a_dt_too_long_for_a_stiff_objective_is_split():
    problem = gmv.Problem(PENALTIES, BLOCKS, sigma=0.3, box=(0, 1))
    limit = gmv.simulate_limit(problem, 1, particles=4096, dt=0.5, rng=0)
    assert worst_rms(limit.gamma - gmv.solve_fokker_planck(problem, 1).gamma) < 2e-3


@pytest.mark.parametrize("start", [0.1, 3**-0.5])
def test_a_dt_too_long_for_a_steep_well_is_split(start):
    """The second start is where the well's curvature is 0."""
    well = gmv.entrywise(lambda x: 10 * (x * x - 1) ** 2)
    problem = gmv.Problem(well, start, sigma=0.1, box=(-2, 2))
    limit = gmv.simulate_limit(problem, 2, particles=256, dt=0.5, rng=0)
    assert limit.gamma.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"particles": 256, "dt": 0.1}])
def test_replicas_that_split_are_not_averaged(options):
    # Γ = 0 is a hilltop, from which sampling noise rolls each replica to one wall or the other.
    hilltop = gmv.Problem(-5 * gmv.edge() ** 2, 0, sigma=0.3, box=(-1, 1))
    with pytest.raises(ValueError, match=r"replicas split by t = .*solve_limit"):
        gmv.simulate_limit(hilltop, 4, rng=0, **options)
    assert abs(gmv.simulate_limit(hilltop, 0.2, rng=0, **options).gamma) < 2e-3


def test_a_hopeless_number_of_steps_is_refused(monkeypatch):
    """The wall rule allows steps of 10⁻⁹, and a path has to be followed through all of them."""
    monkeypatch.setattr("graphon_mv.limit.particles.step_control._PATIENCE", 500)
    with pytest.raises(EngineLimitError, match="more than 2,000,000 steps"):
        gmv.simulate_limit(gmv.Problem(TURAN, 0, sigma=5, box=(0, 1e-3)), 1, paths=1, rng=0)


@st.composite
def problems(draw):
    lo, width = draw(st.floats(-1, 0.5)), draw(st.floats(0.3, 1.5))
    terms = [gmv.edge(), gmv.star(2), gmv.triangle(), gmv.cycle(4), gmv.entrywise(torch.cos)]
    objective = sum(draw(st.floats(-1, 1)) * term for term in draw(st.permutations(terms))[:2])
    a, b, c = (lo + width * draw(st.floats(0, 1)) for _ in range(3))
    starts = [
        gmv.StepGraphon([[a, b], [b, c]], widths=[0.3, 0.7]),
        gmv.Quantile(lambda u, x, y: a + (b - a) * u * x * y),
    ]
    sigma = width * draw(st.floats(0.2, 1.5))
    return gmv.Problem(objective, draw(st.sampled_from(starts)), sigma=sigma, box=(lo, lo + width))


@given(problems())
@settings(max_examples=15)
def test_the_two_engines_agree(problem):
    grid = {"resolution": 3 if isinstance(problem.initial, gmv.Quantile) else None}
    limit = gmv.simulate_limit(problem, [0.1, 0.6], rng=0, **grid)
    exact = gmv.solve_fokker_planck(problem, [0.1, 0.6], tolerance=1e-5, **grid)
    assert worst_rms(limit.gamma - exact.gamma) < 1e-3 * problem.width
    for name in "local_time_lo", "local_time_hi":
        assert worst_rms(limit[name] - exact[name]) < 2e-3 * problem.width


@pytest.mark.parametrize(
    ("problem", "time", "right", "wrong"),
    [
        (
            gmv.Problem(gmv.entropy() - gmv.edge(), 0.2, sigma=0.5, box=(0.01, 0.99)),
            2,
            KNOWN["entropy"][1],
            0.6707,
        ),
        (turan(gmv.Bernoulli(0.5)), 0.5, KNOWN["turan_bernoulli"][0], KNOWN["turan_constant"][0]),
    ],
)
def test_large_pnsgd_has_the_same_limit(problem, time, right, wrong):
    """The wrong limits take the entropy's drift at Γ, and start the graph at its mean."""
    w = gmv.pnsgd(problem, time, n=300, step=1e-3, rng=0).weights.values[0][np.triu_indices(300)]
    allowed = 4.5 * stats.sem(w) + 2e-3  # 2e-3 for the bias of clipping.
    assert abs(w.mean() - right) < allowed < abs(w.mean() - wrong)
