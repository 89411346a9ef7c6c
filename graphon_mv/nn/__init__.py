"""Noisy SGD on wide deep networks, and its limit as the widths grow."""

from graphon_mv.nn.kinds import Edges, Neurons, Shared
from graphon_mv.nn.limit import limit
from graphon_mv.nn.mlp import mlp
from graphon_mv.nn.network import Network
from graphon_mv.nn.results import parameters
from graphon_mv.nn.study import convergence_study
from graphon_mv.nn.train import train

__all__ = [
    "Edges",
    "Network",
    "Neurons",
    "Shared",
    "convergence_study",
    "limit",
    "mlp",
    "parameters",
    "train",
]
