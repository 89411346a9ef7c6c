import math

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.limit.fokker_planck import galerkin, step_loop

TRIANGLES = gmv.triangle() - gmv.edge()
BLOCKS = gmv.StepGraphon([[0.2, 0.7, 0.1], [0.7, 0.4, 0.9], [0.1, 0.9, 0.5]], [0.2, 0.3, 0.5])
KINK = gmv.entrywise(lambda x: (x - 0.4).abs())
CASES = {
    "several tiles": (TRIANGLES, gmv.ripple, 0.25, {"resolution": 13}),
    "tracers": (TRIANGLES, gmv.ripple, 0.25, {"resolution": 4, "labels": [0.3]}),
    "unequal blocks": (gmv.cycle(4) + gmv.star(2) - gmv.edge(), BLOCKS, 0.3, {}),
    "cycles": (gmv.cycle(5) - 2 * gmv.cycle(4) + TRIANGLES, BLOCKS, 0.3, {}),
    "rows past the lanes": (TRIANGLES, gmv.ripple, 0.5, {"resolution": 65}),
    "classes of cells": (TRIANGLES, [[0.2, 0.8], [0.8, 0.2]], 0.2, {}),
    "elements": (TRIANGLES + KINK, BLOCKS, 0.4, {}),
    "coupled features": (gmv.edge() * KINK + TRIANGLES, BLOCKS, 0.4, {}),
    "a jump of sigma": (TRIANGLES, BLOCKS, lambda t, gamma: 0.4 if t < 0.3 else 0.2, {}),
    "sigma(t)": (TRIANGLES, BLOCKS, lambda t, gamma: 0.3 + 0.1 * math.sin(9 * t), {}),
    "sigma(gamma)": (TRIANGLES, BLOCKS, lambda t, gamma: 0.1 + gamma.mean() / 2, {}),
}


@pytest.mark.parametrize(("objective", "start", "sigma", "options"), CASES.values(), ids=CASES)
def test_the_loop_takes_the_steps_of_the_plain_equation(
    monkeypatch, objective, start, sigma, options
):
    problem, steps = gmv.Problem(objective, start, sigma=sigma, box=(0, 1)), []
    step = step_loop.StepLoop.step
    monkeypatch.setattr(step_loop.StepLoop, "step", lambda *a: steps.append(step(*a)) or steps[-1])
    compiled = gmv.solve_fokker_planck(problem, [0.1, 1], tolerance=1e-4, **options)
    assert len(steps) > compiled.steps
    assert all(steps)

    monkeypatch.setattr(galerkin, "LONGEST_ROW", 0)
    plain = gmv.solve_fokker_planck(problem, [0.1, 1], tolerance=1e-4, **options)
    assert plain.steps == compiled.steps
    for name in "gamma", "variance", "local_time_lo", "local_time_hi", "drift", "wall_hi":
        np.testing.assert_allclose(compiled[name], plain[name], rtol=0, atol=1e-10)


def test_the_result_is_the_same_on_any_number_of_threads():
    problem, before = (
        gmv.Problem(TRIANGLES, gmv.ripple, sigma=0.25, box=(0, 1)),
        torch.get_num_threads(),
    )
    results = []
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            results.append(gmv.solve_limit(problem, 0.5, resolution=90).gamma)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(*results, rtol=0, atol=1e-13)
