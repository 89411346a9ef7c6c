"""How the cells feel one another: the drift and the noise, given the moments of their laws."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import are_equal, equal_refinement
from graphon_mv.limit.probe.refusals import refuse_hidden_entrywise_terms
from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.problem import Problem


class MeanField:
    """The drift -Σₖ DₖF(M)(x, y)·φₖ′(X) and the noise σ(t, Γ), for Mₖ = E[φₖ(X) | x, y].

    Moments are float64 tensors of shape (features, ..., cells). The first feature is always the
    identity, so ``moments[0]`` is Γ.
    """

    def __init__(self, problem: Problem, cells: Cells, device: torch.device | str = "cpu") -> None:
        refuse_hidden_entrywise_terms(problem, cells, device)
        self.problem, self.cells = problem, cells
        #: The features through which the drift depends on X itself.
        self.entrywise: tuple[Feature, ...] = tuple(
            feature for feature in problem.objective.features if feature is not IDENTITY
        )
        self.features = (IDENTITY, *self.entrywise)
        self._derivatives: dict[torch.Size, Callable[[Tensor], Tensor]] = {}
        self._zero = torch.zeros((), dtype=torch.float64, device=device)
        self._index = torch.tensor(cells.index.ravel(), device=device)
        self._upper = torch.tensor(cells.upper[0] * cells.size + cells.upper[1], device=device)
        self._widths = (
            None if are_equal(cells.widths) else torch.tensor(cells.widths, device=device)
        )
        if callable(problem.sigma):
            blocks = equal_refinement(cells.widths, "sigma")
            first = np.searchsorted(blocks, np.arange(cells.size))
            self._refined = torch.tensor(cells.index[np.ix_(blocks, blocks)], device=device)
            self._unrefined = torch.tensor(
                first[cells.upper[0]] * len(blocks) + first[cells.upper[1]], device=device
            )

    def value(self, moments: Tensor) -> Tensor:
        """F(M), of shape (...)."""
        return self.problem.objective.value_at(self._kernels(moments), self._widths)

    def partials(self, moments: Tensor) -> Tensor:
        """DₖF(M), in the shape of ``moments``. It keeps buffers, so it serves one run."""
        if not self.entrywise and self._widths is None and not moments.requires_grad:
            if (shape := moments.shape) not in self._derivatives:
                self._derivatives[shape] = self._plain_derivative(moments)
            return self._derivatives[shape](moments)
        return self.unbuffered_partials(moments)

    def unbuffered_partials(self, moments: Tensor) -> Tensor:
        """`partials` for an object that may be copied, or shared between threads or processes."""
        kernels = self._kernels(moments)
        partials = self.problem.objective.partials_at(kernels, self._widths)
        wholes = [partials.get(f, self._zero).expand_as(kernel) for f, kernel in kernels.items()]
        return torch.stack(wholes).flatten(-2).gather(-1, self._upper.expand_as(moments))

    def drift(self, partials: Tensor, x: Tensor) -> Tensor:
        """The drift at values ``x`` of shape (..., cells, k). Without entrywise terms, k is 1."""
        drift = partials[0].unsqueeze(-1).neg()
        for k, feature in enumerate(self.entrywise, start=1):
            # addcmul would not vectorise with two operands that broadcast.
            drift = (partials[k].unsqueeze(-1).neg() * feature.slope(x)).add_(drift)
        return drift

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        """σ in each cell, in the shape (..., cells) of ``gamma``."""
        if not callable(self.problem.sigma):
            return torch.full_like(gamma, self.problem.sigma)
        kernels = gamma.reshape(-1, self.cells.count)[:, self._refined]
        levels = self.problem.sigma_at(t, kernels).expand_as(kernels)
        return levels.flatten(-2)[:, self._unrefined].reshape(gamma.shape)

    def _plain_derivative(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """Γ ↦ DR(Γ) on equal cells, by the finite system's plan, which is several times faster."""
        batch, size = like.shape[:-1], self.cells.size
        unpack = self._index.expand(*batch, -1)
        entries = like.new_empty(unpack.shape)
        matrices = entries.view(-1, size, size)
        pack = (
            size**2 * torch.arange(len(matrices), device=like.device).view(*batch, 1) + self._upper
        )
        gradient = Gradient(self.problem.objective, matrices, None, None)

        def derivative(gamma: Tensor) -> Tensor:
            torch.gather(gamma, -1, unpack, out=entries)
            upper, constant, _ = gradient(matrices)
            assert upper is not None
            return upper.take(pack).add_(constant)

        return derivative

    def _kernels(self, moments: Tensor) -> dict[Feature, Tensor]:
        batch, size = moments.shape[:-1], self.cells.size
        kernels = moments.gather(-1, self._index.expand(*batch, -1)).view(*batch, size, size)
        return dict(zip(self.features, kernels.unbind(), strict=True))
