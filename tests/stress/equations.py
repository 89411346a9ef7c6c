"""`pnsgd` on general equations: its limits, its verdicts and the weak order of each scheme.

    PYTHONPATH=tests python -m stress.equations

The exit status is 1 if a check fails.
"""

import sys

import numpy as np

import graphon_mv as gmv

from reference import GENERAL, KNOWN, general

#: σσ′/2, which Stratonovich's reading adds to the drift.
CORRECTIONS = {
    "closure": lambda x: (1 - 2 * x) / 16,
    "selection": lambda x: (1 - 2 * x) / 16,
    "linear_noise": lambda x: (0.1 + 0.5 * x) / 4,
}
SCHEMES = "projection", "mirror", "bridge"
STEPS = np.array([1 / 8, 1 / 16, 1 / 32])


def verdicts():
    """Itô's limit must converge, and Stratonovich's must not."""
    times, sizes = [0.5, 2], [16, 32, 64, 128]
    for name, (drift, sigma) in GENERAL.items():
        problem, correction = general(name), CORRECTIONS[name]

        def corrected(t, x, gamma, drift=drift, correction=correction):
            return drift(t, x, gamma) + correction(x)

        rival = gmv.Problem(None, problem.initial, drift=corrected, sigma=sigma, box=(0, 1))
        for reading, claim in ("Itô", problem), ("Stratonovich", rival):
            limit = gmv.solve_limit(claim, times, tolerance=1e-4, rng=0)
            study = gmv.convergence_study(problem, times, sizes=sizes, limit=limit, rng=1)
            print(f"{name}, {reading}: {study.verdict}, floor {study.floor:.4f}", flush=True)
            yield study.verdict == ("converges" if claim is problem else "does not converge")


def values():
    """The three block means at t = 2, against the independent solver's."""
    for name in GENERAL:
        run = gmv.pnsgd(general(name), 2, n=128, step=0.01, scheme="bridge", replicas=32, rng=1)
        cells = run.weights.values.reshape(32, 2, 64, 2, 64).mean(axis=(2, 4))
        cells = cells[:, *np.triu_indices(2)]
        errors, stderr = cells.mean(axis=0) - KNOWN[name], cells.std(axis=0, ddof=1) / 32**0.5
        print(f"{name}: off by {errors.round(4)}, standard errors {stderr.round(4)}", flush=True)
        yield bool((abs(errors) < 4.5 * stderr + 1e-3).all())


def orders():
    """The slope in τ of the error in E X², for equations without a mean field."""
    linear, wright_fisher = lambda x: 0.1 + 0.5 * x, lambda x: (x * (1 - x)).sqrt()
    cases = [
        ("σ = 0.1 + 0.5x", lambda t, x: 1.5 - x, linear, {"projection": 0.5, "mirror": 1}),
        # With the drift above, the bridge rule's error is too small to measure.
        ("σ = 0.1 + 0.5x", lambda t, x: 4 * t - 1, linear, {"bridge": 1}),
        ("Wright-Fisher", lambda t, x: 3 * x * (1 - x), wright_fisher, dict.fromkeys(SCHEMES, 1)),
    ]
    square = {"square": gmv.entrywise(lambda x: x * x)}
    settings = {"n": 512, "replicas": 16, "observe": square, "keep_weights": False, "rng": 1}
    for name, drift, sigma, expected in cases:
        problem = gmv.Problem(
            None,
            0.3,
            drift=lambda t, x, gamma, drift=drift: drift(t, x),
            sigma=lambda t, x, gamma, sigma=sigma: sigma(x),
            box=(0, 1),
        )
        exact = gmv.solve_fokker_planck(problem, 1, observe=square, tolerance=1e-5).square.item()
        for scheme in expected:
            runs = [gmv.pnsgd(problem, 1, step=tau, scheme=scheme, **settings) for tau in STEPS]
            errors = np.array([run.square.mean() - exact for run in runs])
            order = np.polyfit(np.log(STEPS), np.log(abs(errors)), 1)[0]
            print(f"{name}, {scheme}: errors {errors.round(4)}, order {order:.2f}", flush=True)
            yield abs(order / expected[scheme] - 1) < 0.25


if __name__ == "__main__":
    sys.exit(not all([*values(), *orders(), *verdicts()]))
