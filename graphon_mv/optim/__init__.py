"""Projected noisy SGD as a torch optimizer."""

from graphon_mv.optim.pnsgd import PNSGD

__all__ = ["PNSGD"]
