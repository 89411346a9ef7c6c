import math
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import graphon_mv as gmv
from graphon_mv.errors import EngineLimitError, OverBudgetError, UnstableStateError
from graphon_mv.limit.calls.driver import Engine
from graphon_mv.limit.calls.race import race
from graphon_mv.limit.deterministic.stepper import Budget
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.run import Runner
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.request import Request

FIELD = SimpleNamespace(cells=SimpleNamespace(count=3))
REQUEST = Request(np.array([1.0]), 1e-3)


def raced(steps, needed, first_fails=None, particles_fail=None):
    """The winner, the first engine's steps of 0.01 s, and the offers to particles."""
    taken, offers = [], []

    def stepping(field, request):
        budget = Budget(request)
        for t in np.linspace(0, 1, steps + 1)[1:]:
            taken.append(t)
            budget.spent += 0.01
            budget.require(0, t)
        if first_fails:
            raise first_fails
        return SimpleNamespace(attrs={})

    def sampling(field, request):
        offers.append(request.most_work)
        if particles_fail or request.most_work < needed:
            raise particles_fail or OverBudgetError("Too long.")
        return SimpleNamespace(attrs={})

    engines = Engine("steps", stepping, 0, ()), Engine("particles", sampling, 0, ())
    return race(*engines, FIELD, REQUEST).attrs["engine"], len(taken), offers


def test_a_quick_run_meets_no_rival():
    assert raced(5, needed=0) == ("steps", 5, [])


def test_particles_overtake_a_long_run_early():
    winner, steps, _ = raced(10_000, needed=1)
    assert winner == "particles"
    assert steps < 200


def test_a_run_goes_on_where_it_was_after_a_few_failed_tries():
    winner, steps, offers = raced(1000, needed=math.inf)
    assert (winner, steps) == ("steps", 1000)
    assert 1 < len(offers) < 7


def test_an_engine_that_refuses_leaves_the_problem_to_the_other():
    assert raced(1, 1e9, first_fails=EngineLimitError("Too sharp."))[0] == "particles"
    winner, _, offers = raced(1000, 0, particles_fail=UnstableStateError("Replicas split."))
    assert (winner, len(offers)) == ("steps", 1)
    with pytest.raises(EngineLimitError, match=r"steps: Too sharp\. particles: Too many\."):
        raced(1, 0, EngineLimitError("Too sharp."), EngineLimitError("Too many."))


def test_particles_are_not_asked_what_rounding_decides():
    with pytest.raises(UnstableStateError):
        raced(1, 0, first_fails=UnstableStateError("Rounding decides."))


def test_particles_take_over_a_law_that_is_sharp_for_long():
    """An Ornstein-Uhlenbeck process that stays far from the walls."""
    problem = gmv.Problem(None, 0.2, drift=lambda t, x, gamma: 0.7 - x, sigma=0.02, box=(0, 1))
    limit = gmv.solve_limit(problem, 2, density=16, rng=0)
    assert limit.attrs["engine"] == "simulate_limit"
    assert limit.gamma.item() == pytest.approx(0.7 - 0.5 * math.exp(-2), abs=1e-3)


def fake(name, needed=0, fault=None):
    """An engine that needs so much work, and tells its rival."""

    def solve(field, request):
        if fault:
            raise EngineLimitError(fault)
        Budget(request).require(needed, 0)
        return SimpleNamespace(attrs={})

    return Engine(name, solve, 0, ())


@pytest.mark.parametrize(
    ("first", "second", "particles", "winner"),
    [
        (0.01, 0, 0, "first"),
        (100, 1, 1000, "second"),
        (100, 1000, 1000, "first"),
        (None, 1, 1000, "second"),
        (None, 100, 10, "particles"),
        (None, None, 1000, "particles"),
    ],
)
@pytest.mark.parametrize("tolerance", [1e-3, 1e-5])
def test_of_three_engines_a_far_quicker_one_wins(first, second, particles, winner, tolerance):
    engines = {
        name: fake(name, needed, "Refused." if needed is None else None)
        for name, needed in {"first": first, "second": second, "particles": particles}.items()
    }
    request = replace(REQUEST, tolerance=tolerance)
    assert race(**engines, field=FIELD, request=request).attrs["engine"] == winner


def test_quantiles_take_over_a_steep_well_whose_noise_never_rests():
    """The law keeps up with σ: it is Gaussian, with the variance σ²/2λ."""
    well = 500 * gmv.entrywise(lambda w: (w - 0.3) ** 2)
    problem = gmv.Problem(well, 0.5, sigma=lambda t, w: 0.01 * (2 + math.sin(t)), box=(0, 1))
    limit = gmv.solve_limit(problem, 40, rng=0)
    assert limit.attrs["engine"] == "quantiles"
    assert limit.variance.item() == pytest.approx(problem.sigma(40, None) ** 2 / 2000, rel=0.02)


def test_particles_go_on_from_the_runs_of_a_failed_try(monkeypatch):
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), 0.2, sigma=0.05, box=(0, 1))
    field, runs, run = MeanField(problem, problem.cells()), [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *a: runs.append(run(*a)) or runs[-1])
    request = replace(REQUEST, tolerance=2e-5)
    at_once, count = ParticleEngine(request.times, rng=0)(field, request), len(runs)

    engine, made = ParticleEngine(request.times, rng=0), []
    for work in 1e-3 * 1.5 ** np.arange(40):
        with suppress(OverBudgetError):
            in_tries = engine(field, replace(request, most_work=work))
            break
        made.append(len(runs) - count)
    assert made[-1] > 0
    assert len(runs) - count <= count + 1
    assert in_tries.fields["gamma"] == pytest.approx(at_once.fields["gamma"], abs=6e-5)
