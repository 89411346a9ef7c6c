"""In the limit, does the entropy's drift feel the entry, -h′(X), or its mean, -h′(Γ)?

PNSGD evaluates h′ at each noisy entry, and h′ is not linear, so the two equations differ.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import graphon_mv as gmv


def main(n: int = 256, step: float = 2.5e-4) -> dict[str, float]:
    objective, times = gmv.entropy() - gmv.edge(), np.linspace(0, 2, 81)
    problem = gmv.Problem(objective, 0.2, sigma=0.5, box=(0.01, 0.99))
    at_mean = gmv.Problem(objective.at_mean(), 0.2, sigma=0.5, box=(0.01, 0.99))
    limits = {
        "$-h'(X)$": gmv.solve_limit(problem, times, tolerance=1e-6, density=True),
        r"$-h'(\Gamma)$": gmv.solve_limit(at_mean, times, tolerance=1e-6, density=True),
    }
    run = gmv.pnsgd(problem, times[::5], n=n, step=step, rng=0)
    means = run.weights.mean(("x", "y"))
    own, mean = (limit.gamma[-1].item() for limit in limits.values())
    print(
        f"At t = 2 PNSGD's mean entry is {means[-1].item():.4f}. "
        f"The drift -h′(X) gives {own:.4f}, and -h′(Γ) gives {mean:.4f}."
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    entries = run.weights.values[-1][np.triu_indices(n)]
    right.hist(entries, 32, range=problem.box, density=True, color="0.85")
    for (drift, limit), style in zip(limits.items(), ["-", "--"], strict=True):
        left.plot(times, limit.gamma.squeeze(), style, label=f"limit with the drift {drift}")
        right.plot(limit.value, limit.density[-1].squeeze(), style)
    left.plot(run.time, means, "o", color="0.3", markersize=3, label=f"PNSGD, $n$ = {n}")
    left.set(xlabel="$t$", ylabel="mean entry")
    left.legend(frameon=False)
    right.set(xlabel="entry at $t$ = 2", ylabel="density", xlim=problem.box)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/entropy_drift.png", dpi=300)
    return {"pnsgd": means[-1].item(), "own_value": own, "at_mean": mean}


if __name__ == "__main__":
    main()
