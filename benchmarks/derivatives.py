"""DR of four motifs, beside torch autograd through ``einsum``. Both work in float64."""

from functools import partial

import torch
from timing import Row, in_turns
from torch import Tensor

import graphon_mv as gmv

#: The objective, its sum as an einsum, and the large n.
MOTIFS = {
    "triangle": (gmv.triangle(), "ab,bc,ca->", 1024),
    "C4": (gmv.cycle(4), "ab,bc,cd,da->", 1024),
    "C5": (gmv.cycle(5), "ab,bc,cd,de,ea->", 1024),
    "K4": (gmv.clique(4), "ab,ac,ad,bc,bd,cd->", 256),
}


def by_autograd(equation: str, matrix: Tensor) -> Tensor:
    """n²·∇Rₙ. These motifs need no symmetrising, so the peer is spared it."""
    leaf = matrix.detach().requires_grad_()
    vertices = len(set(filter(str.isalpha, equation)))
    total = torch.einsum(equation, *[leaf] * (equation.count(",") + 1))
    return torch.autograd.grad(total / len(matrix) ** (vertices - 2), leaf)[0]


def run(quick: bool) -> list[Row]:
    """(job, our seconds, peer's name, peer's seconds) for each motif and size."""
    rows = []
    generator = torch.Generator().manual_seed(0)
    for name, (objective, equation, large) in MOTIFS.items():
        for n in (16, large // 2) if quick else (16, 64, large // 2, large):
            noise = torch.rand(n, n, dtype=torch.float64, generator=generator)
            matrix = (noise + noise.T) / 2
            ours, peer = (
                partial(objective.derivative, matrix),
                partial(by_autograd, equation, matrix),
            )
            torch.testing.assert_close(ours(), peer())
            ours_took, peer_took = in_turns({0: ours, 1: peer}, 2 if quick else 5).values()
            rows.append((f"DR of {name}, n = {n}", ours_took, "torch autograd", peer_took))
    return rows
