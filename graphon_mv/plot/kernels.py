"""Kernels as images: one, a row, a difference, and a film."""

from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.image import AxesImage

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.step import StepGraphon, difference
from graphon_mv.plot.canvas import add_colorbar, draw_kernel, label_row, square_axes
from graphon_mv.plot.frames import Frames, colour_scale, frames_of

_STRIP_PANELS = 5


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
    return _row(frames, [frames.index(time)], vmin, vmax, cmap, colorbar, ax)[0]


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
) -> Array:
    kernels = [frames[index] for index in indices]
    norm = colour_scale(frames.limits(indices), vmin, vmax)
    cmap = frames.colours(norm, cmap)
    row = square_axes(ax, len(indices), colorbars=int(colorbar))
    images = [
        draw_kernel(panel, each, norm, cmap) for panel, each in zip(row, kernels, strict=True)
    ]
    label_row(row, [frames.title(index) for index in indices])
    if colorbar:
        add_colorbar(row[-1], images[-1])
    return row
