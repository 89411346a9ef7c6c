"""`nn.limit` on 32 labels a layer, beside finite volumes with SciPy's RK45."""

import numpy as np
import torch
from scipy.integrate import solve_ivp
from sklearn.datasets import load_diabetes
from threadpoolctl import threadpool_limits
from timing import Row, against, in_turns

import graphon_mv as gmv

TIMES, LABELS = np.linspace(0, 4, 9), 32


def finite_volumes(network: gmv.nn.Network, volumes: int = 64) -> np.ndarray:
    """The loss at `TIMES`, by central fluxes for each entry's density and one backward pass."""
    start = network.start([LABELS] * len(network.label_dims), "sobol", 0)
    faces = torch.linspace(-1, 1, volumes + 1, dtype=torch.float64)
    centres, size = (faces[1:] + faces[:-1]) / 2, 2 / volumes
    first = {name: each.start for name, each in start.trained.items()}
    for name, kernel in start.edges.items():
        below = (faces - kernel.start[..., None]) / (2 * kernel.spread) + 0.5
        first[name] = below.clamp(0, 1).diff()

    def read(flat: np.ndarray) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        parts = torch.from_numpy(flat).split([x.numel() for x in first.values()])
        state = {name: x.view(first[name].shape) for name, x in zip(first, parts, strict=True)}
        return state, {n: x @ centres if n in start.edges else x.clone() for n, x in state.items()}

    def rate(t: float, flat: np.ndarray) -> np.ndarray:
        (state, p), rates = read(flat), []
        leaves = [x.requires_grad_() for x in p.values()]
        gradients = torch.autograd.grad(network.loss(p, *network.data), leaves)
        for (name, each), gradient in zip(start.trained.items(), gradients, strict=True):
            change = -each.rate * each.scale * gradient
            if name in start.edges:
                mass, push = state[name], change[..., None] / (2 * size)
                spread = each.sigma**2 / 2 / size**2
                flux = (push + spread) * mass[..., :-1] + (push - spread) * mass[..., 1:]
                change = -torch.nn.functional.pad(flux, (1, 1)).diff()
            rates.append(change.ravel())
        return torch.cat(rates).numpy()

    flat = torch.cat([x.ravel() for x in first.values()]).numpy()
    with threadpool_limits(1, "blas"):  # NumPy's threads would fight torch's.
        path = solve_ivp(rate, (0, TIMES[-1]), flat, t_eval=TIMES, rtol=1e-4, atol=1e-5).y
    return np.array([network.loss(read(y.copy())[1], *network.data).item() for y in path.T])


def rows(quick: bool = False) -> list[Row]:
    """Our default call also finds its errors and tests for a saddle. The peer does neither."""
    network = gmv.nn.mlp(*load_diabetes(return_X_y=True), task="regression", depth=3, sigma=0.5)
    found = {}
    runs = {
        "ours": lambda: found.update(ours=gmv.nn.limit(network, TIMES, widths=LABELS, rng=0)),
        "finite volumes, SciPy": lambda: found.update(peer=finite_volumes(network)),
    }
    seconds = in_turns(runs, rounds=1 if quick else 2)
    ours, gap = found["ours"], np.abs(found["peer"] - found["ours"]["loss"].values).max()
    print(f"The loss's error: ours {ours['loss_error'].max():.0e}, the peer's {gap:.0e}")
    return against("nn.limit, diabetes, 3 layers of 32 labels", seconds.pop("ours"), seconds)


if __name__ == "__main__":
    print(*rows(), sep="\n")
