"""The kinds of trained parameter, by their number of wide axes.

Each moves by P ← clip(P - τ·rate·(n·∂R/∂P + decay·P) + σ√τ·Z), where n is the product of its wide
sizes. Only `Edges` have noise and walls: on the others, noise would not average out.
"""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch

from graphon_mv import checks
from graphon_mv.box import finite_box, require_inside
from graphon_mv.objectives import kinks
from graphon_mv.objectives.features import Feature, as_feature
from graphon_mv.tensors import plain_torch


class Parameter:
    """A trained tensor, whose first `wide_axes` axes run over the neurons of layers."""

    wide_axes: ClassVar[int]

    def __init__(self, start: Any, *, rate: float = 1, decay: float = 0) -> None:
        self.start = torch.from_numpy(checks.real_array(f"{type(self).__name__}'s start", start))
        self.rate = checks.non_negative("rate", rate)
        self.decay = checks.non_negative("decay", decay)

    @property
    def scale(self) -> int:
        """The product of the wide sizes, which multiplies ∂R/∂P."""
        return self.start.shape[: self.wide_axes].numel()

    def replace(self, **changes: Any) -> Self:
        """The same parameter but for some attributes, which are not checked."""
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def settings(self) -> dict[str, Any]:
        """All but the start, as a result records it."""
        return {"kind": type(self).__name__, "rate": self.rate, "decay": self.decay}

    def __repr__(self) -> str:
        kind, *rest = self.settings().items()
        shown = ", ".join(f"{name}={value}" for name, value in rest)
        return f"{kind[1]}(<shape {tuple(self.start.shape)}>, {shown})"


class Shared(Parameter):
    """A parameter with no wide axis, such as an output bias. Its limit is an ODE.

    Parameters
    ----------
    start : array
    rate : float
        The factor on its learning rate.
    decay : float
        Weight decay: ``-rate·decay·P`` joins the drift, and the reported loss leaves it out.
    """

    wide_axes = 0


class Neurons(Parameter):
    """A parameter with a row for each neuron of one layer: a bias, or a first or last layer.

    Its limit is an ODE for each label. ``start`` has shape (width, ...), and ``rate`` and
    ``decay`` are as for `Shared`.
    """

    wide_axes = 1


class Edges(Parameter):
    """A kernel between two layers, or from a layer to itself. The loss may use it many times.

    In the limit each entry follows dX = -rate·(DR + decay·X) dt + σ dB + dL⁻ - dL⁺, and the loss
    sees the mean Γ = E[X | labels].

    Parameters
    ----------
    start : array of shape (width, width, ...)
    sigma : float
        σ ≥ 0, which ``rate`` does not scale.
    box : (float, float)
        The walls.
    spread : float
        Entries start at ``start + spread·Uniform(-1, 1)``, independently.
    rate, decay : float
        As for `Shared`.
    features : dict, optional
        Names for entrywise functions φ of the kernel, as in ``{"size": torch.abs}``. The loss finds
        φ(W) among its parameters, and in the limit E[φ(X) | labels]. It must not apply φ itself.
    """

    wide_axes = 2

    @plain_torch()
    def __init__(
        self,
        start: Any,
        *,
        sigma: float,
        box: tuple[float, float],
        spread: float = 0,
        rate: float = 1,
        decay: float = 0,
        features: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(start, rate=rate, decay=decay)
        self.sigma = checks.non_negative("sigma", sigma)
        self.spread = checks.non_negative("spread", spread)
        self.box = lo, hi = finite_box(box)
        if self.start.numel():
            for sign, suffix in (-1, " - spread"), (1, " + spread"):
                name = f"Edges's start{suffix if self.spread else ''}"
                require_inside(name, self.start.numpy() + sign * self.spread, lo, hi)
        self.start.clamp_(lo + self.spread, hi - self.spread)
        if not isinstance(features, Mapping | None):
            raise TypeError(
                "features must map names to entrywise functions, as in {'size': torch.abs}, "
                f"got {checks.brief(features)}."
            )
        self.features: dict[str, Feature] = {}
        for name, function in (features or {}).items():
            feature = as_feature(function, f"features[{name!r}]")
            feature.check_box(lo, hi)
            self.features[name] = kinks.feature_on_box(feature, self.box)

    def settings(self) -> dict[str, Any]:
        own = {"sigma": self.sigma, "box": self.box, "spread": self.spread}
        return super().settings() | own
