"""Axes to draw on, and step graphons as images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.image import AxesImage, PcolorImage

from graphon_mv.checks import Array
from graphon_mv.graphons.step import StepGraphon

#: For ``imshow``. Where a pixel covers many entries it shows their mean, not that of their colours.
SMOOTH: dict[str, Any] = {
    "origin": "lower",
    "interpolation": "antialiased",
    "interpolation_stage": "data",
}


def axes(
    ax: Any, count: int, size: tuple[float, float], *, stacked: bool = False, rows: int = 1
) -> Array:
    """``count`` axes in a flat array: the given ones, or those of a new figure, in inches."""
    if ax is None:
        from matplotlib import pyplot  # Only here, so that drawing on given axes needs no backend.

        shape = (count, 1) if stacked else (rows, count // rows)
        ax = pyplot.subplots(*shape, figsize=size, layout="compressed")[1]
    given = np.ravel(np.array(ax, dtype=object))
    if len(given) != count or not all(isinstance(each, Axes) for each in given):
        wanted = "one matplotlib Axes" if count == 1 else f"{count} matplotlib Axes"
        raise ValueError(
            f"ax must be {wanted}, got {len(given)} of type {type(ax).__name__}. "
            f"Make them with plt.subplots(1, {count}), or leave ax out."
        )
    return given


def square_axes(ax: Any, count: int, colorbars: int = 1) -> Array:
    """`axes`, sized for a row of kernels."""
    side = 2.8 if count == 1 else 2.0
    return axes(ax, count, ((side + 0.15) * count + 0.7 * colorbars + 0.6, side + 0.75))


def draw_kernel(ax: Axes, kernel: StepGraphon, norm: Normalize, cmap: Colormap | str) -> AxesImage:
    """Fill the unit square with ``kernel``, with the origin at the lower left."""
    style: dict[str, Any] = {"norm": norm, "cmap": cmap, "extent": (0, 1, 0, 1)}
    if kernel.has_equal_blocks:
        image = ax.imshow(kernel.values, **SMOOTH, **style)
    else:
        image = PcolorImage(ax, kernel.edges, kernel.edges, kernel.values, **style)
        ax.add_image(image)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return image


def label_row(row: Sequence[Axes] | Array, titles: Sequence[str]) -> None:
    """Titles and ticks for kernels side by side, which share the first one's y labels."""
    for ax, title in zip(row, titles, strict=True):
        ax.set(title=title, xlabel="$x$")
        ax.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        ax.set_yticks([0, 0.5, 1], ["0", "0.5", "1"])
        ax.tick_params(labelleft=ax is row[0])
        ax.grid(False)
    row[0].set_ylabel("$y$")


def add_colorbar(ax: Axes, image: AxesImage) -> None:
    """A bar as tall as the square, on its right."""
    ax.figure.colorbar(image, cax=ax.inset_axes((1.05, 0, 0.05, 1)))
