"""The free energy of a limit, and the forces on its Γ."""

from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.graphons.cells import Cells
from graphon_mv.limit.equilibrium.stationary import constant_diffusion
from graphon_mv.limit.fingerprint import fingerprint
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.problem import Problem, require_problem
from graphon_mv.results.provenance import provenance

#: A density whose two runs differ by more than this many tolerances is not resolved.
_SLACK = 1000


def free_energy(problem: Problem, result: xr.Dataset) -> xr.DataArray:
    """R + (σ²/2)·E log p(X), where p is the density of X given (x, y). It never rises in time.

    Parameters
    ----------
    problem : Problem
        Its ``sigma`` must be a positive number.
    result : xarray.Dataset
        From `solve_fokker_planck` or `stationary` for that problem.

    Returns
    -------
    xarray.DataArray
        Over the times of ``result``, if it has any. It is +∞ at t = 0, where the law is atoms.
    """
    diffusion = constant_diffusion(require_problem(problem), "free_energy")
    _require(problem, result, "free_energy", ("log_density", "objective"))
    widths = result["width"].to_numpy()
    areas = xr.DataArray(np.outer(widths, widths), dims=("x", "y"))
    negentropy = (areas * result["log_density"]).sum(("x", "y"), skipna=False)
    energy = (result["objective"] + diffusion * negentropy).rename("free_energy")
    energy.attrs = {"long_name": "free energy"}
    return energy


def velocity(problem: Problem, result: xr.Dataset) -> xr.Dataset:
    """dΓ/dt = -DR + (σ²/2)·p(lo) - (σ²/2)·p(hi), term by term.

    Parameters
    ----------
    problem : Problem
    result : xarray.Dataset
        From `solve_fokker_planck`, `stationary` or `gradient_flow` for that problem.

    Returns
    -------
    xarray.Dataset
        ``total = drift + wall_lo - wall_hi``, over the dimensions of ``result.gamma``. The wall
        terms are the rates of the local times, so neither is negative. At t = 0 noise makes one
        infinite under an atom, and NaN for a start that is known only through quadrature.
    """
    terms = "drift", "wall_lo", "wall_hi"
    _require(require_problem(problem), result, "velocity", terms)
    forces = result[list(terms)].copy(deep=True)
    with np.errstate(invalid="ignore"):  # Atoms on both walls give ∞ - ∞.
        total = forces["drift"] + forces["wall_lo"] - forces["wall_hi"]
    forces["total"] = total.dims, total.to_numpy(), {"long_name": "dΓ/dt"}
    return forces


def _require(problem: Problem, result: Any, user: str, variables: tuple[str, ...]) -> None:
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must be a whole xarray.Dataset, got {type(result).__name__}.")
    missing = [name for name in variables if name not in result]
    if missing or "fingerprint" not in result.attrs:
        source = result.attrs.get("engine", "elsewhere")
        raise ValueError(
            f"{user} needs the density of X, which this result from {source} does not carry. "
            "Pass a whole result of solve_fokker_planck or stationary."
        )
    if any(result.sizes.get(axis) != result.attrs["resolution"] for axis in "xy"):
        raise ValueError(
            f"result is a slice in x or y. Call {user} first, and slice what it gives."
        )
    _require_same_problem(problem, result)
    if "density_error" in result:
        share = result.attrs["tolerance"] / problem.width
        _require_resolved(result, user, min(_SLACK * share, 0.03))


def _require_same_problem(problem: Problem, result: xr.Dataset) -> None:
    expected = provenance("", problem)
    names = ["objective", "box"] + ["sigma"] * (result.attrs["engine"] != "gradient_flow")
    different = [name for name in names if not np.array_equal(expected[name], result.attrs[name])]
    if not different:
        stored = result.attrs["fingerprint"]
        marks = fingerprint(MeanField(problem, Cells(result["width"].to_numpy())), stored[0])
        if not np.allclose(marks[:3], stored[:3], rtol=1e-9, atol=0, equal_nan=True):
            different = ["objective"]
        elif "sigma" in names and not np.allclose(marks, stored, rtol=1e-9, atol=0, equal_nan=True):
            different = ["sigma"]
    if different:
        name = different[0]
        raise ValueError(
            f"result belongs to another problem: its {name}, {result.attrs[name]}, is not the "
            f"problem's {expected[name]}. Pass the problem that it was computed from."
        )


def _require_resolved(result: xr.Dataset, user: str, limit: float) -> None:
    times, errors = np.ravel(result["time"]), np.ravel(result["density_error"])
    unresolved = ~(errors <= limit)
    if unresolved.any():
        raise ValueError(
            f"{user} needs the density of X, which is too sharp to be resolved at "
            f"t = {times[unresolved][-1]:g}, though Γ is. Drop that time and earlier ones from "
            "result, or solve again with density=True."
        )
