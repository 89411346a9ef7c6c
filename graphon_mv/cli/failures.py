"""An exception as one line, which points into the user's own code where that is at fault."""

import traceback
from pathlib import Path

#: The package's own refusals, whose messages need no class name.
_REFUSALS = ValueError, TypeError, MemoryError
_PACKAGE = Path(__file__).resolve().parents[1]


def one_line(error: BaseException, user_file: Path | None) -> str:
    """``error``'s message, after the last place where it passed through the user's files."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    place = _place(error, user_file.resolve()) if user_file else ""
    if place or not message or not isinstance(error, _REFUSALS):
        message = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return " ".join(f"{place}{message}".split())


def _place(error: BaseException, user_file: Path) -> str:
    if error.__cause__ is not None and (place := _place(error.__cause__, user_file)):
        return place
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    for name, line in reversed(lines):
        file = Path(name).resolve()
        installed = "site-packages" in file.parts or file.is_relative_to(_PACKAGE)
        neighbour = file.suffix == ".py" and file.is_relative_to(user_file.parent) and not installed
        if file == user_file or neighbour:
            return f"{file.relative_to(user_file.parent)}, line {line}: "
    return ""
