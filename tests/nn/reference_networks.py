"""Two small networks whose limits are known from Galerkin and finite-volume solvers."""

import torch
from torch import cos, pi, tanh

from graphon_mv.nn import Edges, Network, Neurons

TIMES = [0, 0.5, 1, 2, 4]
DEEP_LOSS = [0.271713, 0.174627, 0.155887, 0.145896, 0.141266]
DEEP_WIDE_LOSS = [0.266093, 0.172801, 0.155170, 0.145543, 0.140874]
RECURRENT_LOSS = [0.321277, 0.227276, 0.204537, 0.151516, 0.120787]


def deep_forward(p, x):
    h = tanh(x[:, None] * p["U"])
    h = tanh(2 * h @ p["W1"].T / h.shape[1] + p["b"])
    return (p["a"] * tanh(2 * h @ p["W2"].T / h.shape[1])).mean(1)


def deep_loss(p, x, y):
    return (deep_forward(p, x) - y).square().mean() / 2


def deep(loss=deep_loss, **edges):
    """Three layers, to be solved at widths (4, 3, 2) on a grid."""
    edges = {"sigma": 0.5, "box": (-1, 1)} | edges

    def init(u, v, w):
        return {
            "U": Neurons(3 * u[:, 0]),
            "W1": Edges(0.8 * cos(pi * (v - 2 * u.T)), **edges),
            "b": Neurons(v[:, 0] - 0.5),
            "W2": Edges(0.8 * cos(pi * (w - v.T)), **edges),
            "a": Neurons(4 * w[:, 0] - 1),
        }

    x = (2 * torch.arange(8.0, dtype=torch.float64) - 7) / 4
    return Network(init, loss, label_dims=(1, 1, 1), data=(x, torch.sin(2 * x)))


def recurrent(sigma=0.5):
    """One directed kernel that is used three times, to be solved at width 2 on a grid."""

    def init(u):
        kernel = Edges(0 * (u - u.T), spread=0.5, sigma=sigma, box=(-1, 1))
        return {"W": kernel, "u": u[:, 0]}

    def loss(p, x, y):
        h = x.new_zeros(len(x), len(p["u"]))
        for inputs in x.T:
            h = tanh(2 * h @ p["W"].T / h.shape[1] + 2 * p["u"] * inputs[:, None])
        return ((4 * cos(pi * p["u"]) * h).mean(1) - y).square().mean() / 2

    x = torch.tensor([[1.0, a, b] for a in (1, -1) for b in (1, -1)])
    return Network(init, loss, label_dims=1, data=(x, x[:, 1] / 2))
