"""torchsde's Brownian objects as a source of noise."""

from typing import Any

from torch import Tensor


class Increments:
    """Increments of a Brownian object ``bm``, in the shape, dtype and device of ``like``."""

    def __init__(self, bm: Any, like: Tensor, start: float, end: float) -> None:
        self._bm, self._like, self._end = bm, like, end

    def between(self, start: float, end: float) -> Tensor:
        """B(end) - B(start)."""
        return self._bm(start, min(end, self._end)).to(self._like).reshape(self._like.shape)
