"""A twin gives its loop's numbers, and stands in only while compiling would not pay."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.native import loops
from graphon_mv.native.arithmetic import fma
from graphon_mv.native.compiling import deferred
from graphon_mv.native.twins import job_of
from graphon_mv.stepping.entry_step import Entries
from graphon_mv.stepping.matrix_step import named_scheme

from reference import turan

BLOCKS = gmv.block_model([[0.7, 0.1], [0.1, 0.9]])


@pytest.fixture
def each_way(monkeypatch):
    """A job's results by loops, by twins, and by both in turn."""
    launcher = loops._launcher

    def run(job, pattern):
        turns, stood_in = itertools.cycle(pattern), []

        def attempt(loop, loss, *arguments):
            if loss < np.inf and next(turns):
                return stood_in.append(loss)
            return loop(loss, *arguments)

        monkeypatch.setattr(loops, "_launcher", lambda *f: lambda *a: attempt(launcher(*f), *a))
        result = np.asarray(job())
        assert bool(stood_in) == any(pattern)
        return result

    return lambda job: [run(job, turns) for turns in ([0], [1], [1, 1, 1, 0, 0])]


def assert_same_bits(results):
    assert 0 < results[0].std() < np.inf
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0], strict=True)


@pytest.mark.parametrize(
    ("n", "sigma", "options"),
    [
        (1, 0.5, {"replicas": 3}),
        (13, 0.0, {}),
        (13, 0.5, {"batch": 2}),
        (75, 0.5, {"replicas": 2, "dtype": torch.float32}),
        (64, lambda t, w: w, {"noise": "rademacher"}),
        (20, 0.5, {"noise": "uniform"}),
        (21, 3.0, {"scheme": "mirror"}),
        (21, lambda t, x, gamma: x * (1 - x / 2), {"scheme": "bridge"}),
    ],
)
def test_matrices(each_way, n, sigma, options):
    problem = turan(sigma=sigma)
    assert_same_bits(
        each_way(lambda: gmv.pnsgd(problem, 0.7, n=n, step=0.01, rng=1, **options).weights)
    )


@pytest.mark.parametrize(("dtype", "threads"), [(torch.float64, 1), (torch.float32, 2)])
def test_half_products(each_way, set_threads, dtype, threads):
    set_threads(threads)
    problem = gmv.Problem(gmv.triangle() + gmv.cycle(4), gmv.ripple, sigma=0.3, box=(0, 1))
    options = {"n": 201, "step": 0.01, "dtype": dtype, "rng": 1}
    assert_same_bits(each_way(lambda: gmv.pnsgd(problem, 0.2, **options).weights))


@pytest.mark.parametrize(
    ("size", "dtype", "scheme"),
    [
        (5, torch.float64, "projection"),
        (4500, torch.float32, "projection"),
        (2049, torch.float64, "bridge"),
    ],
)
def test_entries(each_way, size, dtype, scheme):
    def job():
        x = torch.linspace(-1, 1, size, dtype=dtype)
        rule = named_scheme(scheme, "gaussian", (-1, 1), True)
        entries = Entries(x, rule, np.random.default_rng(0))
        for step in [*range(70), 3, 10**10]:
            entries.advance(x.flip(0), step, 0.013, 0.17, 0.003)
        return x

    assert_same_bits(each_way(job))


@pytest.mark.parametrize(
    ("sampling", "particles"), list(itertools.product(["lattice", "independent"], [37, 300, 2250]))
)
def test_particles(each_way, sampling, particles):
    def job():
        options = {"particles": particles, "replicas": 4, "sampling": sampling}
        limit = gmv.simulate_limit(turan(BLOCKS), 1, dt=0.1, rng=2, paths=[(0.1, 0.9)], **options)
        return np.concatenate([np.ravel(values) for values in limit.data_vars.values()])

    assert_same_bits(each_way(job))


@pytest.mark.parametrize(
    "sigma",
    [
        0.4,
        lambda t, x, gamma: (x * (1 - x)).sqrt(),
        lambda t, x, gamma: gamma @ gamma / len(gamma) + x / 3,
    ],
)
def test_particles_on_tables(each_way, sigma):
    def drift(t, x, gamma):
        return gamma.mean() - (5 * x).sin() - (x - 0.3).abs() - 9 * (x - 0.6).sign()

    def job():
        problem = gmv.Problem(None, BLOCKS, drift=drift, sigma=sigma, box=(0, 1))
        limit = gmv.simulate_limit(problem, 0.3, dt=0.1, particles=150, replicas=2, rng=2)
        return np.concatenate([np.ravel(values) for values in limit.data_vars.values()])

    assert_same_bits(each_way(job))


