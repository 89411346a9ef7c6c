"""What a user's function is made of: its code, and the values that it takes from around it."""

import contextlib
import dis
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def is_installed(definition: Any) -> bool:
    """Whether a function or a class belongs to Python, to an installed library or to us."""
    module = definition.__module__ or ""
    package = module.partition(".")[0]
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return package in {"graphon_mv", *sys.stdlib_module_names} or "site-packages" in folders


def code_text(code: types.CodeType) -> str:
    """The instructions, without the file, the line numbers, the comments and the docstring."""
    return repr([(step.opname, _argument(step.argval)) for step in dis.get_instructions(code)])


def captured_by(function: types.FunctionType, assigned: bool) -> list[tuple[str, Any]]:
    """Its defaults, and the globals and enclosed variables that it reads.

    Without ``assigned``, those that it also assigns, such as counters, are left out.
    """
    steps = list(_instructions(function.__code__))
    read = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
    values = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return [
        ("defaults", function.__defaults__),
        *(function.__kwdefaults__ or {}).items(),
        *((name, value) for name, value in values.items() if assigned or name not in written),
    ]


def _argument(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return code_text(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, types.CodeType):
            yield from _instructions(step.argval)
