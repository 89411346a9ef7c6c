"""Parameters: a user's tensors that require grad, in σ, coefficients, starts and functions.

A problem keeps them, and never a copy. Most calls read their present values. Those that autograd
follows put a `Reader` in charge that hands the tensors on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from graphon_mv import checks

if TYPE_CHECKING:  # Graphons do without torch.
    from torch import Tensor


class Reader:
    """How parameters are read: by their present values, or so that autograd ``follows`` them."""

    def __init__(self, follows: bool) -> None:
        self.follows = follows

    def read(self, parameter: "Tensor") -> "Tensor":
        """What stands for a parameter that the problem holds."""
        return parameter if self.follows else parameter.detach()

    def call(self, name: str, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """The result of a user's function, which may hold parameters of its own."""
        return function(*arguments, **named)


PRESENT, FOLLOWED = Reader(follows=False), Reader(follows=True)
_reader: ContextVar[Reader | None] = ContextVar("reader", default=None)


def reader() -> Reader:
    """The reader in charge."""
    return _reader.get() or PRESENT


@contextmanager
def read_by(new: Reader, *, unless_set: bool = False) -> Iterator[None]:
    """Put ``new`` in charge. With ``unless_set`` the outermost call decides."""
    token = _reader.set((unless_set and _reader.get()) or new)
    try:
        yield
    finally:
        _reader.reset(token)


def held_by(value: Any) -> bool:
    """Whether ``value`` is a parameter, or a nested list with one in it."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(held_by, value))
    return bool(getattr(value, "requires_grad", False))


def as_tensor(value: Any) -> "Tensor":
    """Numbers and parameters, in nested lists or not, as one float64 tensor on the CPU."""
    import torch

    if not held_by(value):
        return torch.from_numpy(checks.real_array("A parameter", value))
    if isinstance(value, list | tuple):
        return torch.stack([as_tensor(item) for item in value])
    return reader().read(value).cpu().to_dense().double()
