import itertools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.system import ParticleSystem, Setup
from graphon_mv.limit.schedule import Schedule
from graphon_mv.native import loops
from graphon_mv.native.compiling import inlined
from graphon_mv.native.loops import Loop
from graphon_mv.native.threads import HAS_OPENMP
from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.stepping.walls import WALL_RULES

from reference import turan


def every_loop(seed=0):
    """Runs without large matrix products, whose rounding may depend on the threads."""
    linear = gmv.Problem(-gmv.edge(), gmv.ripple, sigma=0.25, box=(0, 1))
    settings = {"resolution": 9, "particles": 1500, "replicas": 3, "dt": 0.1, "rng": seed}
    return [
        gmv.simulate_limit(turan(), 0.5, **settings).gamma.values,
        gmv.simulate_limit(turan(), 0.5, sampling="independent", **settings).gamma.values,
        gmv.pnsgd(linear, 0.5, n=150, step=0.1, rng=seed).weights.values,
    ]


def assert_all_equal(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_seed_gives_the_same_result_on_any_number_of_threads(set_threads):
    set_threads(1)
    alone = every_loop()
    set_threads(2)
    assert_all_equal(every_loop(), alone)
    assert torch.get_num_threads() == 2


def test_runs_from_several_python_threads_at_once(set_threads):
    set_threads(2)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(every_loop, range(3)))
    for seed, result in enumerate(together):
        assert_all_equal(result, every_loop(seed))


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_after_the_pool_has_started(set_threads):
    set_threads(2)
    in_parent = every_loop()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        assert_all_equal(pool.submit(every_loop).result(timeout=120), in_parent)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_a_new_process_is_left_as_it_was_found():
    script = Path(__file__).with_name("left_as_found.py")
    variables = {f"{name}_NUM_THREADS": "4" for name in ("OMP", "MKL", "NUMBA")}
    done = subprocess.run(
        [sys.executable, script], env=os.environ | variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "as found\n"), done.stderr


@inlined
def count_visit(_first, _second, thread, part, visits):
    visits[part] += 1
    return float(part)


@pytest.mark.parametrize("openmp", [HAS_OPENMP, False])
def test_each_part_is_done_once_however_many_threads_turn_up(openmp, set_threads, monkeypatch):
    monkeypatch.setattr(loops, "HAS_OPENMP", openmp)
    monkeypatch.setattr(loops, "_launcher", cache(loops._launcher.__wrapped__))
    for team, threads, parts in itertools.product([1, 3], [1, 2, 5], [1, 4, 1001]):
        set_threads(team)
        loop = Loop(count_visit, (count_visit, count_visit), threads, parts)
        visits = np.zeros(parts)
        assert [loop(visits), loop(visits)] == [sum(range(parts))] * 2
        assert (visits == 2).all()


def test_tensor_steps_never_read_a_value_back(monkeypatch):
    """Tensors on the meta device have no values, so any sync with the host would raise."""
    for module in "graphon_mv.stepping.particle_step", "graphon_mv.stepping.matrix_step":
        monkeypatch.setattr(f"{module}.torch_generator", lambda rng, device: torch.Generator())
        monkeypatch.setattr(
            f"{module}.draw_uniforms", lambda shape, _: torch.rand(shape, device=meta)
        )
    monkeypatch.setattr(
        "graphon_mv.limit.mean_field.refuse_hidden_entrywise_terms", lambda *_: None
    )
    meta, rng, rule = torch.device("meta"), np.random.default_rng(0), WALL_RULES["bridge"]
    objective = gmv.entropy() + 50 * (gmv.triangle() - 0.1) ** 2
    problem = gmv.Problem(objective, 0.5, sigma=lambda t, gamma: gamma.mean(), box=(0.1, 0.9))
    field = MeanField(problem, problem.cells(4), meta)
    setup = Setup(
        field, Schedule(np.array([0.2])), rule, True, 2, torch.float32, np.array([[0.1, 0.2]])
    )
    system = ParticleSystem(setup, 8, rng)
    system.step_to(0.1)
    system.step_to(0.2)
    w = torch.empty(2, 4, 4, device=meta)
    matrices = matrices_at(w, MatrixScheme(rule, NOISE_LAWS["gaussian"], problem.box), rng)
    matrices.advance(Gradient(objective, w, None, rng)(w), problem.diffusion(0, w), 0, 0.1)
    assert system.partials.shape == (2, 2, 10)
    with pytest.raises(RuntimeError, match="meta"):
        matrices.stayed_finite()
