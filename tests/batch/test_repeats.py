"""A resumed sweep gives the numbers of an unbroken one, or is refused."""

import argparse
import dataclasses
import enum
import functools
import itertools
import math
import os
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.sparse import csr_array

import graphon_mv as gmv
from graphon_mv.batch.repeats import differences, tasks_to_repeat

from reference import turan


def contents(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def hiding_places(value, folder, monkeypatch):
    """Functions of no arguments, each of which finds ``value`` somewhere else."""

    class Settings:
        level = value

        def method(self):
            return value

        @property
        def computed(self):
            return value

    class Derived(Settings):
        pass

    @dataclasses.dataclass(slots=True)
    class Slotted:
        level: float = value

    def written(name):
        (folder / name).write_text(str(value))
        return folder / name

    parser = argparse.ArgumentParser()
    parser.add_argument("--sigma", type=float)
    args, table = parser.parse_args([f"--sigma={value}"]), pd.DataFrame({"sigma": [value]})
    monkeypatch.setenv("SWEPT_SIGMA", str(value))
    monkeypatch.setitem(sys.modules, "swept_settings", types.SimpleNamespace(level=value))
    module = types.ModuleType("helpers")
    exec(f"def level(): return {value}", vars(module))
    own_path, same_path = written(f"{value}.txt"), written("level.txt")
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.bias, value)
    choice, law = enum.Enum("Choice", {"A": value}).A, scipy.stats.norm(value)
    series, sparse, exact = pd.Series([value]), csr_array([[value]]), Decimal(value)
    array, nested, polynomial = np.array([value]), {"a": [value]}, np.poly1d([value])
    cached, slotted, graph = functools.cache(lambda: value), Slotted(), nx.Graph(level=value)
    return {
        "argparse": lambda: args.sigma,
        "class attribute": lambda: Settings.level,
        "inherited attribute": lambda: Derived().level,
        "method": Settings().method,
        "property": lambda: Settings().computed,
        "slots": lambda: slotted.level,
        "DataFrame": lambda: table["sigma"][0],
        "Series": lambda: series[0],
        "Path": lambda: float(own_path.read_text()),
        "file": lambda: float(same_path.read_text()),
        "environment": lambda: float(os.environ["SWEPT_SIGMA"]),
        "imported value": lambda: __import__("swept_settings").level,
        "helper module": lambda: module.level(),
        "code": module.level,
        "default": lambda level=value: level,
        "partial": functools.partial(float, value),
        "cache": cached,
        "enum": lambda: choice.value,
        "Decimal": lambda: float(exact),
        "array": lambda: array[0],
        "nested list": lambda: nested["a"][0],
        "sparse matrix": lambda: sparse[0, 0],
        "polynomial": lambda: polynomial(0),
        "frozen distribution": lambda: law.mean(),
        "torch module": lambda: layer.bias.item(),
        "graph attribute": lambda: graph.graph["level"],
    }


def test_a_changed_value_is_noticed_wherever_it_hides(tmp_path, monkeypatch):
    def run(value):
        """The change does not show at the first point."""
        for kind, level in hiding_places(value, tmp_path, monkeypatch).items():
            function = functools.partial(lambda level, k: k * level(), level)
            folder = tmp_path / kind
            yield folder, functools.partial(gmv.sweep, function, {"k": [0, 1]}, checkpoint=folder)

    for _, call in run(0.25):
        assert call().result.to_numpy().tolist() == [0, 0.25]
    for folder, call in run(0.5):
        kept = contents(folder)
        with pytest.raises(ValueError, match="point-1 was repeated, and gave another result"):
            call()
        assert contents(folder) == kept
    for _, call in run(0.25):
        assert call().result.to_numpy().tolist() == [0, 0.25]


def test_the_switch_time_of_a_sigma_is_noticed_though_early_points_end_before_it(tmp_path):
    def run(switch):
        problem = turan(0.1, lambda t, gamma: 0.5 if t < switch else 0.1)
        grid = {"end": [0.1, 0.2, 0.25, 0.3, 0.35, 0.5]}
        return gmv.sweep(
            lambda end: gmv.pnsgd(problem, end, n=4, step=0.01, rng=0), grid, checkpoint=tmp_path
        )

    xr.testing.assert_identical(run(0.37), run(0.37))
    with pytest.raises(ValueError, match="gave another weights"):
        run(0.39)


def test_a_function_may_name_any_library(tmp_path):
    def work(k):
        return minimize(lambda x: (x[0] - k) ** 2, [0]).x[0] + csr_array([[1.0]])[0, 0]

    for _ in range(2):
        result = gmv.sweep(work, {"k": [1, 2]}, checkpoint=tmp_path).result
        np.testing.assert_allclose(result, [2, 3], atol=1e-6)


@pytest.mark.parametrize("threads", [0, 2])
def test_resuming_repeats_a_few_points_and_then_does_the_rest(threads, tmp_path):
    calls = []

    def work(k):
        calls.append(k)
        if len(calls) == 17:
            raise KeyboardInterrupt
        return k**2

    with pytest.raises(KeyboardInterrupt):
        gmv.sweep(work, {"k": range(19)}, checkpoint=tmp_path)
    with ThreadPoolExecutor(2) as pool:
        executor = pool if threads else None
        result = gmv.sweep(work, {"k": range(19)}, checkpoint=tmp_path, executor=executor)
    np.testing.assert_array_equal(result.result, np.arange(19) ** 2)
    assert (sorted(calls[17:22]), sorted(calls[22:])) == ([0, 4, 8, 11, 15], [16, 17, 18])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.floats(0.01, 1), st.integers(0, 99))
