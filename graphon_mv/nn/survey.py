"""Rough runs beside the limit, which tell how far it is from a prediction for real networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.limit.solution import Solution
from graphon_mv.nn.deterministic import solve_once
from graphon_mv.nn.engines import Solver, tensors_of
from graphon_mv.nn.mean_field import NetworkField
from graphon_mv.nn.network import Axes, Start
from graphon_mv.nn.probe import has_kinks
from graphon_mv.nn.results import Observers

#: The tolerance of these runs. Their errors mostly cancel, since each is compared with another.
_ROUGH, _WITH_KINKS = 4e-4, 1e-2
#: Seconds of work for Fokker-Planck before the noise-free flow stands in, on 2,000 entries and
#: 1,000 rows: if some noise is faint, and otherwise.
_IF_FAINT, _IF_STRONG = 1.0, 30.0
#: Noise is faint if over the whole run it spreads an entry by less than this share of its box.
_FAINT = 0.1
#: Twins differ as much as the neurons of a real network of this width do.
TWIN_WIDTH = 256
#: From this many labels in every layer on, half as many still show the same dynamics. The runs
#: that would have twice the widths, and be most of the work, then begin from that half.
_MANY_LABELS = 128


@dataclass(frozen=True)
class Twins:
    """What becomes of small differences between neurons of one label, at each saved time."""

    #: The RMS distance of their parameters from their mean, in `NetworkField.units`.
    distance: Array
    #: How far they move the loss.
    gap: Array


class Survey:
    """A rough run of the limit, and the others that are compared with it.

    ``labels`` and ``seed`` are those of ``start``.
    """

    def __init__(self, solver: Solver, start: Start, labels: str, seed: int) -> None:
        self._labels, self._seed, self._has_many = labels, seed, has_many(start.widths, labels)
        self._solver, self._start, self.has_kinks = solver, start, has_kinks(start.network)
        self._tolerance = _WITH_KINKS if self.has_kinks else _ROUGH
        #: Whether the runs leave out the noise, which is too small for Fokker-Planck to be quick.
        self.is_quiet = False
        entries = sum(each.start.numel() for each in start.trained.values())
        scale = max(1, entries / 2000) * max(1, start.network.rows / 1000)
        is_faint = any(
            0 < kernel.sigma * math.sqrt(solver.times[-1]) < _FAINT * np.ptp(kernel.box)
            for kernel in start.edges.values()
        )
        seconds = (_IF_FAINT if is_faint else _IF_STRONG) + 0.01 * len(solver.times)
        self.base = self._run(start, most_work=seconds * scale)

    def loss_without_noise(self) -> Array:
        """The loss along the noise-free flow."""
        flow = self.base if self.is_quiet else self._run(self._start, quiet=True)
        return flow.values["loss"]

    def label_errors(self, observers: Observers) -> dict[str, Array]:
        """How far the observed values may be from those of infinitely many labels.

        Scrambling the labels anew would show their noise but not their bias, so each further run
        has twice or half as many too. Values whose shape follows the widths cannot be compared.
        """
        runs = [self._run(self._resized(k)) for k in ((1,) if self._labels == "grid" else (1, 2))]
        base, *others = (observed(observers, run) for run in (self.base, *runs))
        return {
            name: 2 * np.max([rms(other[name] - values) for other in others], axis=0)
            for name, values in base.items()
            if others[0][name].shape == values.shape
        }

    def twins(self) -> Twins | None:
        """Split each neuron in two, and let the loss see their kernels differ oppositely.

        In a real network of width N, the independent parts of the entries, of size s, add s/√N to
        each neuron's input. Without such parts, neurons of one label stay equal, and this is None.
        """
        start, horizon = self._start, self._solver.times[-1]
        start = self._resized(0) if self._has_many else start
        axes, pairs = start.network.axes, [2] * len(start.labels)
        split, generator, offsets = start.cloned(pairs), torch.Generator().manual_seed(0), {}
        for name, kernel in split.edges.items():
            variance = kernel.spread**2 / 3 + self._solver.noise * kernel.sigma**2 * horizon / 2
            size = math.sqrt(min(variance, np.ptp(kernel.box) ** 2 / 12))
            noise = torch.randn(kernel.start.shape, generator=generator, dtype=torch.float64)
            share = min(max(kernel.start.shape[:2]) / TWIN_WIDTH, 1)
            offsets[name] = _between_twins(noise, axes[name]) * size * math.sqrt(share)
            for key, feature in kernel.features.items():
                offsets[key] = offsets[name] * feature.slope(kernel.start)
        if not any(offset.any() for offset in offsets.values()):
            return None
        run = self._run(split, offsets=offsets)
        units = cast(NetworkField, run.mean_field).units

        def distance(p: dict[str, Tensor]) -> float:
            moved = {name: (p[name] - offsets.get(name, 0)) / unit for name, unit in units.items()}
            return max(float(_between_twins(x, axes[n]).square().mean()) for n, x in moved.items())

        distances = np.sqrt([distance(p) for p in tensors_of(run)])
        whole = self._run(start) if self._has_many else self.base
        return Twins(distances, np.abs(run.values["loss"] - whole.values["loss"]))

    def _resized(self, scramble: int) -> Start:
        network, widths = self._start.network, self._start.widths
        if self._labels == "grid":
            resized = list(map(_finer_grid, widths, network.label_dims))
        else:
            resized = [n // 2 if self._has_many else 2 * n for n in widths]
        return network.start(resized, self._labels, self._seed + scramble)

    def _run(self, start: Start, quiet: bool = False, **options: Any) -> Solution:
        try:
            return self._solver(
                solve_once, start, self._tolerance, quiet=quiet or self.is_quiet, **options
            )
        except EngineLimitError:
            if quiet or self.is_quiet:
                raise
        self.is_quiet, self.base = True, self._run(self._start, quiet=True)
        return self.base if start is self._start else self._run(start, **options)


def has_many(widths: Sequence[int], labels: str) -> bool:
    """Whether the survey starts from half the labels. Half a grid may have one point a side."""
    return min(widths) >= _MANY_LABELS and labels != "grid"


def observed(observers: Observers, solution: Solution) -> dict[str, Array]:
    """The loss and the observers' values, with the saved times on their first axis."""
    rows = [observers(p) for p in tensors_of(solution)]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def rms(values: Array) -> Array:
    """The root mean square at each time."""
    return np.sqrt(np.square(values).reshape(len(values), -1).mean(axis=1))


def _finer_grid(width: int, dim: int) -> int:
    """The width of a grid with at least twice as many points."""
    return math.ceil((2 * width) ** (1 / dim) - 1e-9) ** dim


def _between_twins(tensor: Tensor, axes: Axes) -> Tensor:
    """``tensor`` less its mean over the twins of each label."""
    mean = tensor
    for axis, layer in enumerate(axes):
        if layer is not None:
            mean = mean.unflatten(axis, (-1, 2)).mean(axis + 1).repeat_interleave(2, axis)
    return tensor - mean
