"""A user's ``drift(t, x, gamma)`` or ``sigma(t, x, gamma)``, and what it depends on."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from graphon_mv import parameters
from graphon_mv.checks import ROUNDING
from graphon_mv.errors import CallError, UndefinedError
from graphon_mv.graphons.symmetry import worst_asymmetry
from graphon_mv.objectives.user_function import UserFunction

#: Entries at which a function is sampled, as shares of the box. They miss its ends and its middle.
_LEVELS = 0.03, 0.19, 0.37, 0.53, 0.68, 0.84, 0.98
#: `torch.vmap` costs about three calls, and gains nothing on matrices of more entries than this.
_MAPPED_FROM, _MAPPED_ENTRIES = 4, 64**2


class OverRuns:
    """Calls a function on each run's matrices: at once by `torch.vmap`, until that has failed."""

    def __init__(self) -> None:
        self._maps = True

    def __call__(self, function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
        """The stacked results for ``stacks`` that have the runs on their first axis."""
        graphons = stacks[-1]
        is_small = graphons[0].numel() <= _MAPPED_ENTRIES or not graphons.is_cpu
        if self._maps and len(graphons) >= _MAPPED_FROM and is_small:
            try:
                return torch.vmap(function)(*stacks)
            except CallError:  # It branches on a value, or leaves torch. A true fault recurs below.
                self._maps = False
        return torch.stack([function(*each) for each in zip(*stacks, strict=True)])


class Reads(NamedTuple):
    """Which arguments besides the entry may change a function's values, over some time."""

    time: bool
    graphon: bool


class Coefficient:
    """A function of the time, of entries ``x`` of shape (..., m, m) and of ``gamma``, (m, m).

    Attributes
    ----------
    signed : bool
        Whether it may be negative, as a drift may and σ may not.
    scale : float
        Its largest value so far, beside which rounding is judged.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, box: tuple[float, float], signed: bool
    ) -> None:
        self.given, self.name, self.box, self.signed = function, name, box, signed
        self.user_function = UserFunction(
            function, name, f"a function {name}(t, x, gamma) of torch tensors"
        )
        self.scale, self._over_runs = 0.0, OverRuns()
        #: Whether it has needed ``gamma`` in any call that tried without.
        self._has_read_graphon = False
        #: A size at which it works.
        self._size = 4

    def __call__(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """Its values in the shape of a symmetric ``x``, refused unless finite and symmetric."""
        return self._checked(t, x, self.unchecked(t, x, gamma))

    def of_matrices(self, t: float, w: Tensor, x: Tensor | None = None) -> Tensor:
        """Its values with each of ``w``, (runs, n, n), as ``gamma``, and by default as ``x``."""
        x = w if x is None else x
        # Runs that share x can share one call, unless it reads gamma.
        if not (x.stride(0) or self._has_read_graphon or parameters.reader().follows):
            try:
                values = self.user_function.call(as_time(t), x[0], Unreadable())
                values = values.to(x).expand_as(x[0]).detach()
            except Exception:  # If the function itself is at fault, the calls below will say so.
                self._has_read_graphon = True
            else:
                return self._checked(t, x[0], values).expand_as(x)
        shared, stacks = ((), (x, w)) if x.stride(0) else ((x[0],), (w,))
        return self._checked(t, x, self._over_runs(partial(self.unchecked, t, *shared), *stacks))

    def _checked(self, t: float, x: Tensor, values: Tensor) -> Tensor:
        if values.is_cpu:
            self._check(t, x.detach(), values.detach())
        elif not self.signed:  # Reading a GPU would stall it. A NaN stops the run later.
            return values.where(values >= 0, torch.nan)
        return values

    def unchecked(self, t: float, x: Tensor, gamma: Tensor) -> Tensor:
        """Its values in the shape of ``x``, whatever they are."""
        values = self.user_function(as_time(t), x, gamma)
        if values.numel() == 1:
            values = values.reshape(())
        elif values.shape not in (x.shape, gamma.shape):
            raise ValueError(
                f"{self.name} gave shape {tuple(values.shape)} at t = {t:g}, for x of shape "
                f"{tuple(x.shape)} and gamma of shape {tuple(gamma.shape)}. Return a number, "
                "or a tensor in the shape of either."
            )
        return values.expand_as(x)

    def sample(self, gamma: Tensor) -> tuple[Tensor, Tensor]:
        """A stack of x across the box, and weights that are unequal so that odd terms count."""
        weights = 1 + gamma.new_tensor(_LEVELS)[:, None, None]
        return self._x(gamma), weights / weights.sum()

    def small_graphons(self) -> Tensor:
        """Two unrelated graphons with no symmetry, on two blocks if it works at that size."""
        (lo, hi), small = self.box, torch.zeros(2, 2, dtype=torch.float64)
        size = self._size if self._fails(as_time(0), self._x(small), small + lo) else 2
        shares = torch.from_numpy(np.random.default_rng(0).uniform(0.1, 0.4, (2, size, size)))
        return lo + (hi - lo) * (shares + shares.mT)

    def sections(self) -> list[Callable[[Tensor], Tensor]]:
        """b or σ² as a function of the entry alone, at two unrelated times and graphons."""

        def section(t: float, gamma: Tensor, x: Tensor) -> Tensor:
            values = self.unchecked(t, x.reshape(-1, 1, 1).expand(-1, *gamma.shape), gamma)
            values = values if self.signed else values.square()
            return (values * (2 + gamma.sin())).mean(dim=(1, 2)).nan_to_num(0, 0, 0).view_as(x)

        return [partial(section, *at) for at in zip((0, 1e-3), self.small_graphons(), strict=True)]

    @cached_property
    def reads_time(self) -> bool:
        """Whether it may change by itself."""
        # Low, middling and high graphons, in case it branches on one.
        return any(self._fails(Unreadable(), self._levels, gamma) for gamma in self._levels[::3])

    def reads_graphon(self, t: float) -> bool:
        """Whether it needs ``gamma`` at this time."""
        return self._fails(as_time(t), self._levels, Unreadable())

    @cached_property
    def is_local(self) -> bool:
        """Whether it is known to be a function of the entry alone, and so needs no matrix."""
        if self.reads_time:
            return False
        one, three = (torch.zeros(size, size, dtype=torch.float64) for size in (1, 3))
        if any(self._fails(as_time(0), self._x(gamma), Unreadable()) for gamma in (one, three)):
            return False
        try:
            alone, among = (self.unchecked(0, self._x(gamma), gamma) for gamma in (one, three))
        except ValueError:  # It holds a matrix of its own.
            return False
        return torch.allclose(alone, among, rtol=1e-14, atol=0)

    def check_across_box(self, gamma: Tensor) -> None:
        """Refuse it at once if it is at fault for the start ``gamma`` and any of a few entries."""
        self._size = len(gamma)
        self(0, self._x(gamma, (0, *_LEVELS, 1)), gamma)

    @property
    def _levels(self) -> Tensor:
        return self._x(torch.zeros(self._size, self._size, dtype=torch.float64))

    def _x(self, gamma: Tensor, levels: tuple[float, ...] = _LEVELS) -> Tensor:
        lo, hi = self.box
        entries = gamma.new_tensor([lo * (1 - level) + hi * level for level in levels])
        return entries[:, None, None].expand(-1, *gamma.shape)

    def _fails(self, *arguments: Any) -> bool:
        return fails(self.user_function.call, *arguments)

    def _check(self, t: float, x: Tensor, values: Tensor) -> None:
        lowest, highest = map(float, values.aminmax())
        size = max(self.scale, highest, -lowest)
        least = -np.inf if self.signed else -ROUNDING * size
        if not (least <= lowest and highest - lowest < np.inf):
            wrong = ~(values.isfinite() & (values >= least))
            first = tuple(wrong.nonzero()[0].tolist())
            raise UndefinedError(
                f"{self.name} gave {values[first]:g} {_place(t, x, first)}.",
                f"It must stay finite{' and at least 0' * (not self.signed)} on box={self.box}.",
            )
        self.scale = size
        if at := worst_asymmetry(values.numpy(), scale=size):
            raise ValueError(
                f"{self.name} gave {values[at]:g} {_place(t, x, at)}, but "
                f"{values.mT[at]:g} in its mirror image. It must be symmetric: for a value d of "
                "each vertex, use d[:, None] + d."
            )


def takes_entry(function: Any) -> bool:
    """Whether a function for σ is ``sigma(t, x, gamma)``, and not ``sigma(t, gamma)``."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return False
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    given = [each for each in signature.parameters.values() if each.kind in kinds]
    return len(given) > 2 and (given[2].default is given[2].empty or given[1].name == "x")


def as_time(t: float) -> Tensor:
    """The time as a user's function gets it."""
    return torch.scalar_tensor(t, dtype=torch.float64, device="cpu")


def _place(t: float, x: Tensor, at: tuple[int, ...]) -> str:
    entry = f" in entry {at[-2:]} of {x.shape[-1]} a side," * (x.shape[-1] > 1)
    return f"at t = {t:g},{entry} where x = {x[at]:g}"


class Unreadable:
    """An argument that supports nothing, so that a result proves that it was not read."""

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError

    def __bool__(self) -> NoReturn:
        raise TypeError


def fails(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether a user's function gives no numbers. With an `Unreadable` argument, it reads that."""
    try:
        torch.as_tensor(function(*arguments))
    except Exception:  # If the function itself is at fault, a true call will say so.
        return True
    return False
