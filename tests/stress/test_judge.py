"""A quick slice of the stress runs, and faults that the judge must catch."""

import pytest

import graphon_mv as gmv
from stress.families import DRIFTS, ENERGIES, GENERAL, NOISES, PROFILES, draw
from stress.function_starts import FUNCTION_STARTS
from stress.judge import has_no_answer, is_understated, is_wrong, judge
from stress.run import failures


def test_the_families_cover_their_kinds_and_ranges():
    cases, kinds = zip(*map(draw, range(500)), strict=True)
    names = {maker.__name__ for maker in (*ENERGIES, *FUNCTION_STARTS)} | {*NOISES, "blocks"}
    assert {kind for some in kinds for kind in some} == names
    sigmas, horizons = zip(*((case.noise.levels[0], case.times[-1]) for case in cases), strict=True)
    assert min(sigmas) < 0.0025 < 2.5 < max(sigmas)
    assert min(horizons) < 0.012 < 170 < max(horizons)


def test_the_general_families_pair_every_drift_with_every_noise():
    kinds = [draw(seed)[1] for seed in range(GENERAL, GENERAL + 42)]
    pairs = {(drift.__name__, profile) for drift in DRIFTS for profile in PROFILES}
    assert {(some[0], some[2]) for some in kinds} == pairs


@pytest.mark.parametrize("seed", [1, 2, 6, 7, 11, 14, 21, 22, 23, 38, GENERAL + 23])
def test_a_drawn_problem(seed):
    for record in judge(seed, limit=600):
        assert record["outcome"] != "not judged", record
        assert not any(bad(record) for bad in (is_wrong, is_understated, has_no_answer)), record


@pytest.mark.parametrize("name", ["gamma", "variance", "local_time_hi", "objective", "density"])
def test_a_fault_in_anything_returned_fails_the_run(name, monkeypatch):
    def faulty(*arguments, solve=gmv.solve_limit, **options):
        result = solve(*arguments, **options)
        return result.assign({name: result[name] + 0.05})

    monkeypatch.setattr(gmv, "solve_limit", faulty)
    assert "twice its tolerance" in failures(judge(36, ["solve_limit"]))[0]
