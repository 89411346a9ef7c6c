"""What is recorded from the particles, and how far the replicas disagree on it."""

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError
from graphon_mv.limit.particles.system import ParticleSystem
from graphon_mv.limit.request import Request
from graphon_mv.stepping.particle_loop import LOCAL_TIME_HI, LOCAL_TIME_LO, VARIANCE

LOCAL_TIMES = {"local_time_lo": LOCAL_TIME_LO, "local_time_hi": LOCAL_TIME_HI}


class Record:
    """Lists of arrays by name, with one array for each saved time so far.

    Attributes
    ----------
    fields, values, paths
        Means over the replicas, values of the observed objectives, and tagged particles.
    variances
        The sampling variance of each of `Solution.quantities`: NaN with one replica.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self.fields: dict[str, list[Array]] = {}
        self.values: dict[str, list[Array]] = {}
        self.paths: dict[str, list[Array]] = {}
        self.variances: dict[str, list[Array]] = {}

    def add(self, system: ParticleSystem) -> None:
        """Record the present state."""
        field, replicas, bins = system.field, system.shape[0], self._request.bins
        each = {"gamma": system.moments[0], "variance": system.statistic(VARIANCE)}
        if system.has_local_times:
            each |= {name: system.statistic(row) for name, row in LOCAL_TIMES.items()}
        if bins:
            each["density"] = _histograms(system, bins)
        samples = {name: value.cpu().numpy() for name, value in each.items()}
        fields = {name: sample.mean(axis=0) for name, sample in samples.items()}
        observed = self._request.observed
        # The first value is that of all replicas pooled, which has the least bias.
        values = field.values(observed, lambda f: _after_mean(system.mean_of(f)))
        found = {name: value.cpu().numpy() for name, value in values.items()}
        for name, value in found.items():
            if not np.isfinite(value).all():
                raise UndefinedError(
                    f"{name} = {observed[name]} is not finite at t = {system.time:g}.",
                    "Choose a box on which it is.",
                )
        samples["std"] = np.sqrt(samples.pop("variance"))
        samples |= {name: value[1:] for name, value in found.items()}
        variances = {name: _variance_of_mean(sample) for name, sample in samples.items()}

        if self._request.keeps_moments:
            means = [system.mean_of(feature).mean(0) for feature in field.features]
            fields["moments"] = torch.stack(means, dim=1).cpu().numpy()
        fields["gamma"] = fields["gamma"].clip(*field.problem.box)
        fields["gamma_stderr"] = np.sqrt(variances["gamma"])
        fields["variance"] += replicas * np.nan_to_num(variances["gamma"])
        if bins:
            fields["density"] *= bins / field.problem.width
        _append(self.fields, fields)
        _append(self.values, {name: value[0] for name, value in found.items()})
        _append(self.variances, variances)
        if system.tagged is not None:
            summary, width = system.tagged.summary, field.problem.width
            paths = {f"path_{name}": summary[row] * width for name, row in LOCAL_TIMES.items()}
            paths["path"] = field.to_box(system.tagged.x[:, 0])
            _append(self.paths, {name: path.cpu().numpy() for name, path in paths.items()})


def last_law(system: ParticleSystem) -> tuple[Array, Array]:
    """The law in each cell, as the means of consecutive groups of its sorted particles."""
    replicas, cells, particles = system.shape
    x = system.particles.x.view(system.shape).cpu().numpy()
    pooled = np.concatenate(x, axis=1)
    pooled.sort()
    total = replicas * particles
    # About a megabyte in all, with from 32 to 4096 atoms in a cell.
    starts = np.arange(0, total, -(-total // int(np.clip(2**17 // cells, 32, 4096))))
    sizes = np.diff(starts, append=total)
    means = np.add.reduceat(pooled, starts, axis=1) / sizes
    lo, hi = system.field.problem.box
    return (lo + (hi - lo) * means).clip(lo, hi), sizes / total


def _append(lists: dict[str, list[Array]], arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        lists.setdefault(name, []).append(array)


def _after_mean(each: Tensor) -> Tensor:
    return torch.cat([each.mean(0, keepdim=True), each])


def _variance_of_mean(sample: Array) -> Array:
    if len(sample) == 1:
        return np.full(sample.shape[1:], np.nan)
    return sample.var(axis=0, ddof=1) / len(sample)


def _histograms(system: ParticleSystem, bins: int) -> Tensor:
    """The share of each row's particles in each of ``bins`` equal parts of the box."""
    counts = system.moments.new_zeros((*system.shape[:2], bins))
    for x, count in zip(system.particles.x.view(system.shape), counts, strict=True):
        place = (x * bins).long().clamp_(max=bins - 1)
        count.scatter_add_(1, place, counts.new_ones(()).expand(x.shape))
    return counts / system.shape[2]
