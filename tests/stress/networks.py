"""Drawn networks, against a plain torch loop and against many more labels.

``python -m stress.networks saddles 200:240`` checks that a limit which real networks leave is
refused, and that one which they follow is not. ``labels`` checks the error from the labels.
"""

import sys
import warnings

import numpy as np
import torch

from graphon_mv import nn
from graphon_mv.errors import AccuracyWarning, UnstableStateError
from graphon_mv.nn.engines import Solver
from graphon_mv.nn.results import Observers
from graphon_mv.nn.survey import Survey, observed, rms

WIDTH, LABELS, STEP = 256, 16, 0.01


def draw(seed, saddles):
    """A network of two to four hidden layers, its forward pass, and the times."""
    rng = np.random.default_rng(seed)
    depth, inputs, gain = rng.integers(2, 5), rng.integers(1, 8), rng.uniform(2, 5)
    mean = rng.choice([0, 0, 0.003, 0.03, 0.2, 0.5] if saddles else [0.3, 0.5])
    bias, spread, sigma = rng.choice([0, 0, 1]), rng.choice([0, 0.5]), rng.choice([0.2, 0.5])
    rate, waves = rng.choice([1, 3, 6]), rng.uniform(2, 6)
    activation = rng.choice([torch.tanh, torch.tanh, torch.nn.functional.silu])
    x = torch.from_numpy(rng.normal(size=(48, inputs)) / inputs**0.5)
    y = torch.sin(2 * x.sum(1)) + 0.3 * (x[:, 0] ** 2 - 1 / inputs)
    y = y - y.mean()

    def init(*u):
        p = {"U": nn.Neurons(torch.special.ndtri(u[0]))}
        p["a"] = nn.Neurons(torch.special.ndtri(u[-1][:, 0]))
        for k in range(1, depth):
            start = mean * torch.cos(waves * (u[k] - u[k - 1][:, 0]))
            p[f"W{k}"] = nn.Edges(start, sigma=sigma, spread=spread, box=(-1, 1), rate=rate)
            p[f"b{k}"] = nn.Neurons(u[k][:, 0] - 0.5) if bias else 0 * u[k][:, 0]
        return p

    def forward(p, x):
        h = activation(x @ p["U"].T)
        for k in range(1, depth):
            h = activation(gain * h @ p[f"W{k}"].T / h.shape[1] + p[f"b{k}"])
        return (h * p["a"]).mean(1)

    def loss(p, x, y):
        return (forward(p, x) - y).square().mean() / 2

    network = nn.Network(init, loss, label_dims=[inputs] + [1] * (depth - 1), data=(x, y))
    return network, forward, np.linspace(0, rng.choice([1, 2, 4, 6]), 5)


def plain_sgd(network, times, seed):
    """The loss of a real network on the limit's labels, by a loop that uses no engine."""
    layers = len(network.label_dims)
    start = network.start([LABELS] * layers, "sobol", seed).cloned([WIDTH // LABELS] * layers)
    generator = torch.Generator().manual_seed(seed)
    p = {name: tensor.float() for name, tensor in start.tensors().items()}
    for name, kernel in start.edges.items():
        p[name] += kernel.spread * (2 * torch.rand(WIDTH, WIDTH, generator=generator) - 1)
    trained, losses = [p[name].requires_grad_() for name in start.trained], []
    for _ in range(round(times[-1] / STEP) + 1):
        loss = network.loss(p, *(part.float() for part in network.data))
        losses.append(loss.item())
        gradients = torch.autograd.grad(loss, trained)
        for w, gradient, kind in zip(trained, gradients, start.trained.values(), strict=True):
            w.data -= STEP * kind.rate * kind.scale * gradient
            if isinstance(kind, nn.Edges):
                w.data += kind.sigma * STEP**0.5 * torch.randn(w.shape, generator=generator)
                w.data.clamp_(*kind.box)
    return np.array(losses)[np.round(times / STEP).astype(int)]


def saddles(seeds):
    """Real networks must follow a limit that passes without a warning."""
    gaps = {"passed": [], "warned": [], "refused": []}
    for seed in seeds:
        network, _, times = draw(seed, saddles=True)
        options = {"step": STEP, "tolerance": 1e-3, "label_error": False, "rng": seed}
        try:
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
                limit = nn.limit(network, times, widths=LABELS, **options)
            verdict, loss = "passed" if limit.attrs["stable"] else "warned", limit["loss"].values
        except UnstableStateError:  # The rough run still shows what the limit would have said.
            start = network.start([LABELS] * len(network.label_dims), "sobol", seed)
            survey = Survey(Solver(times, True, STEP), start, "sobol", seed)
            verdict, loss = "refused", survey.base.values["loss"]
        gaps[verdict].append(np.abs(plain_sgd(network, times, seed) - loss).max() / loss[0])
    for verdict, found in gaps.items():
        largest = np.sort(found)[::-1][:12].round(3)
        print(f"{len(found)} {verdict}. SGD's largest gaps, over the first loss: {largest}")
    return max(gaps["passed"], default=0) < 0.1


def labels(seeds):
    """Without noise, the labels' error must cover the gap to 96 labels nine times in ten."""
    ratios = []
    for seed in seeds:
        network, forward, times = draw(seed, saddles=False)
        observe = {"f": lambda p, forward=forward, x=network.data[0]: forward(p, x)}
        observers, solver = Observers(network, observe), Solver(times, False, 0)
        few, many = (
            Survey(
                solver, network.start([width] * len(network.label_dims), "sobol", rng), "sobol", rng
            )
            for width, rng in (((8, 12, 16)[seed % 3], seed), (96, 10**6))
        )
        errors = few.label_errors(observers)
        found, true = (observed(observers, survey.base) for survey in (few, many))
        ratios.append([rms(found[name] - true[name]) / errors[name] for name in errors])
    covered, typical = np.mean(np.less(ratios, 1), (0, 2)), np.median(ratios, (0, 2))
    print(f"loss and predictions: covered {covered.round(2)}, median gap/error {typical.round(2)}")
    return covered.min() >= 0.9


if __name__ == "__main__":
    check, first, last = sys.argv[1], *map(int, sys.argv[2].split(":"))
    sys.exit(not {"saddles": saddles, "labels": labels}[check](range(first, last)))
