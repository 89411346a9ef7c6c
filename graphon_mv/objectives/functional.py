"""A user's torch function of the whole matrix, as an objective."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from graphon_mv.checks import brief
from graphon_mv.graphons.functions import function_name
from graphon_mv.graphons.step import equal_refinement
from graphon_mv.objectives.entrywise import Entrywise
from graphon_mv.objectives.evaluation import Kernels, Partials, Weight, distinct
from graphon_mv.objectives.features import IDENTITY, Feature, as_feature
from graphon_mv.objectives.objective import Objective
from graphon_mv.objectives.user_derivative import DifferentiableFunction


class Functional(Objective):
    """F(M) = fn(M₁, …, Mₖ) on equal cells, with DₖF by autograd."""

    def __init__(self, fn: Callable[..., Any], arguments: tuple[Feature, ...]) -> None:
        self.features, self._arguments = distinct(arguments), arguments
        listed = "" if arguments == (IDENTITY,) else f", features={list(arguments)}"
        self._user = DifferentiableFunction(fn, f"functional({function_name(fn)}{listed})")

    def evaluate(self, kernels: Kernels) -> Tensor:
        moments = [kernels.moments[feature] for feature in self.features]
        return self._values(moments, kernels.widths).view(*moments[0].shape[:-2], 1, 1)

    def add_partials(self, kernels: Kernels, weight: Weight, partials: Partials) -> None:
        from graphon_mv.native.transposes import add_transpose  # It loads numba.

        moments = [kernels.moments[feature] for feature in self.features]
        # A lone matrix sheds its stack, whose views would lengthen both passes of autograd.
        bare = [moment.squeeze(0) if moment.ndim == 3 else moment for moment in moments]
        gradients = self._user.gradients(lambda *at: self._values(at, kernels.widths), bare)
        for feature, moment, found in zip(self.features, moments, gradients, strict=True):
            gradient = found.view_as(moment)
            if kernels.widths is not None:
                partials.add(feature, weight / 2, add_transpose(gradient) / kernels.areas())
                continue
            scale = weight * gradient.size(-1) ** 2 / 2
            if feature in partials or isinstance(scale, Tensor):
                partials.add(feature, scale, add_transpose(gradient))
            else:  # This spares a pass over the matrix.
                partials[feature] = add_transpose(gradient, scale)

    def __repr__(self) -> str:
        return self._user.name

    def _values(self, moments: Sequence[Tensor], widths: Tensor | None) -> Tensor:
        """One number for a matrix, or a row of them for a stack."""
        if widths is not None:
            blocks = _refinement(widths, repr(self))
            moments = [moment[..., blocks, :][..., blocks] for moment in moments]
        arguments = [moments[self.features.index(feature)] for feature in self._arguments]
        if arguments[0].ndim == 2:
            return self._value(*arguments)
        calls = zip(*(stack.flatten(0, -3) for stack in arguments), strict=True)
        return torch.stack([self._value(*call) for call in calls])

    def _value(self, *matrices: Tensor) -> Tensor:
        value = self._user(*matrices)
        if value.numel() != 1:
            raise ValueError(
                f"{self} must return one number, got shape {tuple(value.shape)}. Average it with "
                ".mean(), or use entrywise() for a function of each entry."
            )
        return value.reshape(()) if value.ndim else value


def functional(fn: Callable[..., Any], *, features: Sequence[Any] | None = None) -> Objective:
    """R(W) = fn(W), or fn(φ₁(W), …, φₖ(W)) with features. DR comes from autograd.

    Parameters
    ----------
    fn : callable
        A torch function of one n×n matrix for each feature, which gives one number. It gets equal
        cells, and should work at any n and average rather than sum.
    features : sequence, optional
        The φ: torch functions of an entry, whole numbers k for Wᵏ, or ``entropy()`` for h.
        By default, W itself. Whatever ``fn`` would do to single entries belongs here, since in
        the limit an entry is random and E φ(X) is not φ(E X).

    Examples
    --------
    >>> spread = functional(lambda w, w2: w2.mean() - w.mean() ** 2, features=[1, 2])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a torch function of the matrix, got {brief(fn)}.")
    if features is None:
        return Functional(fn, (IDENTITY,))
    listed = features if isinstance(features, list | tuple | range) else [features]
    if not listed:
        raise ValueError("features is empty. List one for each argument of fn, or leave it out.")
    listed = [f.features[0] if isinstance(f, Entrywise) else f for f in listed]
    return Functional(fn, tuple(as_feature(f, f"features[{k}]") for k, f in enumerate(listed)))


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _refinement(widths: Tensor, user: str) -> Tensor:
    """The block of each equal cell. An engine passes the same ``widths`` on every step."""
    if widths.requires_grad:
        raise ValueError(f"{user} gets equal cells, so it has no gradient in widths. Detach them.")
    return torch.from_numpy(equal_refinement(widths.cpu().numpy(), user)).to(widths.device)
