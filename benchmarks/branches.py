"""The phase diagram of triangle - edge: both branches, their growth rates, and the fold."""

import numpy as np
from scipy.optimize import bisect
from timing import Row, against, in_turns

import graphon_mv as gmv

STARTS, INTERVAL = (gmv.complete_multipartite(2), 0.5), (0.05, 0.4)


def problem(start: object, sigma: float) -> gmv.Problem:
    return gmv.Problem(gmv.triangle() - gmv.edge(), start, sigma=sigma, box=(0, 1))


def by_continuation() -> list:
    return [gmv.continuation(lambda s, w=start: problem(w, s), INTERVAL) for start in STARTS]


def by_scanning() -> tuple:
    """As many stable states, and the fold to three digits. The unstable branch is out of reach."""

    def rest(start: object, sigma: float) -> np.ndarray:
        return gmv.stationary(problem(start, sigma)).gamma.values

    states = [rest(start, sigma) for start in STARTS for sigma in np.linspace(*INTERVAL, 28)]
    return states, bisect(lambda sigma: np.ptp(rest(STARTS[0], sigma)) - 0.1, 0.31, 0.34, xtol=1e-3)


def run(quick: bool) -> list[Row]:
    peer = "a scan by stationary, of the stable parts only"
    times = in_turns({"ours": by_continuation, peer: by_scanning}, 1 if quick else 2)
    return against("The phase diagram of triangle - edge", times.pop("ours"), times)
