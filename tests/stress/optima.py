"""Does `minimize` reach known optima from its defaults, whatever the seed?

A problem passes if 95% of the seeds come within 10⁻⁷ of its value, each in ten CPU seconds.

    PYTHONPATH=tests python -m stress.optima [--seeds 0:20] [--only NAME ...]
"""

import argparse
import math
import sys
import time

import networkx as nx
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, xlogy

import graphon_mv as gmv

E, T, H = gmv.edge(), gmv.triangle(), gmv.entropy()
TOLERANCE, SECONDS = 1e-7, 10


def h(p):
    return xlogy(p, p) + xlogy(1 - p, 1 - p)


def fewest_cliques(r, e):
    """The complete multipartite graph with k equal parts and one smaller."""
    k = math.floor(1 / (1 - e) + 1e-12)
    part = (1 + math.sqrt(max(1 - e - e / k, 0))) / (k + 1)
    least = math.perm(k, r) * part**r + r * math.perm(k, r - 1) * part ** (r - 1) * (1 - k * part)
    return gmv.clique(r), [(E, e)], least


def inducibility(parts, value):
    return -gmv.induced_density(nx.complete_multipartite_graph(*parts)), [], -value


def most_cherries(e):
    """A clique, or the complement of one."""
    return -gmv.star(2), [(E, e)], -max(e**1.5, (1 - e) ** 1.5 + 2 * e - 1)


def best_constant(beta):
    """The two local minima exchange places at β = 0.5977862."""

    def stationary(p):
        return p - expit(6 * beta * p**2 - 0.9)

    constants = np.array([brentq(stationary, 0.1, 0.55), brentq(stationary, 0.8, 1)])
    least = (h(constants) / 2 + 0.45 * constants - beta * constants**3).min()
    return H / 2 + 0.45 * E - beta * T, [], least


#: The objective, the constraints and the minimum. The two entropies at e = 0.6 are the best known.
CORE = {
    "triangles at 0.6": (T, [(E, 0.6)], 0.141500988),
    "triangles at 0.7": (T, [(E, 0.7)], 0.287090056),
    "triangles at 0.77": (T, [(E, 0.77)], 0.419028630),
    "Goodman": (T + T.complement(), [], 1 / 4),
    "induced K12": inducibility((1, 2), 3 / 4),
    "induced C4": inducibility((2, 2), 3 / 8),
    "induced paw": (-gmv.induced_density([(0, 1), (1, 2), (0, 2), (2, 3)]), [], -3 / 8),
    "induced K112": inducibility((1, 1, 2), 72 / 125),
    "entropy at 0.5, 0.1": (H, [(E, 0.5), (T, 0.1)], h(0.5 - 0.025 ** (1 / 3))),
    "entropy at 0.6, 0.217": (H, [(E, 0.6), (T, 0.217)], -0.670758605),
    "entropy at 0.6, 0.3": (H, [(E, 0.6), (T, 0.3)], -0.480827441),
    "below the jump": best_constant(0.5977857),
    "above the jump": best_constant(0.5977867),
}
#: The search's constants were not chosen on these.
FURTHER = {
    "K3 at 0.5005": fewest_cliques(3, 0.5005),
    "K3 at 0.75": fewest_cliques(3, 0.75),
    "K3 at 0.802": fewest_cliques(3, 0.802),
    "K4 at 0.7": fewest_cliques(4, 0.7),
    "K4 at 0.78": fewest_cliques(4, 0.78),
    "K5 at 0.85": fewest_cliques(5, 0.85),
    "edges without K5": (-E, [(gmv.clique(5), 0)], -3 / 4),
    "edges without K7": (-E, [(gmv.clique(7), (None, 0))], -5 / 6),
    "edges without C5": (-E, [(gmv.cycle(5), 0)], -1 / 2),
    "triangles without K4": (-T, [(gmv.clique(4), 0)], -2 / 9),
    "K4 given triangles": (-gmv.clique(4), [(T, 0.2)], -(0.2 ** (4 / 3))),
    "Sidorenko K33": (gmv.hom_density(nx.complete_bipartite_graph(3, 3)), [(E, 0.6)], 0.6**9),
    "Sidorenko P4": (gmv.path(4), [(E, (0.3, None))], 0.3**3),
    "C5 is common": (gmv.cycle(5) + gmv.cycle(5).complement(), [], 1 / 16),
    "cherries at 0.2": most_cherries(0.2),
    "cherries at 0.505": most_cherries(0.505),
    "induced K13": inducibility((1, 3), 1 / 2),
    "induced K14": inducibility((1, 4), 5 / 12),
    "induced K33": inducibility((3, 3), 5 / 16),
    "induced K122": inducibility((1, 2, 2), 10 / 27),
    "induced K113": inducibility((1, 1, 3), 216 / 625),
    "induced K1112": inducibility((1, 1, 1, 2), 525 / 1024),
    "upper tail": (
        gmv.relative_entropy(0.3),
        [(T, (0.5**3, None))],
        0.5 * math.log(0.25 / 0.21),
    ),
    "entropy at 0.4, 0.02": (
        H,
        [(E, 0.4), (T, 0.02)],
        (h(0.4 - 0.044 ** (1 / 3)) + h(0.4 + 0.044 ** (1 / 3))) / 2,
    ),
}
PROBLEMS = CORE | FURTHER


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:20")
    parser.add_argument("--only", nargs="+", choices=[*PROBLEMS, "core", "further"], metavar="NAME")
    options = parser.parse_args()
    seeds, groups = range(*map(int, options.seeds.split(":"))), {"core": CORE, "further": FURTHER}
    names = [name for only in options.only or PROBLEMS for name in groups.get(only, [only])]
    failed = False
    print("| Problem | Seeds right | Largest error | Longest, in CPU seconds |\n|---|---|---|---|")
    for name in names:
        objective, constraints, least = PROBLEMS[name]
        errors, seconds = [], []
        for seed in seeds:
            begun = time.process_time()
            found = gmv.minimize(objective, subject_to=constraints, rng=seed)
            seconds.append(time.process_time() - begun)
            errors.append(abs(found.objective.item() - least))
        right = sum(error < TOLERANCE for error in errors)
        failed |= right < 0.95 * len(seeds) or max(seconds) > SECONDS
        row = f"| {name} | {right} of {len(seeds)} | {max(errors):.0e} | {max(seconds):.1f} |"
        print(row, flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
