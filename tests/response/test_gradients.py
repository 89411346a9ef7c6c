import math
import warnings

import numpy as np
import pytest
import torch
from stress.response import ALLOWED, BLOCKS, EDGE, OBSERVE, TRIANGLE, gradient_gap

import graphon_mv as gmv
from graphon_mv.limit.refinement import Refined
from graphon_mv.response import replay, tape

from reference import turan


def leaf(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


def unit(objective=TRIANGLE - EDGE, start=0.5, sigma=0.25, **more):
    return gmv.Problem(objective, start, sigma=sigma, box=(0, 1), **more)


@pytest.mark.parametrize(
    ("start", "value", "slope"),
    [
        (0.5, 0.1862711, -0.0580989),
        (gmv.Bernoulli(0.5), 0.1729250, -0.0029872),
        (gmv.StepGraphon(BLOCKS, [0.25, 0.75]), 0.1740284, 0.0112179),
    ],
)
def test_the_slope_of_triangles_in_sigma(start, value, slope):
    sigma = leaf(0.25, torch.float32)
    gamma = gmv.differentiable_limit(turan(start, sigma), 1)
    triangles = TRIANGLE(gmv.StepGraphon(gamma[-1], gamma.widths))
    triangles.backward()
    assert triangles.item() == pytest.approx(value, abs=2e-7)
    assert sigma.grad.item() == pytest.approx(slope, abs=1e-6)
    assert 0 < gamma.attrs["gradient_error"] < 1e-4
    assert gamma.attrs["estimated_error"] < 1e-6


@pytest.mark.parametrize("seed", [0, 3])
def test_drawn_problems_against_finite_differences(seed):
    assert gradient_gap(seed, directions=1, tolerance=1e-6, h=3e-4)[0] < ALLOWED


def test_a_state_at_rest_has_the_gradients_of_linear_response():
    """The engine's steps are long there, and say nothing of how a perturbation decays."""
    field, start, stiffness = leaf(0.0), leaf(0.0), 3
    objective = stiffness * EDGE**2 / 2 - field * EDGE
    uniform = gmv.Quantile(lambda u, x, y: (2 * u - 1) * (1 - start) + start * u)
    problem = gmv.Problem(objective, uniform, sigma=1, box=(-1, 1))
    gmv.differentiable_limit(problem, 12, resolution=1).sum().backward()
    # At rest Γ = (2/3)·(field - stiffness·Γ) to first order, and the start is forgotten.
    assert field.grad.item() == pytest.approx(2 / 3 / (1 + 2 * stiffness / 3), rel=1e-4)
    assert abs(start.grad) < 1e-5


def test_noise_that_vanishes_on_the_walls():
    """The mean follows m′ = rate·(0.3 - m), whatever the noise is."""
    rate, level = leaf(2.0), leaf(0.3)
    problem = unit(
        None,
        0.8,
        lambda t, x, gamma: (level * x * (1 - x)).sqrt(),
        drift=lambda t, x, gamma: rate * (0.3 - x),
    )
    gmv.differentiable_limit(problem, 0.5).sum().backward()
    assert rate.grad.item() == pytest.approx(-0.25 * math.exp(-1), rel=1e-5)
    assert abs(level.grad) < 1e-6


def test_a_function_start_gives_the_engines_own_cells():
    c = leaf(1.0)
    problem = unit(c * TRIANGLE - EDGE, gmv.product())
    gamma = gmv.differentiable_limit(problem, 0.1, tolerance=1e-5)
    np.testing.assert_allclose(
        gamma.detach(), gmv.solve_fokker_planck(problem, 0.1, tolerance=1e-5).gamma, atol=1e-5
    )
    gamma[0, 20, 20].backward()
    # Far from the walls the slope is -3∫Γ∘Γ dt, which is about -3·x²/3·t for a short time.
    assert c.grad.item() == pytest.approx(-0.1 * (20.5 / 32) ** 2, rel=0.2)


def test_a_tensor_and_one_made_from_it_are_each_counted_once():
    a, own, other = leaf(0.25), leaf(0.25), leaf(1.0)
    made = 4 * a

    def total(sigma, scale):
        problem = unit(gmv.functional(lambda w: scale * w.mean() ** 2) - EDGE, 0.2, sigma)
        return gmv.differentiable_limit(problem, 0.3, tolerance=1e-4).sum()

    found = torch.autograd.grad(total(a, made), [a, made])
    by_sigma, by_scale = torch.autograd.grad(total(own, other), [own, other])
    torch.testing.assert_close(found, (by_sigma + 4 * by_scale, by_scale))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, weight):
        return 2 * weight * ctx.saved_tensors[0]


