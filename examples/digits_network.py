"""A limit on a few labels reads handwritten digits as a wide network does after noisy SGD."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits

import graphon_mv as gmv


def main(labels: int = 32, clones: tuple[int, ...] = (1, 4, 16), time: float = 6) -> list[float]:
    images, digits = load_digits(return_X_y=True)
    is_new = np.arange(len(digits)) % 4 == 0
    network = gmv.nn.mlp(images[~is_new], digits[~is_new])
    times, same_labels = np.linspace(0, time, 13), {"widths": labels, "rng": 0}
    limit = gmv.nn.limit(network, times, tolerance=1e-3, label_error=False, **same_labels)
    runs = [
        gmv.nn.train(
            network, times, clones=k, step=0.05 / k, batch=64, dtype=torch.float32, **same_labels
        )
        for k in clones
    ]
    predicted, trained = (network.predict(each, images[is_new]) for each in (limit, runs[-1]))
    pairs = (predicted, digits[is_new]), (trained, digits[is_new]), (predicted, trained)
    shares = [float(np.mean(a == b)) for a, b in pairs]
    print(f"Of new digits the limit reads {shares[0]:.1%}, and the widest network {shares[1]:.1%}.")
    print(f"They agree on {shares[2]:.1%}.")

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    gmv.plot.losses(limit, runs, ax=axes[0]).set_yscale("log")
    gmv.plot.layers(limit, runs[-1], ax=axes[1:])
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/digits_network.png", dpi=200)
    return shares


if __name__ == "__main__":
    main()
