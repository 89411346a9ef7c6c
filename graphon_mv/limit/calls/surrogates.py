"""Quick solvers that show how the limit of a noisy problem depends on its cells."""

from dataclasses import replace

import numpy as np

from graphon_mv.errors import EngineLimitError
from graphon_mv.limit import gradient_flow as flow
from graphon_mv.limit.fokker_planck import solve as fokker_planck
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.simulate import ParticleEngine
from graphon_mv.limit.request import Request
from graphon_mv.limit.solution import Solution
from graphon_mv.problem import Problem

#: Noise is faint if over the whole run it spreads an entry by less than this share of the box.
_FAINT = 0.25
#: Seconds of work for Fokker-Planck, on 2,000 cells at 10⁻⁴ of the box, before the flow stands in:
#: for faint noise, for other noise, and further for each saved time.
_IF_FAINT, _IF_STRONG, _FOR_A_TIME = 1.0, 3.0, 0.01
#: It gets this many times as long where the flow cannot stand in, since particles take far longer.
_BEFORE_PARTICLES = 8


def _by_density(field: MeanField, request: Request) -> Solution:
    seconds = _IF_FAINT if _is_faint(field.problem, request.times[-1]) else _IF_STRONG
    seconds += _FOR_A_TIME * len(request.times)
    if field.problem.diffusion.depends_on_graphon:
        seconds *= _BEFORE_PARTICLES
    scale = max(1, field.cells.count / 2000) * max(1, 1e-4 / request.tolerance)
    return fokker_planck.solve_once(field, replace(request, most_work=seconds * scale))


def _by_flow(field: MeanField, request: Request) -> Solution:
    """Fokker-Planck is slow where the drift dwarfs the noise, and there the flow is close."""
    if field.problem.diffusion.depends_on_graphon:
        raise EngineLimitError("The flow cannot show how sigma depends on the cells.")
    quiet = MeanField(field.problem.replace(sigma=0), field.cells, start=field.start)
    return flow.solve_once(quiet, request)


def _by_particles(field: MeanField, request: Request) -> Solution:
    """The last resort. Its noise counts as error from the labels, which only overstates that."""
    loose = replace(request, tolerance=3 * request.tolerance)
    return ParticleEngine(request.times, rng=0)(field, loose)


def _is_faint(problem: Problem, horizon: float) -> bool:
    levels = [problem.diffusion.without_graphon(t) for t in np.linspace(0, horizon, 33).tolist()]
    if None in levels:
        return False
    return bool(horizon * np.square(np.array(levels)).mean() < (_FAINT * problem.width) ** 2)


#: In the order in which they are tried.
FOR_NOISE = _by_density, _by_flow, _by_particles
