"""Picking kernels out of results, with their titles and their colour scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import Colormap, Normalize

from graphon_mv import checks
from graphon_mv.checks import ROUNDING, Array
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.results.trajectories import (
    Trajectory,
    as_trajectory,
    listed,
    saved_index,
    shared_times,
)


@dataclass(frozen=True)
class Frames:
    """One replica of a trajectory. ``variable`` and ``box`` are known if it is from a result."""

    trajectory: Trajectory
    replica: int
    variable: str | None
    box: Array | None
    #: Whether it is from `gradient_flow`, whose ``gamma`` is not the noisy problem's Γ.
    is_flow: bool = False

    def __len__(self) -> int:
        return len(self.trajectory.kernels[0])

    def __getitem__(self, index: int) -> StepGraphon:
        return self.trajectory.kernel(self.replica, int(index))

    def index(self, time: Any, name: str = "time") -> int:
        """The frame at ``time``, up to rounding; for None, the last."""
        if time is None:
            return len(self) - 1
        times, owner = self.trajectory.times, self.trajectory.name
        if times is None:
            raise ValueError(f"{owner} has no times, so {name}={time} picks none. Leave it out.")
        return saved_index(times, time, name, owner)

    def matched(self, other: "Frames", time: Any) -> tuple[int, int]:
        """The frame of each at ``time``, or at the last shared time."""
        if time is None:
            _, mine, theirs = shared_times(self.trajectory, other.trajectory)
            return mine[-1], theirs[-1]
        at_rest = self.trajectory.times is None
        return 0 if at_rest else self.index(time), other.index(time)

    def title(self, index: int) -> str:
        """The symbol and the time, as far as they are known."""
        parts = [] if self.variable is None else [self.variable]
        if self.variable == "gamma":
            parts = ["gradient flow" if self.is_flow else r"$\Gamma$"]
        elif self.variable == "weights":
            parts = [f"$W^{{({len(self.trajectory.kernels[0][0])})}}$"]
        if self.trajectory.times is not None:
            parts.append(f"$t$ = {self.trajectory.times[index]:.4g}")
        return ",  ".join(parts)

    def colours(self, norm: Normalize, cmap: Colormap | str | None) -> Colormap | str:
        """``cmap``, or by default a diverging map for signed values on a scale centred on 0."""
        centred = self.box is None and norm.vmax is not None and norm.vmin == -norm.vmax
        return cmap if cmap is not None else "RdBu_r" if centred else "viridis"

    def limits(self, indices: Iterable[int]) -> tuple[float, float]:
        """A result's box; else [0, 1] for a graphon that fits it; else the range of the values.

        A range that has both signs is centred on 0.
        """
        if self.box is not None:
            return self.box[0], self.box[1]
        ranges = np.array(
            [(k.values.min(), k.values.max()) for k in map(self.__getitem__, indices)]
        )
        lo, hi = ranges.min(), ranges.max()
        if min(-lo, hi) > ROUNDING * (hi - lo):
            return -max(-lo, hi), max(-lo, hi)
        is_graphon = self.variable in (None, "gamma", "weights")
        return (0, 1) if is_graphon and lo > -ROUNDING and hi < 1 + ROUNDING else (lo, hi)


def frames_of(data: Any, name: str, replica: int | None) -> Frames:
    """Read anything that `compare` takes. ``replica`` is a label, and by default the first."""
    trajectory = as_trajectory(data, name)
    labels = [0] if trajectory.replicas is None else trajectory.replicas.tolist()
    if replica is not None and replica not in labels:
        raise ValueError(f"replica must be one of {name}'s, {listed(labels)}, got {replica!r}.")
    variable, box = None, None
    if isinstance(data, xr.Dataset):
        variable, box = "gamma" if "gamma" in data else "weights", data.attrs.get("box")
    elif isinstance(data, xr.DataArray) and data.name is not None:
        variable = str(data.name)
    is_flow = isinstance(data, xr.Dataset) and data.attrs.get("engine") == "gradient_flow"
    return Frames(
        trajectory, labels.index(replica) if replica is not None else 0, variable, box, is_flow
    )


def colour_scale(limits: tuple[float, float], vmin: float | None, vmax: float | None) -> Normalize:
    """From ``vmin`` to ``vmax``, each of which defaults to one of the ``limits``."""
    lo = limits[0] if vmin is None else checks.number("vmin", vmin)
    hi = limits[1] if vmax is None else checks.number("vmax", vmax)
    if lo == hi and vmin is None and vmax is None:  # A constant is drawn against 0.
        lo, hi = min(lo, 0), max(hi, 0) if hi else 1
    if lo >= hi:
        raise ValueError(f"vmin must be below vmax, got {lo:g} and {hi:g}.")
    return Normalize(lo, hi)


def require_variable(result: Any, name: str, variable: str, remedy: str) -> xr.Dataset:
    """Refuse anything but a result that holds ``variable``."""
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"{name} must be a whole result, got {type(result).__name__}. {remedy}")
    if variable not in result:
        raise ValueError(f"{name} has no {variable!r} to draw. {remedy}")
    return result
