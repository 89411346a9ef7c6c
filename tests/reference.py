"""Problems whose limits are known independently of the package."""

import json
from pathlib import Path

import numpy as np

import graphon_mv as gmv
from graphon_mv.objectives.buffered.gradient import Gradient

RIPPLE_TIMES = [0.5, 1, 2, 4]
#: The values that stress/regenerate.py describes and writes.
KNOWN = json.loads((Path(__file__).parent / "data/reference_values.json").read_text())


def turan(initial=None, sigma=0.25):
    """triangle - edge on [0, 1]; by default the ripple workload."""
    start = gmv.ripple if initial is None else initial
    return gmv.Problem(gmv.triangle() - gmv.edge(), start, sigma=sigma, box=(0, 1))


def triangles_through(gamma):
    """G = Γ∘Γ."""
    return gamma @ gamma / len(gamma)


def wright_fisher(t, x, gamma):
    return 0.5 * (x * (1 - x)).sqrt()


#: (drift, sigma). KNOWN[name] and KNOWN[name + "_variance"] hold the cells 11, 12 and 22 at t = 2.
GENERAL = {
    "closure": (
        lambda t, x, gamma: 2 * (1 - x) * triangles_through(gamma) + 0.1 * (1 - x) - 0.6 * x,
        wright_fisher,
    ),
    "selection": (
        lambda t, x, gamma: 4 * x * (1 - x) * (1 - 3 * triangles_through(gamma)),
        wright_fisher,
    ),
    "linear_noise": (
        lambda t, x, gamma: 1 - 3 * triangles_through(gamma),
        lambda t, x, gamma: 0.1 + 0.5 * x,
    ),
}


def general(name):
    """One of the `GENERAL` equations, from two blocks. The walls of "selection" absorb."""
    drift, sigma = GENERAL[name]
    return gmv.Problem(None, [[0.2, 0.7], [0.7, 0.4]], sigma=sigma, box=(0, 1), drift=drift)


def ripple_gamma():
    """Γ of the ripple workload at RIPPLE_TIMES, resolution 32, from stress/regenerate.py."""
    table = np.loadtxt(Path(__file__).parent / "data/ripple_gamma.csv", delimiter=",", skiprows=1)
    i, j = table[:, :2].T.astype(int)
    gamma = np.empty((4, 32, 32))
    gamma[:, i, j] = gamma[:, j, i] = table[:, 2:].T
    return gamma


def reflected_density(t, start, y, *, drift, sigma, box, terms=400):
    """The density at y of Brownian motion with a non-zero drift, reflected in a box."""
    lo, hi = box
    length, c = hi - lo, drift / sigma**2
    x, y = start - lo, np.asarray(y) - lo
    k = np.arange(1, terms + 1)[:, None] * np.pi / length

    def g(z):
        return k * np.cos(k * z) + c * np.sin(k * z)

    series = np.exp(-(sigma**2) * (k**2 + c**2) * t / 2) * g(x) * g(y) / (k**2 + c**2)
    at_rest = 2 * c * np.exp(2 * c * y) / np.expm1(2 * c * length)
    return at_rest + 2 / length * np.exp(c * (y - x)) * series.sum(axis=0)


def reflected_moments(t, start, *, drift, sigma, box):
    """The mean and the variance of `reflected_density`."""
    nodes, weights = np.polynomial.legendre.leggauss(200)
    y = box[0] + (nodes + 1) / 2 * (box[1] - box[0])
    mass = weights * reflected_density(t, start, y, drift=drift, sigma=sigma, box=box)
    mass *= (box[1] - box[0]) / 2
    return mass @ y, mass @ (y - mass @ y) ** 2


def worst_rms(error):
    """The RMS over cells, at the worst time, of an array of shape (time, x, y)."""
    return np.sqrt((np.asarray(error) ** 2).mean(axis=(-2, -1))).max()


def fast_derivative(objective, like, batch, rng):
    """The derivative as pnsgd takes it, in one piece. Only its upper triangle counts."""
    gradient = Gradient(objective, like, batch, rng)
    return lambda w: gradient(w).dense()
