"""What every metric returns: two bounds, and the evidence for one of them."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

Witness = TypeVar("Witness")


@dataclass(frozen=True, eq=False)
class Bracket(Generic[Witness]):
    """``lower`` ≤ the true value ≤ ``upper``, up to float64 rounding.

    Attributes
    ----------
    witness
        For a norm, the sets that attain ``lower``. For a distance, the alignment behind ``upper``.
    """

    lower: float
    upper: float
    witness: Witness = field(repr=False)
