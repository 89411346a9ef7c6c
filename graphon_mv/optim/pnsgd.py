"""The optimizer, and the checks of its options."""

import copy
import difflib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from graphon_mv import checks
from graphon_mv.box import finite_box
from graphon_mv.checks import Seed
from graphon_mv.optim.parameter_step import (
    NO_WALLS,
    ParameterStep,
    WideAxes,
    require_parameter,
)
from graphon_mv.stepping.matrix_step import MatrixScheme, named_scheme
from graphon_mv.stepping.rounding import loses_steps

_OPTIONS = "lr", "sigma", "box", "noise", "scheme", "wide_axes"
#: What a parameter with fewer than two wide axes has in place of the optimizer's own options.
_PLAIN_DESCENT = {"sigma": 0.0, "box": NO_WALLS, "scheme": "projection"}
_OPTIONS_OF_OTHERS = "momentum", "weight_decay", "maximize", "nesterov", "dampening", "betas"


class PNSGD(torch.optim.Optimizer):
    """W ← clip(W - τ·g + σ·√τ·Z), with g = n²·(G + Gᵀ)/2 for the gradient G in ``W.grad``.

    Z is symmetric, with independent entries of variance 1 on and above the diagonal. So g is DR
    when the loss is R(W): an average over entries, such as ``(W - A).square().mean()``, and not a
    sum. For a batch of matrices, add up their losses. A parameter without a gradient stays still.

    With ``wide_axes``, a parameter belongs to a network whose loss averages over those axes. Then
    g is G times their sizes, and every entry of Z is independent.

    Parameters
    ----------
    params : iterable of tensors, or of dicts that define groups
        In the box, and float32 or float64. Without ``wide_axes`` they are symmetric matrices, of
        shape (n, n) or (..., n, n).
    lr : float
        τ. This, ``sigma`` and ``box`` are required, here or in each group.
    sigma : float
    box : (float, float)
    noise : {"gaussian", "rademacher", "uniform"}
    scheme : {"projection", "bridge", "mirror"}
    wide_axes : tuple of int, optional
        The axes that run over neurons: (0, 1) for a rectangular or directed matrix, (0,) for a
        bias or a first layer, (1,) for a last layer, and () for an output's bias. Noise on fewer
        than two would not average out, so those get none, and no walls but their group's own.
    rng : int or numpy.random.Generator, optional
        Each parameter gets its own stream of noise. `state_dict` holds the seed and the position.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        *,
        sigma: float | None = None,
        box: tuple[float, float] | None = None,
        noise: str = "gaussian",
        scheme: str = "projection",
        wide_axes: WideAxes = None,
        rng: Seed = None,
    ) -> None:
        self._steps: dict[tuple[int, int], tuple[Any, ParameterStep]] = {}
        defaults = {"lr": lr, "sigma": sigma, "box": box, "noise": noise, "scheme": scheme}
        super().__init__(params, defaults | {"wide_axes": wide_axes, "seed": checks.seed_from(rng)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._steps = {}

    def state_dict(self) -> dict[str, Any]:
        """The options, the seed and the place in the noise, as a copy that steps leave alone."""
        return copy.deepcopy(super().state_dict())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with any of the optimizer's options but ``rng``."""
        # The first group's seed is the one that `load_state_dict` restores.
        seed = (self.param_groups[0] if self.param_groups else self.defaults)["seed"]
        axes = _wide_axes(param_group.get("wide_axes", self.defaults.get("wide_axes")))
        own = _PLAIN_DESCENT if _is_narrow(axes) else {}
        super().add_param_group({"seed": seed, **own, **param_group, "wide_axes": axes})
        group, number = self.param_groups.pop(), len(self.param_groups)
        _refuse_stray_options(group)
        _clean(group)
        for place, parameter in enumerate(group["params"]):
            require_parameter(_name(number, place), parameter, group["box"], axes)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss of ``closure`` if one is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        ready = []  # Everything is checked before any parameter moves.
        for number, group in enumerate(self.param_groups):
            tau, sigma = (_not_negative(name, group[name]) for name in ("lr", "sigma"))
            for place, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    step = self._parameter_step(number, place, tau, sigma)
                    step.prepare(_name(number, place), parameter.grad, tau, sigma)
                    ready.append((step, self.state[parameter]))
        for step, state in ready:
            step.take(state)
        return loss

    def _parameter_step(self, number: int, place: int, tau: float, sigma: float) -> ParameterStep:
        """That of the last step, unless someone has changed the parameter or its group since."""
        group = self.param_groups[number]
        parameter, axes = group["params"][place], group.get("wide_axes")
        # Would rounding show within one unit of time?
        compensated = tau > 0 and loses_steps(parameter.dtype, group["box"], sigma, tau, 1 / tau)
        settings = (
            (parameter.data_ptr(), parameter.shape, parameter.dtype, torch.get_num_threads()),
            (*group["box"], group["noise"], group["scheme"], group["seed"], bool(sigma), axes),
            compensated,
            torch.is_inference_mode_enabled(),  # Buffers made in that mode are frozen outside it.
        )
        known, step = self._steps.get((number, place), (None, None))
        if step is None or known != settings or step.version != parameter._version:
            scheme = _scheme(group)
            require_parameter(_name(number, place), parameter, scheme.box, axes)
            stream = number, place, group["seed"]
            step = ParameterStep(parameter, scheme, axes, stream, compensated)
            self._steps[number, place] = settings, step
        return step


