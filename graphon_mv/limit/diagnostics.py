"""The free energy of a limit, and the forces on its Γ."""

from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.graphons.tables import own_cells
from graphon_mv.limit.equilibrium.stationary import constant_diffusion
from graphon_mv.limit.fingerprint import differing_part
from graphon_mv.problem import Problem, require_problem
from graphon_mv.tensors import plain_torch

#: A density is not resolved if ``density_error`` is over this many tolerances, or over
#: ``_ROUGHEST``. The tolerance is for Γ, and a density's values at the walls converge more slowly,
#: so a smaller factor would refuse ordinary results and a larger one pass rougher ones.
_SLACK, _ROUGHEST = 1000, 0.03


@plain_torch()
def free_energy(problem: Problem, result: xr.Dataset) -> xr.DataArray:
    """R + (σ²/2)·E log p(X), where p is the density of X given (x, y). It never rises in time.

    Parameters
    ----------
    problem : Problem
        Its ``sigma`` must be a positive number.
    result : xarray.Dataset
        From `solve_fokker_planck` or `stationary` for that problem, or one such run of a `sweep`.

    Returns
    -------
    xarray.DataArray
        Over the times of ``result``, if it has any. It is +∞ at t = 0, where the law is atoms.
    """
    diffusion = constant_diffusion(require_problem(problem), "free_energy")
    result = own_cells(result)
    _require(problem, result, "free_energy", ("log_density", "objective"))
    widths = result["width"].to_numpy()
    areas = xr.DataArray(np.outer(widths, widths), dims=("x", "y"))
    negentropy = (areas * result["log_density"]).sum(("x", "y"), skipna=False)
    energy = (result["objective"] + diffusion * negentropy).rename("free_energy")
    energy.attrs = {"long_name": "free energy"}
    return energy


@plain_torch()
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
    result, terms = own_cells(result), ("drift", "wall_lo", "wall_hi")
    _require(require_problem(problem), result, "velocity", terms)
    forces = result[list(terms)].copy(deep=True)
    with np.errstate(invalid="ignore"):  # Atoms on both walls give ∞ - ∞.
        total = forces["drift"] + forces["wall_lo"] - forces["wall_hi"]
    forces["total"] = total.dims, total.to_numpy(), {"long_name": "dΓ/dt"}
    return forces


def _require(problem: Problem, result: Any, user: str, variables: tuple[str, ...]) -> None:
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must be a whole xarray.Dataset, got {type(result).__name__}.")
    if any(name not in result for name in variables) or _setting(result, "fingerprint") is None:
        raise ValueError(
            f"{user} needs the density of X, which this result from "
            f"{_setting(result, 'engine') or 'elsewhere'} does not carry. "
            "Pass a whole result of solve_fokker_planck or stationary."
        )
    if np.ndim(_setting(result, "fingerprint")) > 1 or result["width"].ndim > 1:
        raise ValueError("result holds runs of several problems. Select the one of this problem.")
    is_square = result["x"].ndim == 1 and np.array_equal(result["x"], result["y"])
    if not is_square or not np.isclose(result["width"].to_numpy().sum(), 1, rtol=1e-9):
        raise ValueError(
            f"result is a slice in x or y. Call {user} first, and slice what it gives."
        )
    _require_same_problem(problem, result)
    if "density_error" in result:
        share = np.min(_setting(result, "tolerance")) / problem.width
        _require_resolved(result, user, min(_SLACK * share, _ROUGHEST))


def _setting(result: xr.Dataset, name: str) -> Any:
    """An attribute of a run, or None. In a sweep, one that the runs do not share is a variable."""
    for key in f"run_{name}", name:
        if key in result.attrs:
            return result.attrs[key]
        if key in result.variables:
            return result[key].to_numpy()
    return None


def _require_same_problem(problem: Problem, result: xr.Dataset) -> None:
    box, stored = _setting(result, "box"), _setting(result, "fingerprint")
    with_sigma = str(_setting(result, "engine")) != "gradient_flow"  # A flow ignores the noise.
    if part := differing_part(
        problem, result["width"].to_numpy(), box, stored, with_sigma=with_sigma
    ):
        was = f", {result.attrs[part]}," if part in result.attrs else ""
        raise ValueError(
            f"result belongs to another problem: its {part}{was} is not that of {problem}. "
            "Pass the problem that it was computed from."
        )


def _require_resolved(result: xr.Dataset, user: str, limit: float) -> None:
    errors, times = map(np.ravel, xr.broadcast(result["density_error"], result["time"]))
    unresolved = ~(errors <= limit)
    if unresolved.any():
        raise ValueError(
            f"{user} needs the density of X, which is too sharp to be resolved at "
            f"t = {times[unresolved][-1]:g}, though Γ is. Drop that time and earlier ones from "
            "result, or solve again with density=True."
        )
