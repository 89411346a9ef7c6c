"""Reading an SDE object, and its options, as torchsde defines them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from graphon_mv import checks
from graphon_mv.coefficient import Unreadable, fails

_METHODS = {"drift": "f", "diffusion": "g", "drift_and_diffusion": "f_and_g"}
#: torchsde's options that are switched off by default. Left off, they ask for nothing.
_SWITCHES = "adaptive", "logqp", "extra", "options"
_OTHER_OPTIONS = "rtol", "atol", "dt_min", "extra_solver_state"


class Coefficients:
    """f and g of an Itô SDE with diagonal noise, as functions of (t, y).

    Results outlive the next call, so they are copied until ``sde`` shows that it reuses no buffer.
    """

    def __init__(self, sde: Any, names: Mapping[str, str] | None, y0: Tensor) -> None:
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
        methods: Any = [getattr(sde, names.get(role, own), None) for role, own in _METHODS.items()]
        self._f, self._g, self._f_and_g = methods
        self._joint = callable(self._f_and_g) and ("drift_and_diffusion" in names or not names)
        if not self._joint and not (callable(self._f) and callable(self._g)):
            raise TypeError("sde must have the methods f(t, y) and g(t, y), or f_and_g(t, y).")
        self._shape, self._dtype, self._device = y0.shape, y0.dtype, y0.device
        self._is_cpu, self._copies = y0.is_cpu, True
        self._last: tuple[Tensor, ...] = ()

    def drift(self, t: Tensor, y: Tensor) -> Tensor:
        """f."""
        value = self._like_state("drift", self._f_and_g(t, y)[0] if self._joint else self._f(t, y))
        return value.clone() if self._copies else value

    def diffusion(self, t: Tensor, y: Tensor) -> Tensor:
        """g."""
        given = self._f_and_g(t, y)[1] if self._joint else self._g(t, y)
        value = self._like_state("diffusion", given)
        return value.clone() if self._copies else value

    def both(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """f and g."""
        f, g = self._f_and_g(t, y) if self._joint else (self._f(t, y), self._g(t, y))
        f, g = self._like_state("drift", f), self._like_state("diffusion", g)
        if not self._copies:
            return f, g
        self._copies = not self._last or any(map(Tensor.is_set_to, (f, g), self._last))
        self._last = (f, g) * self._copies
        return f.clone(), g.clone()

    def noise_reads_time(self, y: Tensor) -> bool:
        """Whether g fails at ``y`` without a time."""
        return fails(self.diffusion, Unreadable(), y)

    def _like_state(self, role: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"sde gave a {type(value).__name__} as its {role}. Return a tensor in the shape "
                "of y, such as torch.full_like(y, 0.5)."
            )
        if value.shape != self._shape:
            raise ValueError(
                f"sde gave a {role} of shape {tuple(value.shape)} for y of shape "
                f"{tuple(self._shape)}. Return it in the shape of y, as .expand_as(y) does."
            )
        fits = value.dtype is self._dtype and value.is_cpu is self._is_cpu
        return value if fits else value.to(self._device, self._dtype)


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
