"""Reading an SDE object, and its options, as torchsde defines them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from graphon_mv import checks


class Coefficients(NamedTuple):
    """f, g and the pair (f, g), as functions of (t, y)."""

    drift: Callable[[Tensor, Tensor], Tensor]
    diffusion: Callable[[Tensor, Tensor], Tensor]
    both: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


_METHODS = {"drift": "f", "diffusion": "g", "drift_and_diffusion": "f_and_g"}
#: torchsde's options that are switched off by default. Left off, they ask for nothing.
_SWITCHES = "adaptive", "logqp", "extra", "options"
_OTHER_OPTIONS = "rtol", "atol", "dt_min", "extra_solver_state"


def coefficients(sde: Any, names: Mapping[str, str] | None) -> Coefficients:
    """The coefficients of an Itô SDE with diagonal noise."""
    _require_diagonal_ito(sde)
    if not isinstance(names, Mapping | None):
        raise TypeError(
            f"names must be a dict such as {{'drift': 'h'}}, got {checks.brief(names)}."
        )
    names = dict(names or {})
    for role, name in names.items():
        checks.choice("Each key of names", role, _METHODS)
        if not callable(getattr(sde, str(name), None)):
            raise ValueError(f"names gives {name!r} as the {role}, but sde has no such method.")
    f: Any
    g: Any
    both: Any
    f, g, both = (getattr(sde, names.get(role, name), None) for role, name in _METHODS.items())
    joint = callable(both) and ("drift_and_diffusion" in names or not names)
    if not joint and not (callable(f) and callable(g)):
        raise TypeError("sde must have the methods f(t, y) and g(t, y), or f_and_g(t, y).")

    def drift(t: Tensor, y: Tensor) -> Tensor:
        return _like_state("drift", both(t, y)[0] if joint else f(t, y), y)

    def diffusion(t: Tensor, y: Tensor) -> Tensor:
        return _like_state("diffusion", both(t, y)[1] if joint else g(t, y), y)

    def pair(t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        first, second = both(t, y) if joint else (f(t, y), g(t, y))
        return _like_state("drift", first, y), _like_state("diffusion", second, y)

    return Coefficients(drift, diffusion, pair)


def refuse_other_options(method: str | None, options: Mapping[str, Any]) -> None:
    """Refuse whatever asks for more than Euler's method with fixed steps."""
    if method not in (None, "euler"):
        raise ValueError(
            f"method={method!r} has no rule for walls. Use method='euler', and choose the wall "
            "rule with scheme=."
        )
    for name, value in options.items():
        if name not in _SWITCHES + _OTHER_OPTIONS:
            raise TypeError(
                f"sdeint got an unexpected keyword {name!r}. It takes box, scheme, bm, method, dt, "
                "names, local_times and rng."
            )
        if value is not None and (value or name not in _SWITCHES):
            raise ValueError(
                f"{name}={value!r:.40} is an option of torchsde that sdeint does not have: it "
                "takes Euler steps of at most dt. Leave it out."
            )


def _require_diagonal_ito(sde: Any) -> None:
    if not hasattr(sde, "noise_type") or not hasattr(sde, "sde_type"):
        raise TypeError(
            "sde must have the attributes noise_type = 'diagonal' and sde_type = 'ito', as for "
            f"torchsde, got {checks.brief(sde)}."
        )
    if sde.noise_type != "diagonal":
        raise ValueError(
            f"sde.noise_type is {sde.noise_type!r}, but the wall rules need independent noise in "
            "each coordinate. Use 'diagonal', with g in the shape of y."
        )
    if sde.sde_type != "ito":
        raise ValueError(
            f"sde.sde_type is {sde.sde_type!r}, but sdeint integrates Itô equations. "
            "Add g·∂g/∂y / 2 to the drift, and use 'ito'."
        )


def _like_state(role: str, value: Any, y: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"sde gave a {type(value).__name__} as its {role}. Return a tensor in the shape of y, "
            "such as torch.full_like(y, 0.5)."
        )
    if value.shape != y.shape:
        raise ValueError(
            f"sde gave a {role} of shape {tuple(value.shape)} for y of shape {tuple(y.shape)}. "
            "Return it in the shape of y, as .expand_as(y) does."
        )
    return value if value.dtype is y.dtype and value.is_cpu is y.is_cpu else value.to(y)
