"""The limit engines against finite volumes and Monte Carlo, on the ripple workload."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import finite_volumes
import limit_peers as peers
import numpy as np
from timing import Row, against, in_turns, once

import graphon_mv as gmv

PROBLEM = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.ripple, sigma=0.25, box=(0, 1))
TIMES = [0.5, 1.0, 2.0, 4.0]
EXACT = np.loadtxt(
    Path(__file__).parents[1] / "tests/data/ripple_gamma.csv", delimiter=",", skiprows=1
)[:, 2:].T


def error(packed: np.ndarray) -> float:
    """The RMS over cells at the worst time."""
    return float(np.sqrt(((packed - EXACT)[:, peers.INDEX] ** 2).mean(axis=(1, 2))).max())


def particle_steps(quick: bool) -> list[Row]:
    """Seconds for 528 × 2048 particles to take one step, set-up and results included."""
    particles, dt, steps = 2048, 2**-8, 64 if quick else 512
    others = {
        "JAX scan": peers.jax_scan(particles, dt, steps),
        "diffrax": peers.diffrax_euler(particles, dt, [dt * steps]),
        "torchsde": peers.torchsde_euler(particles, dt, steps),
        "torch loop": peers.torch_loop(particles, dt, steps),
    }
    settings = {"particles": particles, "replicas": 1, "dt": dt, "sampling": "independent"}
    ours = {
        scheme: partial(gmv.simulate_limit, PROBLEM, dt * steps, scheme=scheme, rng=0, **settings)
        for scheme in ("bridge", "mirror")
    }
    each = {name: took / steps for name, took in in_turns(others | ours, 2 if quick else 7).items()}
    theirs = {name: each[name] for name in others}
    return [
        row
        for scheme in ours
        for row in against(f"Step of 1,081,344 particles, {scheme}", each[scheme], theirs)
    ]


def to_an_error(quick: bool) -> list[Row]:
    """Seconds to an RMS error of 10⁻³. The quick mode scales up a hundredth of diffrax's run."""
    theirs, share = {}, 100 if quick else 1
    for name, particles in ("diffrax", 80_000), ("diffrax, antithetic", 56_000):
        solve = peers.diffrax_euler(particles // share, 0.005, TIMES, "antithetic" in name)
        found: list[np.ndarray] = []
        spent = share * once(lambda solve=solve, found=found: found.append(solve()))
        theirs[f"{name} ({'scaled up' if quick else f'error {error(found[0]):.1e}'})"] = spent
    engines: dict[str, Callable[[], object]] = {
        "particles, 2 × 704, dt = 0.0625": partial(
            gmv.simulate_limit, PROBLEM, TIMES, particles=704, replicas=2, dt=0.0625, rng=0
        ),
        "particles, no settings": partial(gmv.simulate_limit, PROBLEM, TIMES, rng=0),
        "Fokker-Planck, tolerance 1e-5": partial(
            gmv.solve_fokker_planck, PROBLEM, TIMES, resolution=32, tolerance=1e-5
        ),
        "solve_limit, no settings": partial(gmv.solve_limit, PROBLEM, TIMES),
    }
    rows, ours = [], in_turns(engines, 5)
    for name, solve in engines.items():
        reached = error(solve().gamma.values[:, peers.ROWS, peers.COLUMNS])
        rows += against(f"Ripple by {name} (error {reached:.1e})", ours[name], theirs)
    return rows


def against_volumes(quick: bool) -> list[Row]:
    """`solve_limit` against the fewest finite volumes that reach the error, found beforehand."""
    rows = []
    for size, digits, volumes in (32, 3, 24), (128, 3, 24), (128, 4, 68):
        exact = gmv.solve_fokker_planck(
            PROBLEM, TIMES, resolution=size, tolerance=1e-5
        ).gamma.values
        peer = finite_volumes.solver(size, volumes, TIMES)
        first, goal = once(peer), {"tolerance": 1e-4} if digits == 4 else {}
        calls = {f"{size} cells, to 1e-{digits}": {"resolution": size} | goal}
        calls |= {"no settings": {}} if size == 32 else {}
        ours = {
            job: partial(gmv.solve_limit, PROBLEM, TIMES, **given) for job, given in calls.items()
        }
        taken = in_turns(ours | {"peer": peer}, 2 if quick else 5)

        def reached(gamma: np.ndarray, exact: np.ndarray = exact) -> str:
            return f"error {np.sqrt(((gamma - exact) ** 2).mean(axis=(1, 2))).max():.1e}"

        theirs = {f"{volumes} volumes ({reached(peer())})": taken["peer"]}
        theirs |= {"the same, compiled first": first} if size == 32 else {}
        for job, solve in ours.items():
            rows += against(f"Ripple, {job} ({reached(solve().gamma.values)})", taken[job], theirs)
    return rows
