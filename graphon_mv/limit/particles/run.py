"""One run of the particle system, and what is recorded from it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.limit.particles.step_control import Pacer
from graphon_mv.limit.particles.system import ParticleSystem, Sampling
from graphon_mv.limit.request import Request
from graphon_mv.progress import progress
from graphon_mv.stepping import devices
from graphon_mv.stepping.clock import MOST_STEPS
from graphon_mv.stepping.particle_loop import LOCAL_TIME_HI, LOCAL_TIME_LO, VARIANCE


@dataclass(frozen=True)
class Run:
    """Packed ``fields`` and ``paths`` by name, with time as their first axis."""

    fields: dict[str, Array]
    paths: dict[str, Array]
    values: dict[str, Array]
    law: tuple[Array, Array]
    particles: int
    steps: int
    #: The times stepped onto, if the run chose them.
    grid: Array | None


@dataclass(frozen=True)
class Runner:
    """Runs of one problem, with any numbers of particles and steps."""

    system: type[ParticleSystem]
    sampling: Sampling
    request: Request
    rng: np.random.Generator

    def __call__(self, particles: int, steps: float | Array | None) -> Run:
        """Run with a longest step, or onto a grid of times, or (None) on a coarse grid of its own.

        In every case a step is split where stability or the wall rule requires it.
        """
        self._require_memory(particles)
        system = self.system(self.sampling, particles, self.rng.spawn(1)[0])
        horizon = float(self.request.times[-1])
        pacer = Pacer(system, horizon)
        stops = steps if isinstance(steps, np.ndarray) else self.request.times
        grid, taken, records = [0.0], 0, defaultdict(list)
        first = max(min(pacer.longest, horizon / 4) / 8, horizon / MOST_STEPS * 2)
        saved = set(self.request.times.tolist())
        with progress(f"{particles:,} particles", horizon, unit="t") as bar:
            for stop in stops.tolist():
                while system.time < stop:
                    wanted = steps if isinstance(steps, float) else horizon
                    if steps is None:  # Steps start short, since laws change fastest at first.
                        wanted = min(first + system.time / 2, horizon / 4)
                    start = system.time
                    system.step_to(pacer.next_time(stop, wanted))
                    pacer.after_step(system.time - start)
                    taken += 1
                    bar.update(system.time - start)
                    if not isinstance(steps, float):
                        grid.append(system.time)
                if stop in saved:
                    pacer.require_sound()
                    for name, value in self._snapshot(system).items():
                        records[name].append(value.cpu().numpy())
        fields = {name: np.stack(values) for name, values in records.items()}
        paths = {name: fields.pop(name) for name in list(fields) if name.startswith("path")}
        values = {name: fields.pop(name) for name in self.request.observed}
        chosen = None if len(grid) <= taken else np.array(grid)
        return Run(fields, paths, values, _atoms(system), particles, taken, chosen)

    def _snapshot(self, system: ParticleSystem) -> dict[str, torch.Tensor]:
        replicas, gammas = system.shape[0], system.moments[0]
        between = gammas.var(0) if replicas > 1 else torch.full_like(gammas[0], torch.nan)
        snapshot = {
            "gamma": gammas.mean(0).clamp_(*system.field.problem.box),
            "gamma_stderr": (between / replicas).sqrt(),
            "variance": system.statistic(VARIANCE).mean(0) + between.nan_to_num(),
        }
        snapshot |= system.field.values(self.request.observed, lambda f: system.mean_of(f).mean(0))
        width = system.field.problem.width
        for name, row in ("local_time_lo", LOCAL_TIME_LO), ("local_time_hi", LOCAL_TIME_HI):
            if system.has_local_times:
                snapshot[name] = system.statistic(row).mean(0)
            if system.tagged is not None:
                snapshot[f"path_{name}"] = system.tagged.summary[row] * width
        if system.tagged is not None:
            snapshot["path"] = system.to_box(system.tagged.x[:, 0])
        if self.request.bins:
            snapshot["density"] = _histogram(system, self.request.bins) * (
                self.request.bins / width
            )
        return snapshot

    def _require_memory(self, particles: int) -> None:
        sampling = self.sampling
        cells, rows = sampling.field.cells, sampling.replicas * sampling.field.cells.count
        fused = devices.has_loops(sampling.device) and self.system is ParticleSystem
        copies = 5 + 6 * len(sampling.field.entrywise) + (0 if fused else 12)
        working = rows * (particles * sampling.dtype.itemsize * copies + 200)
        kept = (
            16
            * len(self.request.times)
            * (cells.size**2 * (5 + self.request.bins) + 3 * len(sampling.tags))
        )
        request = (
            f"resolution={cells.size} with particles={particles:,}, replicas={sampling.replicas} "
            f"and {len(self.request.times):,} times"
        )
        remedy = "Lower one of them, or raise tolerance."
        devices.require_memory(sampling.device, working, request, remedy)
        checks.require_memory(kept + working * (sampling.device.type == "cpu"), request, remedy)


def _histogram(system: ParticleSystem, bins: int) -> torch.Tensor:
    """The share of each cell's particles in each of ``bins`` equal parts of the box."""
    replicas, cells, particles = system.shape
    counts = system.moments.new_zeros((cells, bins))
    for x in system.particles.x.view(system.shape):
        place = (x * bins).long().clamp_(max=bins - 1)
        counts.scatter_add_(1, place, counts.new_ones(()).expand(x.shape))
    return counts / (replicas * particles)


def _atoms(system: ParticleSystem) -> tuple[Array, Array]:
    """The law in each cell, as the means of consecutive groups of its sorted particles."""
    replicas, cells, particles = system.shape
    x = system.particles.x.view(system.shape).cpu().numpy()
    pooled = np.concatenate(x, axis=1)
    pooled.sort()
    total = replicas * particles
    starts = np.arange(0, total, -(-total // int(np.clip(2**17 // cells, 32, 4096))))
    sizes = np.diff(starts, append=total)
    means = np.add.reduceat(pooled, starts, axis=1) / sizes
    return system.to_box(torch.from_numpy(means)).numpy(), sizes / total
