"""``torchsde.sdeint`` with reflecting walls."""

from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv import checks
from graphon_mv.checks import Seed
from graphon_mv.native.twins import job_of
from graphon_mv.progress import progress
from graphon_mv.reflected_sde.euler import ReflectedEuler
from graphon_mv.reflected_sde.fused import FusedEuler
from graphon_mv.reflected_sde.torchsde_protocol import Coefficients, refuse_other_options
from graphon_mv.reflected_sde.walls import Box
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import steps_between
from graphon_mv.stepping.noise.brownian import Increments
from graphon_mv.stepping.walls import WALL_RULES


def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Any,
    *,
    box: Any,
    scheme: str = "bridge",
    bm: Any = None,
    method: str | None = None,
    dt: float = 1e-3,
    names: Mapping[str, str] | None = None,
    local_times: bool = False,
    rng: Seed = None,
    **options: Any,
) -> Any:
    """Integrate dY = f(t, Y) dt + g(t, Y) dB + dL⁻ - dL⁺ in a box, by Euler's method.

    The call and the result are those of ``torchsde.sdeint``. Autograd follows the result back to
    ``y0`` and to the parameters of ``sde``.

    Parameters
    ----------
    sde
        An object with ``noise_type = "diagonal"``, ``sde_type = "ito"``, and the methods
        ``f(t, y)`` and ``g(t, y)``, or ``f_and_g(t, y)``. They see only values in the box,
        and ``g`` is also called on and beside the walls.
    y0 : tensor of shape (batch, d)
        The state at ``ts[0]``. Its dtype and device are those of the run.
    ts : increasing sequence
        When to save. The run steps onto each of them.
    box : (lo, hi)
        Each is a number or has one entry for each coordinate. ``inf`` or None means no wall.
    scheme : {"bridge", "mirror", "projection"}
    bm : torchsde Brownian object in the shape of ``y0``, optional
    method : {"euler"}, optional
    dt : float
        The longest step. The bridge rule splits one that could feel both walls.
    names : dict, optional
        Other methods to use as ``"drift"``, ``"diffusion"`` or ``"drift_and_diffusion"``.
    local_times : bool
        Also return L⁻ and L⁺.
    rng : int or numpy.random.Generator, optional
        Seeds the noise. With ``bm`` it seeds only the bridge's extremes within each step.
    **options
        torchsde's other options, which are refused unless they are switched off.

    Returns
    -------
    tensor of shape (len(ts), batch, d)
        Or, with ``local_times``, a tuple of three such tensors: Y, L⁻ and L⁺.
    """
    refuse_other_options(method, options)
    start = _state(y0)
    coefficients = Coefficients(sde, names, start)
    times, longest = _times(ts, dt), checks.positive("dt", dt)
    steps = [steps_between(a, b, longest) for a, b in pairwise(times)]
    checks.require_memory(
        (len(times) * (3 if local_times else 1) + 16) * start.nbytes * start.is_cpu,
        f"Saving {len(times):,} times of a state of shape {tuple(start.shape)}",
        "Save fewer times, or lower the batch.",
    )
    devices.keep_freed_memory(start)
    state = (FusedEuler if devices.has_loops(start.device) else ReflectedEuler)(
        coefficients,
        Box(box, WALL_RULES[checks.choice("scheme", scheme, WALL_RULES)], start),
        start,
        times[0],
        increments=None if bm is None else Increments(bm, start, times[0], times[-1]),
        rng=np.random.default_rng(checks.seed_from(rng)),
        longest_step=max(np.diff(times) / steps, default=0),
        local_times=bool(local_times),
    )
    time_dtype = torch.promote_types(ts.dtype, start.dtype) if torch.is_tensor(ts) else start.dtype
    clock, in_all = _clock(times, steps, time_dtype, start.device), sum(steps)
    paths = [_Path(start, len(times)) for _ in range(3 if local_times else 1)]
    with progress("sdeint", in_all) as bar, job_of(in_all):
        for count in 0, *steps:
            for now, end in islice(clock, count):
                state.step(now, end)
                bar.update()
            for path, values in zip(paths, (state.y, *state.local_times), strict=True):
                path.append(values)
    return tuple(path.stacked() for path in paths) if local_times else paths[0].stacked()


def _clock(
    times: list[float], steps: list[int], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Tensor, float]]:
    """The start of each step as a tensor, and its end. Tensors are cheaper many at a time."""
    ends = (
        b if k == count else a + (b - a) * k / count
        for (a, b), count in zip(pairwise(times), steps, strict=True)
        for k in range(1, count + 1)
    )
    start = times[0]
    while some := list(islice(ends, 256)):
        starts = torch.tensor([start, *some[:-1]], dtype=dtype, device=device)
        yield from zip(starts.unbind(), some, strict=True)
        start = some[-1]


class _Path:
    """Saved values, written straight into the result until autograd records them.

    From then on they are stacked at the end, since each write would cost a copy of the whole result
    in the backward pass.
    """

    def __init__(self, like: Tensor, times: int) -> None:
        self._out, self._written = like.new_empty((times, *like.shape)), 0
        self._recorded: list[Tensor] = []

    def append(self, values: Tensor) -> None:
        if values.requires_grad or self._recorded:
            self._recorded.append(values.to(self._out.dtype, copy=True))
        else:
            self._out[self._written] = values
            self._written += 1

    def stacked(self) -> Tensor:
        if not self._recorded:
            return self._out
        return torch.stack([*self._out[: self._written], *self._recorded])


def _state(y0: Any) -> Tensor:
    if not isinstance(y0, Tensor):
        y0 = torch.from_numpy(checks.real_array("y0", y0))
    elif not y0.is_floating_point() and not y0.is_complex():
        y0 = y0.to(torch.get_default_dtype())
    if y0.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"y0 must be float32 or float64, got {y0.dtype}. Convert it first.")
    if not y0.ndim or not y0.numel():
        raise ValueError(f"y0 must have shape (batch, d) and an entry, got {tuple(y0.shape)}.")
    return y0


def _times(ts: Any, dt: Any) -> list[float]:
    if any(isinstance(given, Tensor) and given.requires_grad for given in (ts, dt)):
        raise ValueError("ts or dt requires grad, but the clock is a constant. Detach it.")
    times = checks.real_array("ts", ts, decimal=True)
    if times.ndim != 1 or not times.size:
        raise ValueError(
            f"ts must be a flat sequence that opens with the time of y0, such as [0, 1], "
            f"got {checks.brief(ts)}."
        )
    if not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise ValueError(
            f"ts must be finite and increase, got {checks.brief(ts)}. Sort them and drop repeats."
        )
    return times.tolist()
