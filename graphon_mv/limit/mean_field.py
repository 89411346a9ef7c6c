"""How the cells feel one another: the drift and the noise, given the moments of their laws."""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from graphon_mv.checks import Array
from graphon_mv.coefficient import Coefficient
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.step import are_equal
from graphon_mv.limit.kernel_derivative import KernelDerivative
from graphon_mv.limit.matrix_layout import MatrixLayout, pack_kernels
from graphon_mv.limit.probe.refusals import refuse_hidden_entrywise_terms
from graphon_mv.limit.start import Start
from graphon_mv.objectives.entrywise import Entrywise
from graphon_mv.objectives.evaluation import Entries
from graphon_mv.objectives.features import IDENTITY, Feature
from graphon_mv.objectives.motifs.density import HomDensity
from graphon_mv.objectives.objective import Objective, Sum, as_sum
from graphon_mv.problem import Problem
from graphon_mv.stepping.walls import inner_walls


class MeanField:
    """A problem on cells: the forces DₖF(M), a user's drift and σ, for Mₖ = E[φₖ(X) | x, y].

    Moments are float64 tensors of shape (features, ..., cells). The first feature is always the
    identity, so ``moments[0]`` is Γ.
    """

    #: Whether every entrywise feature is a term of its own, so that the forces read Γ alone.
    is_separable = False
    #: Whether the whole drift comes from our own terms, which take many states at once.
    has_cheap_batches = False

    def __init__(
        self,
        problem: Problem,
        cells: Cells,
        device: torch.device | str = "cpu",
        start: Start | None = None,
        probe: bool = True,
    ) -> None:
        if probe:  # A caller with many problems of one family probes only a few.
            refuse_hidden_entrywise_terms(problem, cells, device)
        self.problem, self.cells, self.start = problem, cells, start or Start(problem, cells)
        self.drift, self.device = problem.drift, torch.device(device)
        self.entrywise, self.features = self.drift.entrywise, self.drift.features
        self._derivatives: dict[torch.Size, KernelDerivative] = {}
        self._zero = torch.zeros((), dtype=torch.float64, device=device)
        self._index, self._upper = self._tensor(cells.index.ravel()), self._tensor(cells.flat)
        self._widths = None if are_equal(cells.widths) else self._tensor(cells.widths)
        blocks = cells.blocks
        self._block_index = self._tensor(cells.index[: blocks.size, : blocks.size])
        self._block_widths = None if are_equal(blocks.widths) else self._tensor(blocks.widths)
        self._layout: MatrixLayout | None = None
        is_users = holds_users_function(self.drift.potential)
        self.has_cheap_batches = self.drift.is_gradient and not is_users
        # A user's own function has no place for a label of weight 0.
        self._interpolates = bool(cells.tracers) and is_users
        terms = as_sum(self.drift.potential).terms
        self._coupled = Sum([each for each in terms if not _is_entrywise(each[1])], 0)
        self.is_separable = set(self._coupled.features) <= {IDENTITY}
        #: The DₖF of those features, if so.
        self._weights = [
            sum(scale for scale, term in terms if feature in term.features)
            for feature in self.entrywise
        ]
        if problem.diffusion.depends_on_graphon:
            self._on_equal_cells("sigma")

    def partials(self, moments: Tensor) -> Tensor:
        """DₖF(M), in the shape of ``moments``. It keeps buffers, so it serves one run."""
        derivative = self.kernel_derivative(moments)
        return derivative(moments) if derivative else self.unbuffered_partials(moments)

    def kernel_derivative(self, like: Tensor) -> KernelDerivative | None:
        """What gives `partials` several times faster, if the forces read Γ alone."""
        is_followed = like.requires_grad or (
            self._widths is not None and self._widths.requires_grad
        )
        if is_followed or self._interpolates or not self.is_separable:
            return None
        if like.shape not in self._derivatives:
            self._derivatives[like.shape] = KernelDerivative(
                self._coupled, self._weights, self._index, self._upper, self._widths, like
            )
        return self._derivatives[like.shape]

    def unbuffered_partials(self, moments: Tensor) -> Tensor:
        """`partials` for an object that may be copied, or shared between threads or processes."""
        kernels, widths = self._kernels(moments), self._widths
        if self._interpolates:
            size, widths = self.cells.blocks.size, self._block_widths
            kernels = {feature: kernel[..., :size, :size] for feature, kernel in kernels.items()}
        partials = self.drift.potential.partials_at(kernels, widths)
        wholes = [partials.get(f, self._zero).expand_as(kernel) for f, kernel in kernels.items()]
        return pack_kernels(torch.stack(wholes), self.cells, self._upper)

    def sigma(self, t: float, gamma: Tensor) -> Tensor:
        """σ in each cell, in the shape (..., cells) of ``gamma``, which stands for X too."""
        if self.problem.diffusion.depends_on_entry:
            rows = gamma.reshape(-1, self.cells.count)
            return self.sigma_at(t, rows[..., None], rows).reshape(gamma.shape)
        if (level := self.problem.diffusion.without_graphon(t)) is not None:
            return torch.full_like(gamma, level)
        layout = self._on_equal_cells("sigma")
        kernels, first = gamma.reshape(-1, self.cells.count)[:, layout.index], layout.first
        levels = self.problem.diffusion(t, kernels).expand_as(kernels)
        return layout.packed(levels[:, first[:, None], first]).reshape(gamma.shape).relu()

    def sigma_at(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """σ(t, x, Γ), of shape (..., cells, k), for ``x`` of that shape or (k,).

        ``gamma`` has shape (cells,) or (runs, cells).
        """
        if (function := self.problem.diffusion.function) is None:
            return self.sigma(t, gamma)[..., None].expand(*gamma.shape, x.shape[-1])
        return self._at_entries(function, t, x, gamma).relu()

    def added_drift(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """The user's b(t, x, Γ), which the problem must have, in the shapes of `sigma_at`."""
        assert self.drift.function is not None
        return self._at_entries(self.drift.function, t, x, gamma)

    def values_per_entry(self, function: Coefficient) -> int:
        """About how many values ``function`` computes to give one in each cell."""
        return 1 if function.is_local else self._on_equal_cells(function.name).index.numel()

    def to_box(self, x: Tensor) -> Tensor:
        """From [0, 1] to the box, in the dtype of ``x``. It never rounds past the walls."""
        lo, hi = _walls(self.problem.box, x.dtype, x.device)
        return torch.lerp(lo, hi, x)

    def values(
        self, observed: Mapping[str, Objective], mean_of: Callable[[Feature], Tensor]
    ) -> dict[str, Tensor]:
        """F(M) for each of ``observed``, given Mₖ = ``mean_of(φₖ)`` of shape (..., cells)."""
        features = dict.fromkeys(f for objective in observed.values() for f in objective.features)
        kernels = {feature: mean_of(feature)[..., self._block_index] for feature in features}
        return {
            name: objective.value_at(kernels, self._block_widths).detach()
            for name, objective in observed.items()
        }

    def slope(self, objective: Objective, gammas: Array) -> float:
        """The largest L² norm of an objective's derivative at packed ``gammas``; 0 if infinite."""
        kernels = self._tensor(gammas)[..., self._block_index]
        partials = objective.partials_at(Entries({IDENTITY: kernels}), self._block_widths)
        squares = partials.derivative(kernels).expand_as(kernels).square().cpu().numpy()
        widths = self.cells.blocks.widths
        norms = np.sqrt(np.einsum("kij,i,j->k", squares, widths, widths))
        return float(np.nan_to_num(norms, posinf=0).max())

    def _at_entries(self, function: Coefficient, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        if function.is_local:
            values = function(t, x[..., None, None], gamma.flatten()[:1, None])
            return values[..., 0, 0].expand(*gamma.shape, -1)
        return self._on_equal_cells(function.name).evaluate(function, t, x, gamma)

    def _on_equal_cells(self, user: str) -> MatrixLayout:
        if self._layout is None:
            self._layout = MatrixLayout(self.cells, user, self.device)
        return self._layout

    def _kernels(self, moments: Tensor) -> dict[Feature, Tensor]:
        batch, size = moments.shape[:-1], self.cells.size
        kernels = moments.gather(-1, self._index.expand(*batch, -1)).view(*batch, size, size)
        return dict(zip(self.features, kernels.unbind(), strict=True))

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.device)


@lru_cache(maxsize=16)
def _walls(box: tuple[float, float], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):
        return [torch.tensor(wall, dtype=dtype, device=device) for wall in inner_walls(box, dtype)]


def _is_entrywise(term: Objective) -> bool:
    return isinstance(term, Entrywise) and term.features != (IDENTITY,)


def holds_users_function(objective: Objective) -> bool:
    """Whether any term is a `functional` or a user's subclass, whose insides are not known."""
    leaves = (term for term in objective.walk() if not term.parts)
    return not all(isinstance(term, HomDensity | Entrywise | Sum) for term in leaves)