@pytest.mark.parametrize(
    ("dtype", "scheme", "box", "recorded"),
    [
        (torch.float32, "bridge", (0, [1, 2, 0.7]), False),
        (torch.float32, "bridge", (0, np.inf), False),
        (torch.float64, "mirror", (0, 1), False),
        (torch.float64, "bridge", (0, 1), True),
    ],
)
def test_sdeint(each_way, dtype, scheme, box, recorded):
    """g is silent on the wall of a half-line, and later flat, in part without noise."""

    def g(t, y):
        return y.sqrt() if t < 0.5 else torch.tensor([0.3, 0.1, 0]).expand_as(y)

    sde = SimpleNamespace(noise_type="diagonal", sde_type="ito", f=lambda t, y: 0.3 - y, g=g)
    y0 = torch.full((401, 3), 0.3, dtype=dtype, requires_grad=recorded)
    options = {"box": box, "dt": 0.05, "scheme": scheme, "local_times": True, "rng": 0}
    assert_same_bits(each_way(lambda: torch.stack(gmv.sdeint(sde, y0, [0, 1], **options)).detach()))


def test_a_fused_product_is_rounded_once():
    """Each product is ±(2⁻²⁴ - 2⁻⁷⁰), which float64 would add up to a tie between two float32."""
    x, odd = np.float32([1, -1]) * np.float32(2**-24 + 2**-47), np.float32(1 + 2**-23)
    assert (fma(x, 1 - 2**-23, odd) == odd).all()
    assert (np.float32(np.float64(x) * (1 - 2**-23) + odd) != odd).all()


def double(x):
    return 2 * x


def test_code_is_compiled_once_it_pays_and_is_then_used_from_disk(tmp_path, monkeypatch):
    monkeypatch.delenv("GRAPHON_MV_COMPILE")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    attempt = deferred(double, price=1 / 4)
    assert [attempt(1 / 16, 5) for _ in range(5)] == [None, None, None, 10, 10]
    attempt = deferred(double, price=1)
    assert (attempt(0.01, 5), attempt(0.01, 0.5)) == (10, None)
    with job_of(99):
        assert attempt(0.01, 0.5) is None
    with job_of(101):
        assert attempt(0.01, 0.5) == 1
    assert attempt(0.2, 1j) == 2j  # A twin for so large a call would need too much memory.


def test_short_jobs_in_a_new_process_compile_nothing(tmp_path):
    program = """
import numpy, torch, types, graphon_mv as gmv
from numba.core import event
problem = gmv.Problem(gmv.triangle(), gmv.block_model(numpy.eye(2)), sigma=0.3, box=(0, 1))
with_entropy = gmv.Problem(gmv.entropy(), 0.3, sigma=0.3, box=(0.1, 0.9))
general = gmv.Problem(None, 0.3, sigma=lambda t, x, gamma: x * gamma.mean(), box=(0, 1))
one = lambda t, y: y * 0 + 1
sde = types.SimpleNamespace(noise_type="diagonal", sde_type="ito", f=one, g=one)
w = torch.zeros(4, 4, requires_grad=True)
w.grad = torch.ones(4, 4)
with event.install_recorder("numba:compile") as compiled:
    gmv.pnsgd(problem, 0.1, n=200, step=0.01)
    gmv.simulate_limit(problem, 1, rng=0)
    for each in with_entropy, general:
        gmv.simulate_limit(each, 0.2, dt=0.02, particles=200, rng=0)
    gmv.sdeint(sde, torch.zeros(100, 1), [0, 1], box=(-1, 1), dt=0.01)
    gmv.nn.train(gmv.nn.mlp(numpy.eye(9), numpy.arange(9.0)), 1, widths=8, step=0.1)
    gmv.optim.PNSGD([w], 1e-3, sigma=1, box=(-1, 1)).step()
print(len(compiled.buffer))
"""
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "GRAPHON_MV_COMPILE": ""}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert (done.stdout, done.stderr) == (b"0\n", b"")
