import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import event

import graphon_mv as gmv
from graphon_mv.native import disk_cache
from graphon_mv.native.compiling import deferred
from graphon_mv.native.loops import _launcher
from graphon_mv.stepping.matrix_loop import move_tile
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.stepping.walls import WALL_RULES

from reference import turan

FILES = {
    "own_constants": "SCALE = 2\nSHIFT = 0",
    "own_helper": """
import own_constants
from own_constants import SCALE
from graphon_mv.native.compiling import inlined

@inlined
def helper(x):
    return SCALE * x + own_constants.SHIFT + 0
""",
    "own_loop": """
from own_helper import helper
from graphon_mv.native.compiling import deferred

def scaled(x):
    return helper(x) * 1

loop = lambda x: deferred(scaled, price=0)(1, x)
""",
}


class Project:
    """A loop that doubles a number, in three files."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text)

    def load(self):
        for name in FILES:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("own_loop").loop

    def run(self, x=5):
        """The result after a fresh import, and whether it came from the cache."""
        with event.install_recorder("numba:compile") as compiled:
            return self.load()(x), not compiled.buffer

    def edit(self, name, old, new):
        (self.folder / f"{name}.py").write_text(FILES[name].replace(old, new))

    def files(self):
        return sorted(path for path in self.cache.rglob("*") if path.is_file())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    yield Project(tmp_path)
    monkeypatch.undo()
    numba.config.reload_config()


@pytest.mark.parametrize(
    ("name", "old", "new", "result"),
    [
        ("own_loop", "* 1", "* 3", 30),
        ("own_helper", "+ 0", "+ 1", 11),
        ("own_helper", "@inlined", "@inlined  # Only a comment.", 10),
        ("own_constants", "SCALE = 2", "SCALE = 4", 20),
        ("own_constants", "SHIFT = 0", "SHIFT = 7", 17),
    ],
)
def test_an_edit_to_anything_inlined_recompiles(project, name, old, new, result):
    assert [project.run(), project.run()] == [(10, False), (10, True)]
    project.edit(name, old, new)
    assert [project.run(), project.run()] == [(result, False), (result, True)]


def test_an_edit_while_a_process_runs_leaves_no_old_code_under_the_new_name(project):
    imported = project.load()
    project.edit("own_helper", "+ 0", "+ 1")
    assert imported(5) == 10
    assert project.run() == (11, False)


def test_a_real_loop_depends_on_every_file_that_it_inlines(monkeypatch):
    loop = _launcher(move_tile, WALL_RULES["bridge"].step, NOISE_LAWS["uniform"].fill)
    read, before = Path.read_bytes, disk_cache.fingerprint(loop)
    for file in "matrix_loop.py", "walls.py", "laws.py", "squares.py", "random_bits.py":
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", lambda p, f=file: read(p) + b"#" * (p.name == f))
            assert disk_cache.fingerprint(loop) != before, file
    assert read(Path(gmv.native.arithmetic.__file__)) in disk_cache._NATIVE


def test_a_function_without_a_file_is_compiled():
    scope = {}
    exec("def double(x): return 2 * x", scope)
    assert deferred(scope["double"], price=0)(1, 5) == 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"\x7fELF", b"\x7fELG") + b".",
    ],
)
def test_a_damaged_file_is_replaced(project, damage):
    project.run()
    (file,) = project.files()
    file.write_bytes(damage(file.read_bytes()))
    assert [project.run(), project.run()] == [(10, False), (10, True)]


def test_signatures_and_processors_never_get_each_others_code(project, monkeypatch):
    assert [project.run(5), project.run(0.25)] == [(10, False), (0.5, False)]
    first, second = project.files()
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    assert [project.run(5), project.run(0.25)] == [(10, False), (0.5, False)]
    codegen = type(numba.core.registry.cpu_target.target_context.codegen())
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "magic_tuple", lambda _: ("another", "processor", ""))
        assert [project.run(), project.run()] == [(10, False), (10, True)]
    assert project.run() == (10, True)


def test_a_full_disk_stops_nothing_and_is_left_clean(project):
    resource = pytest.importorskip("resource")
    loop, limits = project.load(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = loop(5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result, project.files()) == (10, [])


def test_a_file_that_can_be_neither_read_nor_replaced_stops_nothing(project):
    project.run()
    (file,) = project.files()
    file.unlink()
    file.mkdir()
    assert (project.run(), project.files()) == ((10, False), [])


def test_nowhere_to_write_stops_nothing(project, monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert [project.run(), project.run()] == [(10, False)] * 2


def test_many_writers_at_once_leave_one_whole_file(project, monkeypatch):
    save, saved = disk_cache.DiskCache.save_overload, []
    monkeypatch.setattr(
        disk_cache.DiskCache, "save_overload", lambda *a: saved.append(a) or save(*a)
    )
    project.run()
    (file,) = project.files()
    whole = file.read_bytes()

    def write_and_read(_):
        save(*saved[0])
        return len(file.read_bytes())

    with ThreadPoolExecutor(8) as pool:
        assert min(pool.map(write_and_read, range(100))) > 0.9 * len(whole)
    assert (project.files(), project.run()) == ([file], (10, True))


def test_with_numba_switched_off_the_numbers_are_the_same_and_later_processes_reuse_them(tmp_path):
    program = """
import sys, numba, numpy, graphon_mv as gmv
from numba.core import event
from reference import turan
with event.install_recorder("numba:compile") as compiled:
    numpy.save(sys.argv[1], gmv.pnsgd(turan(), 0.2, n=9, step=0.1, rng=0).weights.values)
print(numba.config.DISABLE_JIT, bool(compiled.buffer))
"""
    expected = gmv.pnsgd(turan(), 0.2, n=9, step=0.1, rng=0).weights.values
    for off, output in ("1", "1 True\n"), ("0", "0 False\n"):
        variables = {"NUMBA_DISABLE_JIT": off, "NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", program, tmp_path / off],
            env=os.environ | variables,
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )
        assert (done.stdout, done.stderr) == (output, "")
        np.testing.assert_array_equal(np.load(tmp_path / f"{off}.npy"), expected)
