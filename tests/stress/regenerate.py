"""Write the tests' reference values again: ``PYTHONPATH=tests python -m stress.regenerate``."""

import json
from pathlib import Path

import numpy as np

from stress.function_starts import ripple
from stress.solver.model import Blocks, Case, Energy, Noise
from stress.solver.solve import FixedVolumes, solve

DATA = Path(__file__).parents[1] / "data"


def turan(start, times):
    return Case(Energy(edge=-1, triangle=1), start, Noise((0.25,)), times)


#: Γ of each goes into reference_values.json, time by time along the upper triangle.
CASES = {
    "turan_constant": turan(Blocks([[0.5]]), (0.5, 1)),
    "turan_bernoulli": turan(Blocks([[0.5]], bernoulli=True), (0.5, 1)),
    "turan_two_blocks_at_rest": turan(Blocks([[0.1, 0.9], [0.9, 0.1]], (0.5, 0.5)), (100,)),
    "entropy": Case(
        Energy(edge=-1, entropy=1), Blocks([[0.2]]), Noise((0.5,)), (0.25, 2), (0.01, 0.99)
    ),
}


def _precisely(case):
    (found,) = solve(case, goal=1e-8, method=FixedVolumes)
    print(f"{case.energy}: Γ to {found.errors['gamma']:.0e}")
    return found


def main():
    values = {name: _precisely(case).values["gamma"].ravel() for name, case in CASES.items()}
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
