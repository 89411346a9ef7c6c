"""DR for the finite system."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from graphon_mv.objectives.base import Objective
from graphon_mv.objectives.features import IDENTITY
from graphon_mv.objectives.kernels import Entries


def gradient_function(
    objective: Objective, like: Tensor, batch: int | None, rng: np.random.Generator
) -> Callable[[Tensor], Tensor]:
    """See `Objective.gradient_function`."""
    out = like.clone()
    return lambda w: out.copy_(objective.partials_at(Entries({IDENTITY: w}), None).derivative(w))