def test_a_function_may_call_objectives_and_custom_autograd():
    c = leaf(0.7)
    plain, fancy = (
        torch.autograd.grad(gmv.differentiable_limit(unit(drift=f), 0.2, tolerance=1e-3).sum(), c)
        for f in (lambda t, x, g: c * c * g.mean(), lambda t, x, g: Square.apply(c) * EDGE(g))
    )
    torch.testing.assert_close(fancy, plain)


def test_few_checkpoints_give_the_same_gradient(monkeypatch):
    def slope():
        sigma = leaf(0.25)
        gamma = gmv.differentiable_limit(turan(BLOCKS, sigma), [0, 0.2, 0.5], tolerance=1e-4)
        return torch.autograd.grad(gamma.square().sum(), sigma)

    plain = slope()
    monkeypatch.setattr(replay, "_LONGEST", 2)
    monkeypatch.setattr(replay, "_CHECKPOINTS", 2)
    torch.testing.assert_close(slope(), plain, rtol=1e-12, atol=0)


OBJECTIVES = {
    "cycles": lambda c: c * TRIANGLE - EDGE + gmv.cycle(5) / 2,
    "a polynomial": lambda c: (c * gmv.star(3) - 1) ** 2 * EDGE + gmv.entrywise(2) / 4,
    "any other": lambda c: gmv.clique(4) / (c + gmv.entrywise(2)),
}


def coarsest(tapes, answer, *_):
    run = answer(tapes._runs[0].tape())
    return Refined(run, run, [0.0], True)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_compiled_pass_back_is_that_of_autograd(name, monkeypatch):
    """Gradients on 66 cells, which fill two tiles; and variances, whose rows share a pass."""
    values = gmv.as_step_graphon(gmv.ripple, 11).values
    monkeypatch.setattr(tape.Tapes, "refined", coarsest)

    def results():
        c, level, start, sizes = leaves = list(map(leaf, (0.8, 0.6, values, np.arange(1.0, 12))))
        problem = unit(OBJECTIVES[name](c), gmv.block_model(start, sizes), lambda t, g: level + t)
        gamma = gmv.differentiable_limit(problem, [0.05, 0.1], tolerance=1e-2)
        two = unit(OBJECTIVES[name](0.8), BLOCKS, 1)
        clt = gmv.fluctuations(two, 0.05, observe=OBSERVE, tolerance=0.5)
        found = torch.autograd.grad(gamma.cos().sum(), leaves)
        return *found, clt.entry_variance.values, clt.label_variance.values

    compiled = results()
    monkeypatch.setattr(replay, "LONGEST_ROW", 0)
    torch.testing.assert_close(compiled, results(), rtol=1e-9, atol=1e-13)


def test_every_call_reads_present_values():
    sigma, c, p, sizes = leaf(0.5), leaf(0.0), leaf(0.9), leaf([1.0, 1.0])

    def problem(sigma, c, p, sizes):
        start = gmv.block_model([[p, 0.7], [0.7, 0.4]], sizes)
        return unit(c * TRIANGLE + (EDGE - p) ** 2, start, sigma)

    calls = [
        lambda problem: gmv.solve_fokker_planck(problem, 0.1, tolerance=1e-3),
        lambda problem: gmv.gradient_flow(problem, 0.1, tolerance=1e-3),
        lambda problem: gmv.pnsgd(problem, 0.1, n=4, step=0.05, rng=0),
    ]
    kept, values = problem(sigma, c, p, sizes), (0.25, 2.0, 0.125, [1.0, 3.0])
    for call in calls:
        call(kept)
    for tensor, value in zip((sigma, c, p, sizes), values, strict=True):
        tensor.data = torch.tensor(value, dtype=torch.float64)
    for call in calls:
        found, expected = call(kept), call(problem(*values))
        np.testing.assert_allclose(found.objective, expected.objective, rtol=1e-9)
        assert found.attrs["sigma"] == expected.attrs["sigma"]
    sigma.data = -sigma.data
    with pytest.raises(ValueError, match="sigma must be at least 0"):
        calls[0](kept)


