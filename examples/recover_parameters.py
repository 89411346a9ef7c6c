"""Can σ and the weight c of c·triangle - edge be recovered from one observed run?

The limit is fitted to the run's mean weights within and across two communities, by descent on its
gradients. The central limit theorem for those two means then gives the standard errors.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import graphon_mv as gmv

TRUTH, TIME = np.array([0.25, 1.0]), 1.0


def model(sigma: float | torch.Tensor, c: float | torch.Tensor) -> gmv.Problem:
    start = [[0.1, 0.9], [0.9, 0.1]]
    return gmv.Problem(c * gmv.triangle() - gmv.edge(), start, sigma=sigma, box=(0, 1))


def means(w: torch.Tensor) -> torch.Tensor:
    """The mean weights within and across the two halves of the vertices."""
    half = torch.arange(len(w)) < len(w) / 2
    same = half[:, None] == half
    return torch.stack([(2 * w * same).mean(), (2 * w * ~same).mean()])


def limit_means(theta: torch.Tensor) -> torch.Tensor:
    return means(gmv.differentiable_limit(model(*theta), TIME, tolerance=1e-5)[-1])


def standard_errors(theta: torch.Tensor, n: int) -> np.ndarray:
    """By the delta method. The variance of the two means' sum gives their covariance."""
    within, across = (gmv.functional(lambda w, k=k: means(w)[k]) for k in (0, 1))
    observe = {"within": within, "across": across, "sum": within + across}
    clt = gmv.fluctuations(model(*theta.tolist()), TIME, observe=observe, labels="grid")
    a, b, total = clt.entry_variance.to_numpy().ravel() / n**2
    covariance = np.array([[a, (total - a - b) / 2], [(total - a - b) / 2, b]])
    inverse = torch.autograd.functional.jacobian(limit_means, theta).inverse().numpy()
    return np.sqrt(np.diag(inverse @ covariance @ inverse.T))


def main(n: int = 128) -> tuple[np.ndarray, np.ndarray]:
    run = gmv.pnsgd(model(*TRUTH), TIME, n=n, step=1e-3, scheme="bridge", rng=0)
    observed = means(torch.tensor(run.weights.to_numpy()[-1]))

    logs = torch.tensor([0.4, 0.7], dtype=torch.float64).log().requires_grad_()
    optimiser, path = torch.optim.LBFGS([logs], line_search_fn="strong_wolfe"), []

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        path.append(logs.detach().exp().numpy())
        value = (limit_means(logs.exp()) - observed).square().sum()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    estimate = logs.detach().exp()
    errors = standard_errors(estimate, n)
    for name, value, error, truth in zip(("σ", "c"), estimate, errors, TRUTH, strict=True):
        print(f"{name} = {value:.4f} ± {error:.4f}, and in truth {truth:g}.")

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for ax in panels:
        ax.plot(*np.transpose(path), ".-", color="0.6", label="descent")
        ax.errorbar(*estimate, *2 * errors[::-1], "o", label="estimate, ± 2 standard errors")
        ax.plot(*TRUTH, "k*", label="truth", zorder=3)
        ax.set(xlabel="σ", ylabel="$c$")
    xlim, ylim = estimate.numpy()[:, None] + errors[:, None] * [-5, 5]
    panels[1].set(xlim=xlim, ylim=ylim)
    panels[0].legend(frameon=False, fontsize="small")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/recover_parameters.png", dpi=300)
    return estimate.numpy(), errors


if __name__ == "__main__":
    main()