def _name(number: int, place: int) -> str:
    return f"params[{place}]" + (f" of group {number}" if number else "")


def _not_negative(name: str, value: Any) -> float:
    plain = isinstance(value, float) and math.isfinite(value)  # The full check outlasts a step.
    level = float(value) if plain else checks.number(name, value)
    if level < 0:
        raise ValueError(f"{name} must be at least 0, got {value}.")
    return level


def _wide_axes(axes: Any) -> WideAxes:
    if axes is None:
        return None
    if not isinstance(axes, tuple | list) or len(axes) > 2:
        raise TypeError(
            "wide_axes must be a tuple of at most two axes, such as (0, 1) for a layer's matrix "
            f"or (0,) for its bias, got {checks.brief(axes)}."
        )
    return tuple(map(operator.index, axes))


def _is_narrow(axes: WideAxes) -> bool:
    return axes is not None and len(axes) < 2


def _scheme(group: dict[str, Any]) -> MatrixScheme:
    is_narrow, box = _is_narrow(group.get("wide_axes")), group["box"]
    if is_narrow and group["sigma"]:
        raise ValueError(
            f"A group with wide_axes={group['wide_axes']} has sigma={group['sigma']}, but only "
            "noise on two wide axes averages out. Leave that group's sigma at 0."
        )
    is_free = is_narrow and group["scheme"] == "projection" and np.array_equal(box, NO_WALLS)
    box = NO_WALLS if is_free else finite_box(box)
    return named_scheme(group["scheme"], group["noise"], box, bool(group["sigma"]))


def _clean(group: dict[str, Any]) -> None:
    """Check a group's options, and make them plain numbers, which load with ``weights_only``."""
    for name in "lr", "sigma", "box":
        if group[name] is None:
            raise TypeError(
                f"{name} is required, as in PNSGD([W], lr=1e-3, sigma=0.25, box=(0, 1))."
            )
    group.update({name: _not_negative(name, group[name]) for name in ("lr", "sigma")})
    group.update(box=_scheme(group).box, seed=checks.seed_from(group["seed"]))


def _refuse_stray_options(group: dict[str, Any]) -> None:
    """torch lets a group carry any label, so only one that looks like an option is refused."""
    for name in group.keys() - _OPTIONS:
        if name in (*_OPTIONS_OF_OTHERS, "rng") or difflib.get_close_matches(
            name, _OPTIONS, 1, 0.7
        ):
            raise ValueError(
                f"A group of params has the option {name!r}, which would have no effect. "
                f"Its options are {', '.join(_OPTIONS)}."
            )
