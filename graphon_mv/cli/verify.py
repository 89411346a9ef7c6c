"""``graphon-mv verify``: does PNSGD converge to the limit of this problem?"""

from argparse import Namespace

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from graphon_mv import plot
from graphon_mv.batch.tasks import task_rng
from graphon_mv.checks import ROUNDING
from graphon_mv.cli.arguments import Step
from graphon_mv.cli.output import PAPER, Outcome, Status
from graphon_mv.cli.problems import load_problem, turan
from graphon_mv.cli.report import verify_report
from graphon_mv.graphons.convert import coarsen
from graphon_mv.metrics.cut_norm import require_size
from graphon_mv.studies.common.algorithm import Pnsgd
from graphon_mv.studies.common.arguments import study_times
from graphon_mv.studies.common.default_step import measure_scales, step_constant, steps_for
from graphon_mv.studies.convergence.default_limit import default_limit
from graphon_mv.studies.convergence.study import convergence_study
from graphon_mv.studies.cross_check import particle_check, torchsde_check

#: The third panel averages W⁽ⁿ⁾ over this many blocks a side.
_BLOCKS = 32


def verify(options: Namespace) -> Outcome:
    """Solve the limit, cross-check it, and run the convergence study against it."""
    problem = turan(0.25) if options.problem is None else load_problem(options.problem)
    times, sizes, seed = study_times(options.times), options.sizes, options.seed
    require_size(sizes[-1], f"--sizes {sizes[-1]}")
    scales = measure_scales(problem, times, sizes)
    step = options.step or Step(step_constant(problem, times, sizes[0], scales), over_n=True)
    algorithm = Pnsgd(problem, times, steps_for(step, problem, sizes, times), {})
    limit = default_limit(algorithm, sizes, seed)
    study = convergence_study(
        problem, times, sizes=sizes, step=step, replicas=options.replicas, limit=limit, rng=seed
    )
    # A study keeps no matrices, so its first replica at the largest size is replayed.
    run = algorithm.run(sizes[-1], task_rng(seed, sizes[-1], 0))
    particles = particle_check(problem, times, seed)
    check = torchsde_check(problem, times, scales, seed)
    return Outcome(
        verify_report(problem, step, limit, particles, check, study),
        {"study": study, "limit": limit, "run": run, "particles": particles, "check": check},
        {"verify": verify_figure(limit, run, study)},
        status_of(*(result.attrs["verdict"] for result in (study, particles, check))),
    )


def status_of(*verdicts: str) -> Status:
    """The exit status for the verdicts of the study and of the cross-checks."""
    if "does not converge" in verdicts or "disagrees" in verdicts:
        return Status.FAILED
    return Status.UNRESOLVED if "unresolved" in verdicts else Status.PASSED


def verify_figure(limit: xr.Dataset, run: xr.Dataset, study: xr.Dataset) -> Figure:
    """Γ, W⁽ⁿ⁾ and its block means when Γ has most contrast, beside the gaps against n."""
    later = limit["gamma"].where(limit["time"] > 0, drop=True)
    contrast = later.std(("x", "y")).to_numpy()
    time = float(later["time"][contrast >= contrast.max() - ROUNDING][-1])
    (lo, hi), blocks = run.attrs["box"], int(np.clip(run.sizes["x"] // 8, 1, _BLOCKS))
    with mpl.rc_context(PAPER):
        figure = Figure(figsize=(7.6, 2.05), layout="constrained")
        *squares, rates = figure.subplots(1, 4, width_ratios=[1, 1, 1, 1.3])
        plot.kernel(limit, time=time, colorbar=False, ax=squares[0])
        plot.kernel(run, time=time, colorbar=False, ax=squares[1])
        plot.kernel(coarsen(run["weights"].sel(time=time), blocks), vmin=lo, vmax=hi, ax=squares[2])
        squares[2].set_title(f"its {blocks}×{blocks} block means")
        squares[1].images[0].set_interpolation("nearest")  # Smoothing would hide the noise.
        for square in squares[1:]:
            square.set(ylabel="", yticklabels=[])
        plot.gaps(study, ax=rates).set_title(study.attrs["verdict"])
        rates.set_box_aspect(1 / 1.3)
    return figure
