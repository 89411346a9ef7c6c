"""How much noise can the bipartite minimiser of triangle - edge stand?

Two states at rest compete, one constant and one with two blocks. The one with the lower free energy
R + (σ²/2)·E log p is stable. The other is metastable, for as long as it exists.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import bisect, brentq

import graphon_mv as gmv


def at_rest(sigma: float) -> tuple[float, float, float, float]:
    """Γ within and across the blocks, the constant Γ, and the blocks' excess of free energy."""
    gammas, energies = [], []
    for start in gmv.complete_multipartite(2), 0.5:
        problem = gmv.Problem(gmv.triangle() - gmv.edge(), start, sigma=sigma, box=(0, 1))
        state = gmv.stationary(problem)
        gammas.extend(state.gamma.values[0])
        energies.append(gmv.free_energy(problem, state).item())
    return *gammas, energies[0] - energies[1]


def main(points: int = 12, precision: float = 1e-4) -> tuple[float, float]:
    crossing = brentq(lambda sigma: at_rest(sigma)[3], 0.29, 0.31, xtol=precision)
    # The contrast between the blocks jumps to 0, so any small level finds the jump.
    melting = bisect(lambda sigma: np.ptp(at_rest(sigma)[:2]) - 0.1, 0.31, 0.33, xtol=precision)
    print(f"Two blocks are stable up to σ = {crossing:.3f}, and metastable up to {melting:.3f}.")

    # The branch ends in a square root, so crowd the points there.
    ordered = melting - precision - 0.25 * np.linspace(1, 0, points) ** 2
    sigmas = np.r_[ordered, 0.4]
    within, across, constant, excess = np.transpose([at_rest(sigma) for sigma in sigmas])
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    left.plot(ordered, across[:-1], "C0", label="two blocks, across")
    left.plot(sigmas, constant, "C1", label="constant")
    left.plot(ordered, within[:-1], "C0--", label="two blocks, within")
    left.set(ylabel=r"$\Gamma$ at rest", ylim=(0, 1.02))
    right.plot(ordered, excess[:-1], "C0")
    right.axhline(0, color="C1")
    right.set(ylabel="free energy, less the constant state's")
    for ax in left, right:
        ax.axvspan(crossing, melting, color="0.9", label="two blocks metastable")
        ax.set(xlabel=r"$\sigma$", xlim=sigmas[[0, -1]])
    left.legend(frameon=False, fontsize="small", loc=(0.02, 0.2))
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/phase_diagram.png", dpi=300)
    return crossing, melting


if __name__ == "__main__":
    main()
