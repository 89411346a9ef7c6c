"""Kernels as images: one, a row, a difference, and a film."""

from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.image import AxesImage
from scipy.optimize import isotonic_regression

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.step import StepGraphon, difference
from graphon_mv.plot.canvas import add_colorbar, draw_kernel, label_row, square_axes
from graphon_mv.plot.frames import Frames, colour_scale, frames_of

_STRIP_PANELS = 5
#: The thinnest block that is easy to see, and the least contrast, as shares of the axis and scale.
_VISIBLE, _CONTRAST = 0.03, 0.05


def kernel(
    graphon: Any,
    *,
    time: float | None = None,
    replica: int | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: Colormap | str | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """W(x, y) on the unit square, with each block to scale.

    Among up to 32 blocks, one that stands out but is too thin to see is widened, and the axis
    says so.

    Parameters
    ----------
    graphon
        A graphon in any form, a result, one of its variables, or a pair ``(times, kernels)``.
    time, replica : optional
        By default the last time and the first replica.
    vmin, vmax : float, optional
        The ends of the colour scale. By default a result's box, or [0, 1] for a graphon that
        fits it, or else the range of the values, centred on 0 if they have both signs.
    cmap : optional
        By default viridis, or blue to red for such signed values.
    """
    frames = frames_of(graphon, "graphon", replica)
    return _row(frames, [frames.index(time)], vmin, vmax, cmap, colorbar, ax, widen=True)[0]


def strip(
    result: Any,
    *,
    times: Any = None,
    replica: int | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: Colormap | str | None = None,
    colorbar: bool = True,
    ax: Any = None,
) -> Array:
    """W(t) at several saved times, side by side on one colour scale.

    By default there is a panel for each of the axes in ``ax``, or else up to five, spread over
    the saved times from the first to the last. The other arguments are those of `kernel`.
    """
    frames = _over_time(result, replica)
    if times is None:
        count = min(len(frames), _STRIP_PANELS if ax is None else np.size(ax))
        indices = np.linspace(len(frames) - 1, 0, count).round().astype(int)[::-1].tolist()
    else:
        wanted = checks.real_array("times", times, decimal=True).ravel()
        indices = [frames.index(time, "times") for time in wanted]
    if not indices:
        raise ValueError("times and ax must not be empty. Leave them out to have them chosen.")
    return _row(frames, indices, vmin, vmax, cmap, colorbar, ax)


def comparison(
    limit: Any,
    run: Any,
    *,
    time: float | None = None,
    replica: int | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: Colormap | str | None = None,
    ax: Any = None,
) -> Array:
    """Γ, W⁽ⁿ⁾ and W⁽ⁿ⁾ - Γ on three axes, by default at the last time that both saved.

    The difference is exact on the common refinement of the two grids, with the vertices in their
    order. ``replica`` picks from ``run``. The other arguments are those of `kernel`.
    """
    left, right = frames_of(limit, "limit", None), frames_of(run, "run", replica)
    i, j = left.matched(right, time)
    ends = [*left.limits([i]), *right.limits([j])]
    norm = colour_scale((min(ends), max(ends)), vmin, vmax)
    first, second, cmap = left[i], right[j], left.colours(norm, cmap)
    gap = StepGraphon(*difference(second, first))
    reach = float(np.abs(gap.values).max()) or 1

    row = square_axes(ax, 3, colorbars=2)
    draw_kernel(row[0], first, norm, cmap)
    add_colorbar(row[1], draw_kernel(row[1], second, norm, cmap))
    add_colorbar(row[2], draw_kernel(row[2], gap, Normalize(-reach, reach), "RdBu_r"))
    label_row(row, [left.title(i) or "limit", right.title(j) or "run", "difference"])
    return row


def animation(
    result: Any,
    *,
    replica: int | None = None,
    fps: float = 10,
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: Colormap | str | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> FuncAnimation:
    """W(t) with one frame for each saved time, on a fixed colour scale.

    Keep it with ``.save("film.gif")``, or show it in a notebook through ``.to_jshtml()``.
    The other arguments are those of `kernel`.
    """
    frames, interval = _over_time(result, replica), 1000 / checks.positive("fps", fps)
    norm = colour_scale(frames.limits(range(len(frames))), vmin, vmax)
    (panel,) = _row(frames, [0], norm.vmin, norm.vmax, cmap, colorbar, ax)
    shown = [panel.images[-1]]

    def show(index: int) -> list[AxesImage]:
        shown.pop().remove()  # A new image, since the blocks may differ between frames.
        shown.append(draw_kernel(panel, frames[index], norm, frames.colours(norm, cmap)))
        panel.set_title(frames.title(index))
        return shown

    return FuncAnimation(panel.figure.figure, show, len(frames), interval=interval)


def _over_time(result: Any, replica: int | None) -> Frames:
    frames = frames_of(result, "result", replica)
    if frames.trajectory.times is None:
        raise ValueError("result has no times. Pass (times, kernels), or draw it with kernel().")
    return frames


def _row(
    frames: Frames,
    indices: list[int],
    vmin: float | None,
    vmax: float | None,
    cmap: Colormap | str | None,
    colorbar: bool,
    ax: Any,
    widen: bool = False,
) -> Array:
    kernels = [frames[index] for index in indices]
    norm = colour_scale(frames.limits(indices), vmin, vmax)
    cmap = frames.colours(norm, cmap)
    row = square_axes(ax, len(indices), colorbars=int(colorbar))
    note = ""
    if widen:
        kernels[0], note = _widened(kernels[0], norm)
    images = [
        draw_kernel(panel, each, norm, cmap) for panel, each in zip(row, kernels, strict=True)
    ]
    label_row(row, [frames.title(index) for index in indices])
    row[0].set_xlabel(row[0].get_xlabel() + note)
    if colorbar:
        add_colorbar(row[-1], images[-1])
    return row


def _widened(kernel: StepGraphon, norm: Normalize) -> tuple[StepGraphon, str]:
    """The kernel with room for its thin blocks, taken from their neighbours; and a note of it."""
    if kernel.size > 32:
        return kernel, ""
    jumps = np.abs(np.diff(np.asarray(norm(kernel.values)), axis=0)).max(1, initial=0) > _CONTRAST
    is_thin = (kernel.widths < _VISIBLE) & np.append(jumps, True) & np.append(True, jumps)
    if not is_thin.any():
        return kernel, ""
    # The boundaries move as little as they can, and no block ends up thinner than `least`.
    least = np.where(is_thin, _VISIBLE, kernel.widths.clip(max=_VISIBLE))
    reserved = np.append(0, least.cumsum())
    spare = isotonic_regression((kernel.edges - reserved)[1:-1]).x.clip(0, 1 - reserved[-1])
    widths = least + np.diff(spare, prepend=0, append=1 - reserved[-1])
    ends = dict.fromkeys(f"{width:.2g}" for width in np.quantile(kernel.widths[is_thin], [0, 1]))
    return StepGraphon(kernel.values, widths), f"  (width {' to '.join(ends)} enlarged)"
