"""Where a run takes place."""

import torch

from graphon_mv import checks

#: Reading a GPU's values stalls it, so a run checks them only once in this many steps.
_STEPS_BETWEEN_SYNCS = 16


def as_device(device: torch.device | str, dtype: torch.dtype = torch.float64) -> torch.device:
    """A device that exists here and has ``dtype``."""
    try:
        chosen = torch.device(device)
        torch.zeros(1, dtype=dtype, device=chosen).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"device={device!r} cannot be used: {reason}. Try device='cpu'."
        ) from error
    return chosen


def has_loops(device: torch.device) -> bool:
    """Whether the compiled loops run on ``device``. Elsewhere, steps are torch operations."""
    return device.type == "cpu"


def steps_between_checks(device: torch.device) -> int:
    """How often an engine may read values back."""
    return 1 if has_loops(device) else _STEPS_BETWEEN_SYNCS


def keep_freed_memory(like: torch.Tensor) -> None:
    """Let temporaries of this size reuse memory, and not fault in afresh on every step.

    glibc keeps free memory up to twice the largest block, below 32 MB, that it has seen freed.
    """
    torch.empty(min(16 * like.nbytes, 31 * 2**20), dtype=torch.uint8, device="cpu")


def require_memory(device: torch.device, size: float, request: str, remedy: str) -> None:
    """Refuse a request for ``size`` bytes that ``device`` cannot hold."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    checks.require_memory(size, request, remedy, available=free)
