import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.limit.mean_field import MeanField
from graphon_mv.limit.particles.system import ParticleSystem, Setup
from graphon_mv.limit.schedule import Schedule
from graphon_mv.objectives.buffered.gradient import Gradient
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.stepping.walls import WALL_RULES

from reference import turan


def every_loop(seed=0):
    settings = {"resolution": 9, "particles": 1500, "replicas": 3, "dt": 0.1, "rng": seed}
    return [
        gmv.simulate_limit(turan(), 0.5, **settings).gamma.values,
        gmv.simulate_limit(turan(), 0.5, sampling="independent", **settings).gamma.values,
        gmv.pnsgd(turan(), 0.5, n=150, step=0.1, rng=seed).weights.values,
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


def test_a_new_process_with_nowhere_to_cache_runs_and_leaves_global_state_alone():
    program = """
import random, numpy, torch, graphon_mv as gmv
from graphon_mv.objectives.buffered.gradient import Gradient
torch.set_num_threads(1)
state = lambda: (random.getstate(), numpy.random.get_state()[1].tolist(),
                 torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype())
before = state()
problem = gmv.Problem(-gmv.edge(), 0.5, sigma=0, box=(0, 1))
print(gmv.pnsgd(problem, 0.25, n=2, step=0.125).weights.max().item(), state() == before)
"""
    # The only place that numba may look is the folder that this variable names, and it is unset.
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | nowhere, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("0.75 True\n", "")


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
