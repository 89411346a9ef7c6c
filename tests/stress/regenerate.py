"""Write the tests' reference values again: ``PYTHONPATH=tests python -m stress.regenerate``."""

import json
from pathlib import Path

import numpy as np

from stress.function_starts import ripple
from stress.solver.model import Blocks, Case, Drift, Energy, Noise, Profile
from stress.solver.solve import FixedVolumes, solve

DATA = Path(__file__).parents[1] / "data"


def turan(start, times):
    return Case(Energy(edge=-1, triangle=1), start, Noise((0.25,)), times)


def general(drift, sigma, profile):
    start = Blocks([[0.2, 0.7], [0.7, 0.4]], (0.5, 0.5))
    return Case(Energy(), start, Noise((sigma,)), (2,), drift=drift, profile=profile)


WRIGHT_FISHER = Profile((0, 1, -1), 0.5)
#: Γ of each goes into reference_values.json, time by time along the upper triangle. So does the
#: variance of each general one.
CASES = {
    "turan_constant": turan(Blocks([[0.5]]), (0.5, 1)),
    "turan_bernoulli": turan(Blocks([[0.5]], bernoulli=True), (0.5, 1)),
    "turan_two_blocks_at_rest": turan(Blocks([[0.1, 0.9], [0.9, 0.1]], (0.5, 0.5)), (100,)),
    "entropy": Case(
        Energy(edge=-1, entropy=1), Blocks([[0.2]]), Noise((0.5,)), (0.25, 2), (0.01, 0.99)
    ),
    "closure": general(Drift((0.1, -0.7), (2, -2)), 0.5, WRIGHT_FISHER),
    "selection": general(Drift((0, 4, -4), (0, -12, 12)), 0.5, WRIGHT_FISHER),
    "linear_noise": general(Drift((1,), (-3,)), 1, Profile((0.1, 0.5))),
}


def _precisely(case):
    (found,) = solve(case, goal=1e-8, method=FixedVolumes)
    print(f"{case.energy}: Γ to {found.errors['gamma']:.0e}")
    return found


def main():
    values = {}
    for name, case in CASES.items():
        found = _precisely(case).values
        values[name] = found["gamma"].ravel()
        if case.is_general:
            values[f"{name}_variance"] = found["std"].ravel() ** 2
    x = (np.arange(32) + 0.5) / 32
    found = _precisely(turan(Blocks(ripple(x[:, None], x), (1 / 32,) * 32), (0.5, 1, 2, 4)))
    values |= {f"ripple_{name}": found.values[name] for name in ("edges", "triangles")}

    rounded = {name: numbers.round(8).tolist() for name, numbers in values.items()}
    (DATA / "reference_values.json").write_text(json.dumps(rounded, indent=2) + "\n")
    table = np.column_stack([found.places.rows, found.places.columns, found.values["gamma"].T])
    layout = {"fmt": "%d,%d" + ",%.8f" * 4, "header": "i,j,t=0.5,t=1,t=2,t=4", "comments": ""}
    np.savetxt(DATA / "ripple_gamma.csv", table, **layout)


if __name__ == "__main__":
    main()
