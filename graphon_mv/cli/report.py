"""What ``verify`` prints."""

import textwrap

import numpy as np
import xarray as xr

from graphon_mv.cli.arguments import Step
from graphon_mv.problem import Problem
from graphon_mv.studies.cross_check import STANDARD_ERRORS


def verify_report(
    problem: Problem,
    step: Step,
    limit: xr.Dataset,
    particles: xr.Dataset,
    check: xr.Dataset,
    study: xr.Dataset,
) -> str:
    """The settings, a table of gaps, and the verdicts."""
    times = ", ".join(f"{t:g}" for t in study["time"].to_numpy())
    refined = ", interpolated" if "interpolated_resolution" in limit.attrs else ""
    settings = {
        "Problem": repr(problem),
        "Limit": f"{limit.attrs['engine']} on {_cells(limit)}{refined}; "
        f"its error is about {float(study['reference_error']):.2g}",
        "PNSGD": f"step {step}, times {times}, replicas {study.sizes['replica']}, "
        f"seed {study.attrs['seed']}",
    }
    verdicts = {
        "Rate": _rate(study),
        "Engine": _particles(particles),
        "Check": _torchsde(check),
        "Verdict": f"{study.attrs['verdict']}. {study.attrs['reason']}",
    }
    return "\n\n".join([_labelled(settings), _table(study), _labelled(verdicts)])


def _table(study: xr.Dataset) -> str:
    worst = study[["cut_lower", "cut_upper", "l2"]].max("time").mean("replica")
    lines = [
        "The largest gap over time, as a mean over replicas:",
        f"{'n':>7}{'step':>11}{'cut lower':>11}{'cut upper':>11}{'L2':>11}",
    ]
    for n, *row in zip(*(worst[name].to_numpy() for name in ("n", "step", *worst)), strict=True):
        lines.append(f"{n:>7}" + "".join(f"{value:>#11.3g}" for value in row))
    level = float(study["l2_predicted"].max())
    return "\n".join([*lines, f"{'theory':>7}{'':>11}{0:>11}{0:>11}{level:>#11.3g}"])


def _rate(study: xr.Dataset) -> str:
    rate, low, high = (float(study[name]) for name in ("rate", "rate_ci_low", "rate_ci_high"))
    if np.isnan(rate):
        return "none, since fewer than two sizes have a gap above rounding"
    if low < high:
        return f"{rate:.2f}, with {study.attrs['confidence']:.0%} interval {low:.2f} to {high:.2f}"
    lone = study.sizes["replica"] == 1 and np.isnan(study["floor_z"])
    return f"{rate:.2f}, " + ("from one replica" if lone else "from runs without noise")


def _particles(check: xr.Dataset) -> str:
    verdict, engine = check.attrs["verdict"], check.attrs["limit_engine"]
    if verdict == "unresolved":
        return f"unresolved. simulate_limit gave no result: {check.attrs['reason']}"
    other = "a finer run of its own" if engine == "simulate_limit" else engine
    return (
        f"simulate_limit {verdict} with {other} on {_cells(check)}, by {check.attrs['particles']} "
        f"particles a cell in each of {check.attrs['replicas']} replicas. The RMS gap is "
        f"{float(check['gap']):.2g}, against {float(check['allowance']):.2g} allowed."
    )


def _torchsde(check: xr.Dataset) -> str:
    verdict, where = check.attrs["verdict"], f"on {_cells(check)} up to t = {check.time.max():.3g}"
    if verdict == "unresolved":
        return f"unresolved. torchsde's replicas split near an unstable state, {where}."
    gap, stderr, allowance = (float(check[name]) for name in ("gap", "stderr", "allowance"))
    return (
        f"torchsde {verdict} with {check.attrs['limit_engine']} {where}. The RMS gap is {gap:.2g}, "
        f"against {STANDARD_ERRORS} standard errors of {stderr:.2g} plus {allowance:.2g} for "
        "Euler's bias."
    )


def _cells(result: xr.Dataset) -> str:
    return f"{result.sizes['x']}x{result.sizes['y']} cells"


def _labelled(paragraphs: dict[str, str]) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"{label:<9}", subsequent_indent=" " * 9)
        for label, text in paragraphs.items()
    )