def test_the_repeats_take_every_value_or_an_even_spread(shape, share, seed):
    places = [*np.ndindex(*shape)]
    places = sorted(random.Random(seed).sample(places, math.ceil(share * len(places))))
    names = {"-".join(map(str, place)): place for place in places}
    chosen = [names[name] for name in tasks_to_repeat(list(names))]
    count = math.ceil(math.sqrt(len(places))) + 1
    assert min(count, len(places)) <= len(chosen) <= count * len(shape)
    assert (chosen[0], chosen[-1]) == (places[0], places[-1])
    for every, seen in zip(np.transpose(places), np.transpose(chosen), strict=True):
        values = np.unique(every)
        ranks = np.flatnonzero(np.isin(values, seen))
        assert (ranks[0], ranks[-1]) == (0, len(values) - 1)
        assert np.diff(ranks).max(initial=0) <= math.ceil((len(values) - 1) / (count - 1))


@pytest.mark.parametrize("side", [2, 3, 10])
def test_a_square_grid_costs_one_row_which_is_not_its_diagonal(side):
    chosen = tasks_to_repeat([f"{i}-{j}" for i, j in np.ndindex(side, side)])
    assert len(chosen) == side + 1
    assert any(i != j for i, j in (name.split("-") for name in chosen))


@pytest.mark.parametrize(
    ("make", "read", "repeats"),
    [
        (lambda v: np.pad([[v]], 40), np.sum, 4),
        (lambda v: torch.tensor([v]), torch.sum, 4),
        (lambda v: nx.Graph([(0, 1, {"weight": v})]), lambda graph: graph.size("weight"), 4),
        (lambda v: gmv.StepGraphon([[v]]), gmv.edge(), 4),
        (lambda v: lambda: v, lambda function: function(), 7),
        (lambda v: turan(0.5, lambda t, gamma: v), lambda problem: problem.sigma(0, 0), 7),
    ],
)
def test_every_object_in_the_grid_is_recorded_or_repeated(make, read, repeats, tmp_path):
    calls = []

    def run(changed):
        values = {f"case {k}": make(0.5 if k == changed else 0.25) for k in range(7)}
        return gmv.sweep(lambda v: calls.append(v) or read(v), {"v": values}, checkpoint=tmp_path)

    xr.testing.assert_identical(run(None), run(None))
    assert len(calls) == 7 + repeats
    for changed in 1, 3:
        with pytest.raises(ValueError, match="differs in"):
            run(changed)


def test_calls_without_an_rng_are_repeatable_and_independent(tmp_path):
    def draw(k):
        first, second = (gmv.pnsgd(turan(), 0.1, n=2, step=0.1).weights for _ in range(2))
        return {"first": first, "second": second}

    result = gmv.sweep(draw, {"k": [0, 1]}, checkpoint=tmp_path / "a")
    xr.testing.assert_identical(gmv.sweep(draw, {"k": [0, 1]}, checkpoint=tmp_path / "a"), result)
    other = gmv.sweep(draw, {"k": [0, 1]}, checkpoint=tmp_path / "b")
    runs = [*result.to_dataarray().to_numpy(), *other.to_dataarray().to_numpy()]
    assert len({kernel.tobytes() for kernel in itertools.chain(*runs)}) == 8
    assert not draw(0)["first"].equals(draw(0)["first"])


def test_a_function_that_cannot_be_repeated_resumes_only_on_request(tmp_path):
    def run(values=(0, 1), **options):
        timed = lambda k: {"value": k, "clock": time.perf_counter_ns()}  # noqa: E731
        return gmv.sweep(timed, {"k": values}, checkpoint=tmp_path, **options)

    first = run()
    with pytest.raises(ValueError, match=r"gave another clock\..*recheck=False"):
        run()
    xr.testing.assert_identical(run(recheck=False), first)
    with pytest.raises(ValueError, match=r"differs in: parameters\['k'\]"):
        run((0, 2), recheck=False)


def test_only_rounding_is_forgiven():
    def differ(old, new, **attrs):
        return differences(*(xr.Dataset({"v": ("i", v)}, attrs=attrs) for v in (old, new)))

    assert not differ([1, np.nan, np.inf, 1e-17], [1 + 1e-12, np.nan, np.inf, 0])
    assert not differ([3e-16], [-1e-16], engine="stationary", box=np.array([0, 1]))
    assert not differ(np.float32([1]), np.float32([1 + 2e-7]))
    assert not differ([1.0], [1 + 2e-7], dtype="torch.float32")
    for old, new in ([1.0], [1 + 1e-8]), ([1e-30], [2e-30]), ([1e9, 0.5], [1e9, 0.51]):
        assert differ(old, new) == ["v"]
    for old, new in ([np.nan], [0.0]), ([2**60], [2**60 + 1]), (["a"], ["b"]), ([1], [1, 1]):
        assert differ(old, new) == ["v"]
    verdicts = (xr.Dataset(attrs={"verdict": word, "numpy_version": word}) for word in "ab")
    assert differences(*verdicts) == ["verdict"]
