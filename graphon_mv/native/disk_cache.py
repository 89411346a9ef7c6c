"""Compiled loops on disk, so that later processes need not compile them.

numba's own cache notices no edit to what a function inlines, shares one unlocked index between
signatures and processors, and lets errors of reading and writing through. Here each compiled loop
is one file, named by everything that its code depends on, checksummed and renamed into place.
Whatever goes wrong with a file, the loop is compiled instead.
"""

import contextlib
import hashlib
import inspect
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize

# This folder also teaches numba operations on lanes, to which no loop refers by name.
_NATIVE = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("[!.]*.py"))]
_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__
#: Their functions are known by name and version. Loops use numba's or our code for them.
_LIBRARIES = {"llvmlite", "numba", "numpy", "torch"}


class DiskCache(caching.NullCache):
    """The cache of one function, in the folder that numba would choose for it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def holds(self, signature: Any, context: Any) -> bool:
        """Whether there is a file to load. Unlike loading, this does not start numba's compiler."""
        with contextlib.suppress(Exception):
            return self._locate(signature, context.codegen())[1].is_file()
        return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(Exception):
            storage, path = self._locate(signature, context.codegen())
            checksum, _, code = path.read_bytes().partition(b"\n")
            if checksum == _checksum(path, code):
                return storage.rebuild(context, pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            storage, path = self._locate(signature, result.codegen)
            if storage.check_cachable(result):
                code = serialize.dumps(storage.reduce(result))
                draft = path.with_suffix(f".{uuid.uuid4().hex}")
                try:
                    draft.write_bytes(_checksum(path, code) + b"\n" + code)
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)

    def _locate(self, signature: Any, codegen: Any) -> tuple[Any, Path]:
        """numba's means to store compiled code, and the file for this signature and processor."""
        storage = caching.CompileResultCacheImpl(self._function)
        settings = _VERSIONS, numba.config.OPT, numba.config.BOUNDSCHECK, codegen.magic_tuple()
        key = fingerprint(self._function, str(signature), settings)
        return storage, Path(storage.locator.get_cache_path(), f"{key}.loop")


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).hexdigest().encode()


def fingerprint(*values: Any) -> str:
    """A hash of ``values``, and of every function, constant and file that they refer to.

    It covers both the files and the code as it was imported, since a file may be edited while a
    process runs.
    """
    seen: set[FunctionType] = set()
    parts = [*_NATIVE, *_ingredients(values, (), seen)]
    for file in sorted({function.__code__.co_filename for function in seen}):
        with contextlib.suppress(OSError):  # A function from a notebook has no file.
            parts.append(Path(file).read_bytes())
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]


def _ingredients(value: Any, names: tuple[str, ...], seen: set[FunctionType]) -> Iterator[bytes]:
    """What numba would freeze of ``value``, in a function that uses these ``names``."""
    value = inspect.unwrap(value) if callable(value) else value  # numba's decorators wrap.
    inner: Any = ()
    if isinstance(value, FunctionType):
        yield value.__name__.encode()
        if value not in seen and _is_followed(value.__module__):
            seen.add(value)
            names = _names(value.__code__)
            inner = [value.__code__, value.__defaults__]
            inner += [cell.cell_contents for cell in value.__closure__ or ()]
            inner += [value.__globals__.get(name) for name in names]
    elif isinstance(value, ModuleType):
        yield value.__name__.encode()
        if _is_followed(value.__name__):
            inner = [vars(value).get(name) for name in names]
            names = tuple(name for name in names if vars(value).get(name) is None)
    elif isinstance(value, CodeType):
        yield value.co_code
        inner = value.co_names, value.co_consts
    elif isinstance(value, tuple | dict | set | frozenset):
        yield b"(%d" % len(value)
        inner = value.items() if isinstance(value, dict) else value
        if isinstance(value, set | frozenset):  # Their order differs from process to process.
            inner = sorted(value, key=repr)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    else:
        yield re.sub(r" at 0x\w+", "", repr(value)).encode()
    for item in inner:
        yield from _ingredients(item, names, seen)


def _is_followed(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that ``code`` names, with those of functions defined in it."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return sum(map(_names, nested), code.co_names)
