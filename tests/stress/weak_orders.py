"""The weak order of each scheme of `simulate_limit`, with a σ that reads the entry.

It prints the table of docs/engines.md, and fails if an order is below what that page says.
"""

import numpy as np

import graphon_mv as gmv

from reference import KNOWN, general

#: For walls that absorb and walls that reflect: the longest step, and the least order.
CLAIMS = {
    "selection": {
        "bridge": (1 / 4, 2),
        "mirror": (1 / 4, 2),
        "projection": (1 / 4, 2),
        "torchsde": (1 / 4, 1),
    },
    "linear_noise": {
        "bridge": (1 / 8, 1),
        "mirror": (1 / 16, 1),
        "projection": (1 / 16, 0.5),
        "torchsde": (1 / 8, 1),
    },
}


def measure(name, scheme, longest):
    """The steps and the errors of Γ in three runs."""
    particles = 2**14 if scheme == "torchsde" else 2**16
    options = {"particles": particles, "replicas": 8, "scheme": scheme, "rng": 0}
    runs = [gmv.simulate_limit(general(name), 2, dt=longest / k, **options) for k in (1, 2, 4)]
    gaps = [run.gamma.values[0][np.triu_indices(2)] - KNOWN[name] for run in runs]
    return [run.attrs["steps"] for run in runs], np.sqrt(np.mean(np.square(gaps), axis=1))


def main():
    failed = False
    for name, claims in CLAIMS.items():
        for scheme, (longest, least) in claims.items():
            steps, errors = measure(name, scheme, longest)
            order = -np.polyfit(np.log(steps), np.log(errors), 1)[0]
            failed |= order < 0.8 * least
            shown = ", ".join(f"{error:.1e}" for error in errors)
            print(f"{name}, {scheme}: steps {steps}, errors {shown}, order {order:.2f}", flush=True)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
