"""The refusals that a caller may want to tell apart. Each is a `ValueError`."""

import inspect
import traceback
import warnings


class RefusalError(ValueError):
    """What is wrong, and the way out. A caller that offers another way out keeps the first."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(fault, remedy)
        self.fault, self.remedy = fault, remedy

    def __str__(self) -> str:
        return f"{self.fault} {self.remedy}".strip()


class UndefinedError(RefusalError):
    """The objective, its derivative or σ is not finite where it is needed."""


class UnsuitableCellsError(RefusalError):
    """A user's function needs other cells than the start's own blocks."""


class InfeasibleError(RefusalError):
    """No graphon was found that meets the constraints."""

    #: The least distance from meeting them that was found.
    violation: float


class EngineLimitError(RefusalError):
    """The problem is sound, but this engine cannot reach the tolerance on it."""


class TooLittleNoiseError(EngineLimitError):
    """The density is too sharp for the Fokker-Planck engine's polynomials."""


class OverBudgetError(EngineLimitError):
    """The engine would need more work than this request allows it."""


class UnstableStateError(EngineLimitError):
    """An unstable state lets rounding or sampling noise, not the equation, choose the path."""


#: What a function raises when it was written for other types, shapes or devices.
CALL_FAILURES = TypeError, ValueError, RuntimeError, LookupError, AttributeError


class CallError(TypeError, ValueError):
    """A user's function failed on the arrays that it was given."""

    @classmethod
    def of(
        cls, name: str, expected: str, error: Exception, occasion: str = "it", remedy: str = ""
    ) -> "CallError":
        """The error for a function ``name``, which should be ``expected`` but raised ``error``."""
        reason = str(error).partition("\n")[0].rstrip(".")
        return cls(f"{name} must be {expected}, but {occasion} gave: {reason}. {remedy}".strip())


class AccuracyWarning(UserWarning):
    """A result is less accurate than the default aims for, as its ``estimated_error`` says."""


def warn_of_accuracy(message: str) -> None:
    """Issue an `AccuracyWarning` at the user's own line, so that each call of theirs gets one."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    ours = "graphon_mv", "contextlib"
    depth = next((k for k, name in enumerate(modules) if not name.startswith(ours)), 0)
    warnings.warn(message, AccuracyWarning, stacklevel=depth + 1)
