"""The refusals that a caller may want to tell apart. Each is a `ValueError`."""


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


class EngineLimitError(RefusalError):
    """The problem is sound, but this engine cannot reach the tolerance on it."""


class TooLittleNoiseError(EngineLimitError):
    """The density is too sharp for the Fokker-Planck engine's polynomials."""


class UnstableStateError(EngineLimitError):
    """An unstable state lets rounding or sampling noise, not the equation, choose the path."""


class CallError(ValueError):
    """A user's function failed on the tensors that it was given."""


class AccuracyWarning(UserWarning):
    """A result is less accurate than the default aims for, as its ``estimated_error`` says."""
