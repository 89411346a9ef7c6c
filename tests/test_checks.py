import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import numpy as np

from graphon_mv import checks


def test_is_instance_while_another_thread_is_importing_the_module(tmp_path, monkeypatch):
    gate = SimpleNamespace(begun=threading.Event(), go_on=threading.Event())
    monkeypatch.setitem(sys.modules, "own_gate", gate)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_slow.py").write_text(
        "import own_gate\nown_gate.begun.set()\nown_gate.go_on.wait(60)\nclass Graph: pass"
    )
    assert not checks.is_instance(0.5, "own_slow", "Graph")
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(import_module, "own_slow")
        try:
            assert gate.begun.wait(60)
            assert not checks.is_instance(0.5, "own_slow", "Graph")
        finally:
            gate.go_on.set()
    assert checks.is_instance(importing.result().Graph(), "own_slow", "Graph")


def test_a_tasks_stream_replaces_only_a_missing_seed():
    def seeds():
        token = checks.task_stream.set(np.random.default_rng(0))
        try:
            return checks.seed_from(None), checks.seed_from(None), checks.seed_from(7)
        finally:
            checks.task_stream.reset(token)

    first, second, given = seeds()
    assert (first, second, 7) == seeds()
    assert len({first, second, given, checks.seed_from(None)}) == 4