def test_an_objectives_value_and_derivative_follow_its_tensors():
    c, p, w = leaf(2.0), leaf(0.5), leaf(0.25)
    objective = c * TRIANGLE + gmv.entrywise(lambda x: (c * x) ** 2)
    assert repr(c * TRIANGLE - EDGE) == "2*triangle() - edge()"
    assert torch.autograd.grad(objective(0.5), c)[0].item() == pytest.approx(0.125 + 1)
    assert torch.autograd.grad(objective.derivative(0.5).sum(), c)[0].item() == pytest.approx(4.75)
    edges = EDGE(gmv.StepGraphon([[p, 0], [0, 0]], [w, 1 - w]))
    assert [g.item() for g in torch.autograd.grad(edges, [p, w])] == pytest.approx([1 / 16, 0.25])


def test_torchs_modes_change_nothing():
    sigma = leaf(0.25)
    with torch.inference_mode():  # Bases that are made here are kept for later calls.
        plain = gmv.differentiable_limit(turan(0.5, sigma), 0.01, tolerance=1e-4)
    with torch.autocast("cpu"):
        gamma = gmv.differentiable_limit(turan(0.5, sigma), 0.01, tolerance=1e-4)
        gamma.sum().backward()
    assert not plain.requires_grad
    assert gamma.item() == plain.item()
    assert abs(sigma.grad) < 1e-3


def by_label(w):
    return (w * (torch.arange(len(w)) + 0.5) / len(w)).mean()


def traced_sigma():
    layer = torch.nn.Linear(1, 1, dtype=torch.float64)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        traced = torch.jit.trace(layer, torch.ones(1, dtype=torch.float64))
    return lambda t, gamma: 0.3 + traced(gamma.mean()[None]).sigmoid()


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (lambda c: unit(sigma=0), "sigma is 0"),
        (lambda c: unit(sigma=lambda t, gamma: c * (t < 0.2)), "for a while sigma is 0"),
        (lambda c: unit(sigma=lambda t, gamma: c.item()), r"sigma applies item\(\)"),
        (lambda c: unit(sigma=lambda t, gamma: 0.5 if t < c else 0.2), "a comparison"),
        (lambda c: unit(sigma=lambda t, gamma: c + gamma.mean().item()), "hides some"),
        (lambda c: unit(sigma=lambda t, g: c if g.mean() < 0.52 else 0.1), "passes a threshold"),
        (lambda c: unit(gmv.entrywise(lambda x: (x - c).abs() / 9)), "moves the kink"),
        (lambda c: unit((c - 0.3) * gmv.functional(by_label)), "Pass resolution"),
        (lambda c: unit(start=gmv.coarsen([[c, 0], [0, c]], 1)), r"through coarsen\(\)"),
        (lambda c: unit(start=gmv.as_step_graphon(lambda x, y: c * x * y, 2)), "through as_step"),
        (lambda c: unit(sigma=traced_sigma()), "inside compiled code"),
        (
            lambda c: unit(gmv.functional(torch.mean), gmv.block_model(BLOCKS, [c, c])),
            "widths of initial require grad",
        ),
    ],
)
def test_no_gradient_is_dropped_silently(problem, message):
    with pytest.raises(ValueError, match=message):
        gmv.differentiable_limit(problem(leaf(0.3)), 0.3, tolerance=1e-4).sum().backward()


def test_mistakes_of_the_call():
    c, held = leaf(0.3), {"scale": 1}
    with pytest.raises(ValueError, match="times requires grad"):
        gmv.differentiable_limit(unit(), c)
    with pytest.raises(ValueError, match="averaged over each cell"):
        gmv.differentiable_limit(unit(start=[[c, 0], [0, c]]), 1, resolution=1)
    problem = unit(start=0.1, sigma=lambda t, gamma: c * held["scale"])
    total = gmv.differentiable_limit(problem, 0.2, tolerance=1e-5).sum()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(total, c, create_graph=True)
    held["scale"] = 2
    with pytest.raises(RuntimeError, match="other values in backward"):
        total.backward(retain_graph=True)
    with torch.no_grad():
        c += 0.1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
