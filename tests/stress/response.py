"""Gradients against finite differences on drawn problems, and variances against replicas.

Run it as ``python -m stress.response 0:20``, for those seeds of the first part.
"""

import sys

import numpy as np
import torch

import graphon_mv as gmv

EDGE, TRIANGLE = gmv.edge(), gmv.triangle()
OBSERVE = {"edges": EDGE, "triangles": TRIANGLE}
BLOCKS = [[0.1, 0.9], [0.9, 0.4]]
#: Relative to the largest slope. The differences themselves are good to about 10⁻⁵.
ALLOWED = 2e-4


def paths(gamma):
    return gamma @ gamma / len(gamma)


def draw(seed):
    """A problem as a function of a tensor of eight numbers in (0.2, 0.8), and the call."""
    rng = np.random.default_rng(seed)
    start_kind, term_kind, noise_kind = seed % 5, rng.integers(5), rng.integers(5)
    times = np.sort(rng.uniform(0.1, 2, 2)) * [rng.random() < 0.7, 1]
    # Widths have no gradient where a function gets a matrix.
    has_matrix = term_kind > 2 or noise_kind > 1

    def problem(p):
        a, b, c, d, e, f, g, h = p
        start = [
            lambda: [[a, b], [b, 0.5]],
            lambda: gmv.block_model([[0.02, a], [a, 0.7]], [1, 2] if has_matrix else [b, 0.4]),
            lambda: gmv.Quantile(lambda u, x, y: 0.1 + a * u * u / 2 + b * x * y / 2),
            lambda: lambda x, y: 0.1 + a * torch.cos(5 * b * (x - y)) ** 2,
            lambda: gmv.Bernoulli([[a, b], [b, 0.5]]),
        ][start_kind]()
        objective, drift = 2 * c * TRIANGLE - d * EDGE, None
        if term_kind == 0:
            objective += 5 * e * (gmv.star(2) - f) ** 2
        elif term_kind == 1:
            objective += e * gmv.entrywise(lambda x: torch.cos(8 * f * x) / 4) * gmv.cycle(4)
        elif term_kind == 2:
            objective += gmv.clique(4) / (e + EDGE) + f * gmv.entrywise(3)
        elif term_kind == 3:
            objective += gmv.functional(lambda w: e * torch.sin(9 * f * w.mean(0)).mean() / 4)
        else:

            def drift(t, x, gamma):
                return e * (1 - x) * paths(gamma) - f * x * torch.cos(3 * t)

        sigma = [
            0.15 + g * h,
            lambda t, gamma: 0.15 + g / 2 if t < 0.4 else 0.15 + h * (1 + t) / 4,
            lambda t, gamma: 0.15 + g / 3 + h * (gamma.mean(0)[:, None] + gamma.mean(0)) / 4,
            lambda t, x, gamma: 0.15 + g / 2 + h * x * gamma.mean(),
            lambda t, x, gamma: 0.2 + g * torch.sin(4 * h * x) ** 2 / 3,
        ][noise_kind]
        return gmv.Problem(objective, start, sigma=sigma, box=(0, 1), drift=drift)

    resolution = 3 if start_kind in (2, 3) else None
    return problem, torch.tensor(rng.uniform(0.2, 0.8, 8)), times, resolution


def gradient_gap(seed, directions=2, tolerance=1e-7, h=5e-5):
    """How far autograd is from differences of `solve_fokker_planck`, and what it claimed."""
    problem, at, times, resolution = draw(seed)
    rng, leaf = np.random.default_rng(seed), at.clone().requires_grad_()
    gamma = gmv.differentiable_limit(problem(leaf), times, resolution=resolution)
    weights = rng.normal(size=gamma.shape)
    gamma.backward(torch.tensor(weights))

    def value(p):
        moved = problem(p.requires_grad_())
        limit = gmv.solve_fokker_planck(moved, times, resolution=resolution, tolerance=tolerance)
        return (limit.gamma.to_numpy() * weights).sum()

    gaps = []
    for move in torch.tensor(rng.normal(size=(directions, 8))):
        slope = (value(at + h * move) - value(at - h * move)) / (2 * h)
        gaps.append(abs(slope - leaf.grad @ move) / (leaf.grad * move).abs().sum())
    return float(max(gaps)), gamma.attrs["gradient_error"]


def _problem(start, objective=TRIANGLE - EDGE, sigma=0.25, box=(0, 1), drift=None):
    return gmv.Problem(objective, start, sigma=sigma, box=box, drift=drift)


#: A problem, and the labels of its finite systems.
KINDS = {
    "a constant": (lambda: _problem(0.5), "grid"),
    "a sampled graph": (lambda: _problem(gmv.Bernoulli(0.5)), "grid"),
    "unequal blocks": (lambda: _problem(gmv.StepGraphon(BLOCKS, [0.25, 0.75])), "grid"),
    "a continuous law": (lambda: _problem(gmv.Quantile(lambda u, x, y: u * (x + y) / 2)), "grid"),
    "an entrywise term": (
        lambda: _problem(BLOCKS, TRIANGLE - EDGE + gmv.entropy() / 4, box=(0.05, 0.95)),
        "grid",
    ),
    "a sigma that jumps": (
        lambda: _problem(BLOCKS, sigma=lambda t, gamma: 0.5 if t < 0.25 else 0.15),
        "grid",
    ),
    "a drift, and Wright-Fisher noise": (
        lambda: _problem(
            BLOCKS,
            None,
            lambda t, x, gamma: 0.5 * (x * (1 - x)).sqrt(),
            drift=lambda t, x, gamma: 4 * x * (1 - x) * (1 - 3 * paths(gamma)),
        ),
        "grid",
    ),
    "random labels": (lambda: _problem(lambda x, y: x * y, gmv.star(2) - EDGE), "random"),
    "random labels, and a drift": (
        lambda: _problem(
            [[0.1, 0.5], [0.5, 0.9]], None, drift=lambda t, x, gamma: paths(gamma) - x / 2
        ),
        "random",
    ),
}


def study(kind, n, replicas, step, time=0.5):
    problem, labels = KINDS[kind]
    settings = {"sizes": [n], "replicas": replicas, "step": step, "labels": labels}
    seed = list(KINDS).index(kind)  # With one seed, all kinds would share their sampling error.
    return gmv.fluctuation_study(problem(), time, observe=OBSERVE, rng=seed, **settings).squeeze()


def main(seeds):
    faults = 0
    for seed in seeds:
        gap, claimed = gradient_gap(seed)
        faults += gap > ALLOWED
        print(f"seed {seed}: the gradient is off by {gap:.1e}, and claimed {claimed:.1e}")
    for kind in KINDS:
        # The prediction is for n → ∞. A start on the walls is 12% below it at n = 48.
        found = study(kind, 128 if kind == "a sampled graph" else 48, 2000, 1 / 128)
        faults += bool((abs(found.ratio - 1) > 4.5 * found.ratio_stderr).any())
        ratios = zip(found.ratio.to_numpy(), found.ratio_stderr.to_numpy(), strict=True)
        print(f"{kind}: measured/predicted", ", ".join(f"{r:.3f} ± {e:.3f}" for r, e in ratios))
    return faults


if __name__ == "__main__":
    sys.exit(bool(main(range(*map(int, (sys.argv[1:] or ["0:20"])[0].split(":"))))))
