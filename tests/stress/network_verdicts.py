"""The verdicts of nn.convergence_study, on true limits and on wrong ones.

``python -m stress.network_verdicts drawn 100:120`` draws small networks and ways to train them.
``diabetes 0:1`` takes real data and three hidden layers of unequal widths.
"""

import sys
from collections import Counter

import numpy as np
import torch
from nn.reference_networks import deep, recurrent
from sklearn.datasets import load_diabetes

from graphon_mv import nn


def drawn(seed):
    """The true limit and the limit of half as much noise again, with the study's options."""
    rng = np.random.default_rng(seed)
    sigma, decay = rng.uniform(0.4, 0.7), rng.choice([0, 0.3])
    x = rng.normal(size=(24, 2))
    make, widths = [
        (lambda s: deep(sigma=s, decay=decay, spread=0.2), (4, 3, 2)),
        (recurrent, 4),
        (lambda s: nn.mlp(x, np.sin(x[:, 0]) * x[:, 1], sigma=s, decay=decay), (4, 2)),
        (lambda s: nn.mlp(x, x[:, 0] > x[:, 1] ** 2, sigma=s), 4),
    ][seed % 4]
    options = [{}, {}, {"scheme": "bridge"}, {"batch": 3}, {"noise": "rademacher"}][seed % 5]
    times = [rng.choice([0.25, 0.5]), 1]
    claims = [_limit(make(s), times, widths, seed) for s in (sigma, 1.5 * sigma)]
    return make(sigma), times, claims, options | {"clones": (4, 8, 16, 32)}


def diabetes(seed):
    """The true limit and the noise-free flow."""
    network, times = nn.mlp(*load_diabetes(return_X_y=True), depth=3, sigma=0.5), [0.5, 1, 2]
    claims = [_limit(network, times, (16, 8, 16), seed, noise=noise) for noise in (True, False)]
    return network, times, claims, {"dtype": torch.float32}


def _limit(network, times, widths, seed, **options):
    return nn.limit(network, times, widths=widths, label_error=False, rng=seed, **options)


def main(case, seeds):
    verdicts = Counter()
    for seed in seeds:
        network, times, claims, options = case(seed)
        for kind, claim in zip(("true", "wrong"), claims, strict=True):
            study = nn.convergence_study(network, times, limit=claim, rng=seed, **options)
            verdicts[kind, study.attrs["verdict"]] += 1
            print(seed, kind, study.runs.values, study.attrs["verdict"], study.attrs["reason"])
    print(dict(verdicts))
    return not verdicts["true", "does not converge"] + verdicts["wrong", "converges"]


if __name__ == "__main__":
    case, first, last = sys.argv[1], *map(int, sys.argv[2].split(":"))
    sys.exit(not main({"drawn": drawn, "diabetes": diabetes}[case], range(first, last)))
