"""The gaps of a study of widths, and the verdict on all of its quantities together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from graphon_mv.checks import Array
from graphon_mv.nn.study_runs import Runs
from graphon_mv.studies.convergence.evidence import Evidence
from graphon_mv.studies.convergence.runs import Budget, group_size, run_replicas
from graphon_mv.studies.convergence.verdict import Judgement, judge


@dataclass(eq=False)
class _Evidence(Evidence):
    #: What clipping adds at the largest size, if that is known and vanishes with the step.
    shift: Array | None = None

    @property
    def excused(self) -> float:
        """The RMS gap between the two widest networks, over √k for a quantity of k numbers.

        `extrapolate` estimates the vanishing terms from all k. With few, as for a loss, it does so
        badly, and what it leaves of them would pass for a floor.
        """
        before, last = (own.mean(axis=0) for own in self.without_clipping()[0][-2:])
        return float(np.sqrt(np.square(last - before).mean(axis=(1, 2)).max() / last[0].size))

    def without_clipping(self) -> tuple[list[Array], Any]:
        if self.shift is None:
            return super().without_clipping()
        pairs = zip(self.differences, self.relative_steps, strict=True)
        return [own - self.shift * step**0.5 for own, step in pairs], "known"


def measured(
    runs: Runs, replicas: int, vanishes: bool, run_all: Callable[..., list[xr.Dataset]]
) -> xr.Dataset:
    """Run the replicas, and then further runs until the verdict is clear or the budget is spent."""
    claim, sizes = runs.claim, list(runs.methods)
    summaries, order = run_replicas(
        run_all, lambda n, k: runs.task(n, 1, (k,), True), sizes, replicas, runs.is_deterministic
    )
    # Over (lower or upper, quantity, n, replica, time).
    bounds = np.concatenate([s["bounds"] for s in summaries])[order].transpose(4, 3, 0, 1, 2)
    losses = np.concatenate([s["loss"] for s in summaries])[order][..., 0, 0]
    steps = np.array([method.step for method in runs.methods.values()])
    shifts = (runs.clipping_shifts() if vanishes else None) or {}
    sigmas = {name: kernel.sigma for name, kernel in claim.start.edges.items()}
    evidence = {
        name: _Evidence(
            sizes,
            gaps.max(axis=-1),
            [],
            quantity.scale,
            quantity.error,
            steps / steps[-1],
            runs.is_deterministic,
            0 if vanishes else runs.widening * sigmas.get(name, 0),
            shift=shifts.get(name),
        )
        for (name, quantity), gaps in zip(claim.quantities.items(), bounds[0], strict=True)
    }
    judgements: dict[str, Judgement] = {}

    def look() -> Judgement:
        for k, (name, each) in enumerate(evidence.items()):
            each.differences = [
                np.concatenate([s[f"difference{k}"] for s in summaries if s.attrs["n"] == n])
                for n in sizes
            ]
            judgements[name] = judge(each)
        return _overall(judgements)

    def add(groups: list[tuple[int, int]]) -> None:
        tasks = {
            f"n{n}-group{k}": partial(runs.task, n, group_size(runs.work(n)), (k, 1), False)
            for n, k in groups
        }
        summaries.extend(run_all("floor", tasks))

    overall = Budget(sizes, replicas, np.array([runs.work(n) for n in sizes])).settle(look, add)
    rows = [
        each.rate._asdict()
        | found.statistics
        | {"reference_error": each.error, "verdict": found.verdict, "reason": found.reason}
        for each, found in zip(evidence.values(), judgements.values(), strict=True)
    ]
    dims = "quantity", "n", "replica", "time"
    return xr.Dataset(
        {
            "gap": (dims[:3], bounds[0].max(axis=-1)),
            "gap_lower": (dims, bounds[0]),
            "gap_upper": (dims, bounds[1]),
            **{name: ("quantity", [row[name] for row in rows]) for name in rows[0]},
            "loss": (dims[1:], losses),
            "limit_loss": ("time", claim.quantities["loss"].values),
            "runs": ("n", [len(own) for own in evidence["loss"].differences]),
        },
        {
            "quantity": list(evidence),
            "n": sizes,
            "replica": np.arange(replicas),
            "time": claim.times,
            "step": ("n", steps),
        },
        {"verdict": overall.verdict, "reason": overall.reason},
    )


def _overall(judgements: Mapping[str, Judgement]) -> Judgement:
    """That of the quantity which is furthest from converging."""

    def distance(name: str) -> tuple[int, float]:
        verdict, _, numbers, _ = judgements[name]
        rank = ("converges", "unresolved", "does not converge").index(verdict)
        share = numbers["floor_bound"] / (numbers["floor_margin"] or 1)
        return rank, numbers["floor_z"] if rank == 2 else share

    name = max(judgements, key=distance)
    worst = judgements[name]._replace(reason=f"{name}: {judgements[name].reason}")
    errors = [(j.error, j.statistics["floor_margin"]) for j in judgements.values() if j.error]
    if not errors or (worst.error is None and worst.verdict != "converges"):
        return worst._replace(error=None)
    # Further runs serve every quantity that is still open, each in units of its margin.
    return worst._replace(error=lambda runs: sum(f(runs) / margin**2 for f, margin in errors))
