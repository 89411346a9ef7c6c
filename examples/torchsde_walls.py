"""To keep a torchsde model above a wall, is it enough to clip after each step?

Take dY = -Y dt + dB + dL from Y = 0, with a wall at 0. Y has the law of the absolute value of an
Ornstein-Uhlenbeck process, so E Y(t) = √((1 - exp(-2t))/π).
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torchsde

import graphon_mv as gmv


class OrnsteinUhlenbeck(torch.nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return -y

    def g(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(y)


def main(paths: int = 50_000, steps: int = 200) -> dict[str, float]:
    sde, y0 = OrnsteinUhlenbeck(), torch.zeros(paths, 1)
    ts, dt = np.linspace(0, 2, steps + 1), 2 / steps
    bm = torchsde.BrownianInterval(0.0, 2.0, size=y0.shape, dt=dt, entropy=0)
    ys = {
        scheme: gmv.sdeint(sde, y0, ts, box=(0, None), scheme=scheme, bm=bm, dt=dt, rng=0)
        for scheme in ("bridge", "projection")
    }
    exact = np.sqrt(-np.expm1(-2 * ts) / np.pi)
    means = {scheme: y[-1].mean().item() for scheme, y in ys.items()}
    print(
        f"E Y(2) is {exact[-1]:.3f}. Clipping gives {means['projection']:.3f} and the bridge rule "
        f"{means['bridge']:.3f}, each ± {ys['bridge'][-1].std() / paths**0.5:.3f}."
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for label, y in zip(["bridge rule", "clipping"], ys.values(), strict=True):
        left.plot(ts, y[:, 0], linewidth=1)
        right.plot(ts, y.mean(dim=1), label=label)
    left.axhline(0, color="0.3", linewidth=0.8)
    left.set(xlabel="$t$", ylabel="$Y(t)$, on one Brownian path")
    right.plot(ts, exact, "k--", linewidth=1, label="exact")
    right.set(xlabel="$t$", ylabel=r"$\mathrm{E}\,Y(t)$")
    right.legend(frameon=False)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/torchsde_walls.png", dpi=300)
    return means


if __name__ == "__main__":
    main()
