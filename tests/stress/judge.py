"""One case: call the engines as a user would, and measure all that they return."""

import signal
import time
import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

import graphon_mv as gmv
from graphon_mv.errors import AccuracyWarning, EngineLimitError
from stress import problems
from stress.families import draw
from stress.solver import places
from stress.solver.model import Blocks, Noise
from stress.solver.solve import solve
from stress.solver.time_steps import StalledError

#: The default tolerances, and the default goal for the labels, as shares of the box.
TOLERANCES = {
    "solve_limit": 1e-3,
    "simulate_limit": 1e-3,
    "solve_fokker_planck": 1e-6,
    "gradient_flow": 1e-6,
}
LABEL_GOAL = 1e-3
#: A named engine may meet a problem that does not suit it, so it gets this many times less time.
NAMED_SHARE = 18


class OutOfTime(BaseException):
    """No ``except Exception`` of the package may swallow it."""


@contextmanager
def time_limit(seconds):
    """In seconds of this process's CPU time, so that a busy machine changes no outcome."""

    def stop(*_):
        raise OutOfTime

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def engines_for(seed):
    """`solve_limit` meets every problem, and each of the others a third of every family."""
    return ["solve_limit", list(TOLERANCES)[1 + seed // 9 % 3]]


def judge(seed, engines=None, limit=60):
    """A record for each engine. Its errors and its tolerance are shares of the box."""
    case, kinds = draw(seed)
    engines, records = engines or engines_for(seed), []
    without_noise = replace(case, noise=Noise((0,)), bins=0)
    noisy, flow = ([e for e in engines if (e == "gradient_flow") == is_flow] for is_flow in (0, 1))
    for version, names in (case, noisy), (without_noise, flow):
        if names:
            run = _on_blocks if isinstance(case.start, Blocks) else _on_function
            records += run(version, names, seed, limit)
    return [{"seed": seed, "kinds": kinds} | record for record in records]


def _on_blocks(case, engines, seed, limit):
    precise = min(TOLERANCES[engine] for engine in engines) < 1e-4
    references, seconds = _reference(case, None, limit, goal=2e-7 if precise else 3e-6)
    for engine in engines:
        tolerance, options = TOLERANCES[engine], {}
        # Where the reference cannot judge six digits, the engine is asked for those that it can.
        if references and tolerance < 3 * references[0].error <= 1e-3:
            tolerance = float(10 ** np.ceil(np.log10(3 * references[0].error)))
            options = {"tolerance": tolerance * case.width}
        result, record = _call(case, engine, seed, limit, options)
        if result is not None:
            record |= _measure(case, result, references, tolerance)
        yield record | {"reference_seconds": seconds / len(engines)}


def _on_function(case, engines, seed, limit):
    """The reference comes last, since it is read at the labels that the engines chose."""
    labels = np.sort(np.random.default_rng(seed).random(4).round(4)).tolist()
    options = {"labels": labels} if seed % 2 else {}
    calls = [_call(case, engine, seed, limit, options) for engine in engines]
    results = [result for result, _ in calls if result is not None]
    where = [
        places.at_labels(case.start, r.x.values, r.width.values, averaged=r.attrs.get("averaged"))
        for r in results
    ]
    references, seconds = None, 0
    if results:
        where.append(places.at_labels(case.start, labels))
        references, seconds = _reference(case, where, limit, goal=5e-5, enough=2e-4)
    for result, record in calls:
        if result is not None:
            own = references and [references.pop(0), *references[-1:] * bool(options)]
            record |= _measure(case, result, own, TOLERANCES[record["engine"]] + LABEL_GOAL)
        yield record | {"reference_seconds": seconds / len(engines)}


def _reference(case, where, limit, **goals):
    began = time.process_time()
    try:
        with time_limit(limit):
            references = solve(case, where, **goals)
    except (StalledError, OutOfTime):
        references = None
    return references, time.process_time() - began


def _call(case, engine, seed, limit, options):
    options = options | ({"density": case.bins} if case.bins else {})
    options |= {"rng": seed} if engine in ("solve_limit", "simulate_limit") else {}
    limit /= 1 if engine == "solve_limit" else NAMED_SHARE
    record, result, began = {"engine": engine, "options": options}, None, time.process_time()
    try:
        with time_limit(limit), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error")
            warnings.simplefilter("always", AccuracyWarning)
            observe = {"triangles": gmv.triangle()}
            call = getattr(gmv, engine)
            result = call(problems.problem(case), case.times, observe=observe, **options)
        record["warned"] = bool(caught)
    except OutOfTime:
        record["outcome"] = "out of time"
    except Exception as error:
        record["outcome"] = "refused" if isinstance(error, EngineLimitError) else "crashed"
        record["message"] = f"{type(error).__name__}: {error}"
    return result, record | {"seconds": time.process_time() - began}


def _measure(case, result, references, tolerance):
    """An error counts against the engine only by what the reference's own error cannot explain."""
    reported = result.attrs["estimated_error"] / case.width
    record = {"tolerance": tolerance, "reported": reported, "cells": result.sizes["x"]}
    if not references:
        return record | {"outcome": "not judged"}
    reference, *at_labels = references

    def read(name, where=reference.places):
        return result[name].values[:, where.rows, where.columns]

    found = {name: read(name) for name in ("gamma", "local_time_lo", "local_time_hi")}
    found["std"], std = np.sqrt(read("variance")), reference.values["std"]
    if result.attrs.get("averaged"):  # There the documented measure of a small spread is softer.
        found["std"] = std + (read("variance") - std**2) / (2 * np.maximum(std, case.width / 10))
    found |= {name: result[name].values for name in ("objective", "triangles") if name in result}
    if case.bins:
        found["bins"] = read("density") * case.width / case.bins
    gaps, doubts = reference.gaps(found), dict(reference.errors)
    for other in at_labels:
        gaps["gamma_at"] = other.gaps({"gamma": read("gamma_at", other.places)})["gamma"]
        doubts["gamma_at"] = other.errors["gamma"]
    # One quantity's estimate can vanish by accident, so each takes the largest. Only the bins'
    # stays their own, since it can be far larger where a sharp density meets an edge.
    shared = max(doubts[name] for name in gaps if name != "bins")
    # An estimate is no bound: against a finer solve, errors just above it were seen.
    doubts = {name: 1.5 * max(doubt, shared) for name, doubt in doubts.items()}
    errors = {name: float(np.nan_to_num(gap - doubts[name], nan=1)) for name, gap in gaps.items()}
    worst, doubt = max(errors, key=errors.get), max(doubts[name] for name in gaps)

    observed_error = np.max(result.triangles_error.values / reference.scales["triangles"])
    return record | {
        "outcome": "judged" if doubt <= tolerance / 2 else "not judged",
        "error": max(errors[worst], 0),
        "worst": worst,
        "gaps": gaps,
        "reference_error": doubt,
        "observed_understated": bool(errors["triangles"] > 3 * observed_error),
    }


def is_wrong(record):
    """Off by more than twice the tolerance. A result that warns stands by its own error alone."""
    if record.get("warned"):
        return is_understated(record)
    return record.get("error", 0) > 2 * record.get("tolerance", 0)


def is_understated(record):
    return not record.get("error", 0) <= 3 * record.get("reported", 0)


def has_no_answer(record):
    """A named engine may meet its limits, and `solve_limit` may not."""
    allowed = () if record["engine"] == "solve_limit" else ("refused", "out of time")
    return record["outcome"] not in ("judged", "not judged", *allowed)
