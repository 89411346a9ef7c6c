"""``graphon-mv figures``: the poster's two Turán figures, from real runs."""

import textwrap
from argparse import Namespace
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure

from graphon_mv import plot
from graphon_mv.cli.output import PAPER, Outcome
from graphon_mv.cli.problems import turan
from graphon_mv.finite.pnsgd import pnsgd
from graphon_mv.graphons.families import complete_multipartite
from graphon_mv.limit.calls.engines import solve_fokker_planck
from graphon_mv.metrics.distances import cut_distance
from graphon_mv.objectives.motifs.named import edge, triangle

# Printed on the poster.
DESCENT_ITERATIONS = 66_000
NOISY_SIZE, NOISY_ITERATIONS = 256, 2_500_000
# Fitted to its images.
DESCENT_STEP = 1e-4
DESCENT_LABELS = 0.211, 0.241, 0.244, 0.272, 0.279, 0.450, 0.949
SIGMA = 0.23
# Chosen by us.
NOISY_STEP, BATCH = 1e-4, 1
SHORT_ITERATIONS = 300_000
LIMIT_RESOLUTION = 64

_SAVED_TIMES = 11


class Panel(NamedTuple):
    """A kernel, with its title for the figure and its name for the table."""

    kernel: xr.DataArray
    title: str
    name: str


def figures(options: Namespace) -> Outcome:
    """Run gradient descent, noisy SGD and its limit, and draw each start beside its end."""
    iterations = NOISY_ITERATIONS if options.full else SHORT_ITERATIONS
    times = np.linspace(0, DESCENT_ITERATIONS * DESCENT_STEP, _SAVED_TIMES)
    descent = pnsgd(turan(0), times, step=DESCENT_STEP, labels=DESCENT_LABELS, rng=options.seed)
    problem, times = turan(SIGMA), np.linspace(0, iterations * NOISY_STEP, _SAVED_TIMES)
    limit = solve_fokker_planck(problem, times, resolution=LIMIT_RESOLUTION, tolerance=1e-3)
    noisy = pnsgd(
        problem,
        times,
        n=NOISY_SIZE,
        step=NOISY_STEP,
        batch=BATCH,
        dtype=torch.float32,
        rng=options.seed,
    )

    gamma = Panel(limit["gamma"][-1], rf"$\Gamma({times[-1]:g})$", f"limit, t = {times[-1]:g}")
    rows = {
        "descent": [_iterate(descent, 0), _iterate(descent, -1)],
        "noisy_sgd": [_iterate(noisy, 0), _iterate(noisy, -1), gamma],
    }
    captions = {
        "descent": _descent_caption(),
        "noisy_sgd": _noisy_caption(iterations, options.seed),
    }
    table = _table([rows["descent"][1], *rows["noisy_sgd"][1:]])
    paragraphs = [textwrap.fill(f"{stem}.png: {text}", 100) for stem, text in captions.items()]
    return Outcome(
        "\n\n".join([table, *paragraphs]),
        {"descent": descent, "noisy_sgd": noisy, "noisy_sgd_limit": limit},
        {stem: _figure(row, captions[stem]) for stem, row in rows.items()},
    )


def _iterate(run: xr.Dataset, index: int) -> Panel:
    n, k = run.sizes["x"], int(run["iteration"][index])
    title = f"$W^{{({n})}}_{{{k:,}}}$".replace(",", "{,}")
    return Panel(run["weights"][index], title, f"n = {n}, iteration {k:,}")


def _descent_caption() -> str:
    return (
        "Projected gradient descent on the triangle density minus the edge density. "
        f"Printed on the poster: n = {len(DESCENT_LABELS)} and {DESCENT_ITERATIONS:,} iterations. "
        f"Fitted to its images: the box [0, 1], the start, the step {DESCENT_STEP:g}, and the "
        f"labels {', '.join(f'{label:.3f}' for label in DESCENT_LABELS)}."
    )


def _noisy_caption(iterations: int, seed: int) -> str:
    cut_short = f", stopping after {iterations:,} iterations" * (iterations < NOISY_ITERATIONS)
    return (
        "Projected noisy SGD on the triangle density minus the edge density, beside its limit. "
        f"Printed on the poster: n = {NOISY_SIZE} and {NOISY_ITERATIONS:,} iterations. "
        f"Fitted to its images: the box [0, 1], the start, grid labels and sigma = {SIGMA}. "
        f"Chosen by us: the step {NOISY_STEP:g}, a batch of {BATCH}, Gaussian noise, seed {seed}"
        f"{cut_short}, and {LIMIT_RESOLUTION} cells a side for the limit."
    )


def _table(panels: list[Panel]) -> str:
    lines = [f"{'':<30}{'edge':>8}{'triangle':>10}   cut distance to balanced bipartite"]
    bipartite = complete_multipartite(2)
    for kernel, _, name in [*panels, (bipartite, "", "balanced bipartite")]:
        densities = f"{float(edge()(kernel)):>8.4f}{float(triangle()(kernel)):>10.4f}"
        distance = cut_distance(kernel, bipartite)
        lines.append(f"{name:<30}{densities}   {distance.lower:.4f} to {distance.upper:.4f}")
    return "\n".join(lines)


def _figure(panels: list[Panel], caption: str) -> Figure:
    width = 2.05 * len(panels) + 0.85
    with mpl.rc_context(PAPER):
        figure = Figure(figsize=(width, 3.0), layout="constrained")
        row = figure.subplots(1, len(panels))
        for ax, panel in zip(row, panels, strict=True):
            plot.kernel(panel.kernel, vmin=0, vmax=1, colorbar=ax is row[-1], ax=ax)
            ax.set_title(panel.title, fontsize=11)
        for ax in row[1:]:
            ax.set(ylabel="", yticklabels=[])
        text = textwrap.fill(caption.replace("sigma", "σ"), int(19 * width))
        figure.supxlabel(text, fontsize=6.5, x=0.02, ha="left", multialignment="left")
    return figure
