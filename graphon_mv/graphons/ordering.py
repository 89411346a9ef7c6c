"""Grouping and ordering vertices by how alike their rows are."""

import numpy as np
import torch
from scipy.cluster import hierarchy

from graphon_mv import checks
from graphon_mv.checks import Array
from graphon_mv.graphons.convert import GraphonLike, as_step_graphon
from graphon_mv.graphons.step import StepGraphon
from graphon_mv.tensors import plain_torch

_DIRECTIONS = 24


@plain_torch()
def vertex_order(graphon: GraphonLike, *, by: str = "blocks") -> Array:
    """An order of the vertices that makes structure visible, for `StepGraphon.permuted`.

    Parameters
    ----------
    by : {"blocks", "degree"}
        "blocks" puts vertices with similar rows side by side, which shows communities and
        multipartite structure alike. "degree" sorts by rising degree.
    """
    checks.choice("by", by, ["blocks", "degree"])
    kernel = as_step_graphon(graphon)
    if by == "degree" or kernel.size <= 2:
        return np.argsort(kernel.degrees(), kind="stable")
    points = _coordinates(kernel)
    tree = hierarchy.ward(points)
    # Each fork of the tree is turned to follow the rows' main direction of variation.
    groups = {vertex: ([vertex], height) for vertex, height in enumerate(points[:, 0])}
    for fork, children in enumerate(tree[:, :2].astype(int), start=kernel.size):
        low, high = sorted(map(groups.pop, children), key=lambda group: group[1] / len(group[0]))
        groups[fork] = low[0] + high[0], low[1] + high[1]
    return np.array(groups[fork][0])


def clusters(kernel: StepGraphon, most: int) -> Array:
    """The group, of at most ``most``, into which each block falls."""
    if kernel.size <= most:
        return np.arange(kernel.size)
    return hierarchy.fcluster(hierarchy.ward(_coordinates(kernel)), most, "maxclust") - 1


def _coordinates(kernel: StepGraphon) -> Array:
    """Each row's leading principal components, which keep its structure and little of its noise."""
    rows = torch.from_numpy(kernel.values * np.sqrt(kernel.widths))
    rows -= rows.mean(dim=0)
    rows /= rows.abs().max().clamp(min=1e-300)
    basis = torch.from_numpy(np.random.default_rng(0).normal(size=(kernel.size, _DIRECTIONS)))
    for _ in range(6):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    directions, strengths, _ = torch.linalg.svd(rows @ basis, full_matrices=False)
    # Noise gives a plateau of strengths, and the weakest one kept measures its height.
    noise = strengths[-1] if kernel.size > _DIRECTIONS else 0
    points = (directions * (strengths**2 - noise**2).sqrt()).numpy()
    return points if points[:, 0] @ kernel.degrees() >= 0 else -points
