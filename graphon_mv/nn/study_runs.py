"""The runs of a study of widths: their tasks, their cost, and the known bias of their clipping."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from graphon_mv.batch.tasks import task_rng
from graphon_mv.checks import Array
from graphon_mv.errors import EngineLimitError
from graphon_mv.nn import deterministic, engines
from graphon_mv.nn.claim import Claim
from graphon_mv.nn.network import Start
from graphon_mv.nn.replicas import Method
from graphon_mv.nn.train import entry_counts, run
from graphon_mv.results.provenance import provenance
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.tensors import plain_torch

#: Clipping's shift is a difference of two limits, which this tolerance gets to a few percent.
_SHIFT_TOLERANCE, _SHIFT_SECONDS = 1e-4, 20
#: Roughly, on one core: the nanoseconds of a step for each parameter, each product of a parameter
#: and a row, and each activation, and its share of Python's. The budget's unit is 50 ms.
_NANOSECONDS, _UNIT = np.array([1, 0.12, 15, 2e4]), 5e7


@dataclass(frozen=True)
class Runs:
    """The networks under study: a method of training at each size n."""

    claim: Claim
    methods: dict[int, Method]
    seed: int

    @plain_torch()
    def task(self, n: int, count: int, key: tuple[int, ...], with_gaps: bool) -> xr.Dataset:
        """What `Claim.measure` finds in ``count`` runs.

        Each run's differences are averaged with those of its antithetic twin, whose noise has the
        other sign. That keeps their expectation, and cancels most of their variance.
        """
        claim, method, clones = self.claim, self.methods[n], n // max(self.claim.start.widths)
        start = claim.start.cloned([clones] * len(claim.start.widths))

        def runs(start: Start, with_gaps: bool) -> dict[str, Array]:
            measure = partial(claim.measure, clones=clones, with_gaps=with_gaps)
            return run(start, claim.times, method, count, measure, task_rng(self.seed, n, *key))

        found = runs(start, with_gaps)
        if self.has_noise:
            other = {k: e.replace(sigma=-e.sigma, spread=-e.spread) for k, e in start.edges.items()}
            twins = runs(replace(start, trained=start.trained | other), False)
            found |= {name: (found[name] + twin) / 2 for name, twin in twins.items()}
        return xr.Dataset(
            {k: (("run", "time", f"{k}_row", f"{k}_column"), v) for k, v in found.items()},
            attrs=provenance("nn.convergence_study", seed=self.seed, n=n, dtype=method.dtype),
        )

    def work(self, n: int) -> float:
        """Of one run and its twin, in the unit of a `Budget`."""
        start, method = self.claim.start, self.methods[n]
        neurons = [width * n // max(start.widths) for width in start.widths]
        entries, activations = entry_counts(start.network, neurons, method.batch)
        counts = entries, entries * activations / sum(neurons), activations, 1
        steps = (1 + self.has_noise) * self.claim.times[-1] / method.step
        return float(_NANOSECONDS @ counts) * steps / _UNIT

    @property
    def has_noise(self) -> bool:
        """Whether a kernel's entries have independent parts."""
        return any(kernel.sigma or kernel.spread for kernel in self.claim.start.edges.values())

    @property
    def is_deterministic(self) -> bool:
        """Whether all runs of one size are known to be equal."""
        return not self.has_noise and all(each.batch is None for each in self.methods.values())

    @property
    def widening(self) -> float:
        """By how many σ clipping seems to move each wall outward, at the largest size."""
        *_, method = self.methods.values()
        is_clipped = method.scheme == "projection"
        return is_clipped * NOISE_LAWS[method.noise].overshoot * method.step**0.5

    def clipping_shifts(self) -> dict[str, Array] | None:
        """What that adds to each quantity, as two limits show it. It owes nothing to the claim."""
        claim, step = self.claim, (self.widening / NOISE_LAWS["gaussian"].overshoot) ** 2
        if not step or not any(kernel.sigma for kernel in claim.start.edges.values()):
            return dict.fromkeys(claim.quantities, np.zeros(1))
        pair = []
        for solver in (engines.Solver(claim.times, True, tau) for tau in (step, 0)):
            try:
                solved = solver(
                    deterministic.solve_once, claim.start, _SHIFT_TOLERANCE, _SHIFT_SECONDS
                )
            except EngineLimitError:
                return None
            pair.append([claim.values(p) for p in engines.tensors_of(solved)])
        return {
            name: np.array([each.sketch(a[name] - b[name]) for a, b in zip(*pair, strict=True)])
            for name, each in claim.quantities.items()
        }
