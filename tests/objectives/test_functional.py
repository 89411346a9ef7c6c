import contextlib
import math

import numpy as np
import pytest
import torch

import graphon_mv as gmv

from reference import fast_derivative

BLOCKS = gmv.StepGraphon([[0.1, 0.7, 0.4], [0.7, 0.2, 0.9], [0.4, 0.9, 0.5]], [0.2, 0.3, 0.5])
W = torch.tensor(BLOCKS.values)


def assert_same(objective, expected, graphon=W):
    torch.testing.assert_close(objective(graphon), expected(graphon))
    torch.testing.assert_close(objective.derivative(graphon), expected.derivative(graphon))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("graphon", [BLOCKS, BLOCKS.values, 0, 0.3], ids=str)
def test_motifs_written_as_functions(graphon, mode):
    with mode():
        assert_same(gmv.functional(lambda w: (w.mean(1) ** 3).mean()), gmv.star(3), graphon)
        assert_same(gmv.entrywise(lambda x: x * x), gmv.hom_density([(0, 1), (0, 1)]), graphon)


def test_one_argument_for_each_feature():
    features = [1, torch.square, gmv.entropy(), lambda x: x, torch.exp]
    objective = gmv.functional(
        lambda w, w2, h, v, _: (w2.mean(0) * w.mean(0)).mean() + h.mean() * v.mean(),
        features=features,
    )
    expected = gmv.hom_density([(0, 1), (0, 1), (1, 2)]) + gmv.entropy() * gmv.edge()
    assert_same(objective, expected, BLOCKS)


def test_blocks_that_no_grid_refines():
    graphon = gmv.StepGraphon(np.eye(2), [1 / math.pi, 1 - 1 / math.pi])
    with pytest.raises(ValueError, match="resolution="):
        gmv.functional(torch.mean)(graphon)


@pytest.mark.parametrize(
    ("data_type", "matrix_type"), [(torch.float32, torch.float64), (torch.float64, torch.float32)]
)
def test_data_of_another_precision(data_type, matrix_type):
    data = torch.nn.Parameter(torch.tensor([1, 2, 4], dtype=data_type))
    objective = gmv.functional(lambda w: torch.dot(data, w @ data)) ** 2
    stack = W.to(matrix_type)[None]
    gradient = fast_derivative(objective, stack, None, None)
    x = data.detach().to(matrix_type)
    for _ in range(2):
        torch.testing.assert_close(gradient(stack)[0], 18 * (x @ stack[0] @ x) * torch.outer(x, x))
    expected = torch.autograd.grad((data.double() @ W @ data.double()) ** 2, data)
    torch.testing.assert_close(torch.autograd.grad(objective(W), data), expected)


def test_a_function_may_write_to_its_argument():
    w = W.clone()
    assert_same(gmv.functional(lambda w: w.mul_(2).mean()), 2 * gmv.edge(), w)
    assert torch.equal(w, W)


@pytest.mark.parametrize(
    ("function", "graphon", "slope"),
    [
        (lambda w: max(0, w.mean() - 0.9), W, 0),
        (lambda w: w.mean().relu(), 0, 0),
        (lambda w: w.mean() ** 3, 0, 0),
        (lambda w: (w.mean() - 0.5).abs(), 0.5, 0),
        (lambda w: (w.mean() - w.mean().detach()).exp().log() + w.mean().item(), W, 1),
    ],
)
def test_kinks_and_flat_parts_are_not_taken_for_detached(function, graphon, slope):
    np.testing.assert_allclose(gmv.functional(function).derivative(graphon), slope)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w: np.exp(w).mean(), "uses NumPy"),
        (lambda w: (w * np.ones(3)).mean(), "torch.as_tensor"),
        (lambda w: w.detach().numpy().mean(), "hides some of its argument"),
        (lambda w: w.mean().item(), "hides some of its argument"),
        (lambda w: w.mean() + 0.1 * w.detach().mean() ** 2, "hides some of its argument"),
        (lambda w: w**2, r"one number, got shape \(3, 3\).*entrywise"),
        (lambda w: None, "must return one real torch tensor, got NoneType"),
        (lambda w: torch.linalg.eigvals(w)[0], "complex"),
        (lambda w, extra: w.mean(), "missing 1 required"),
        (lambda w: (w @ torch.ones(5)).mean(), r"any size, but for shape \(3, 3\)"),
    ],
)
def test_bad_functionals_get_one_line(function, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        gmv.functional(function).derivative(W)
    assert str(error.value).startswith("functional(<lambda>)")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.log, "f=log uses NumPy"),
        (lambda x: x if x > 0 else -x, "must be a torch function"),
        (lambda x: x.mean(), r"leave out \.mean"),
        (lambda x: x - x.mean(), r"each entry alone.*functional\(\)"),
        (lambda x: x * x.detach(), "hides some of its argument"),
        ("square", "f must be a torch function"),
    ],
)
def test_bad_entrywise_functions_are_refused_at_once(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.entrywise(function)


@pytest.mark.parametrize(
    "hidden",
    [
        lambda w: (w.mean().item() - 0.5) ** 2 - w.mean(),
        lambda w: 0.001 * w.mean().detach() - w.mean() + 100,
    ],
    ids=["no slope at the start", "weak"],
)
def test_a_term_hidden_from_autograd_is_found_along_the_run(hidden):
    problem = gmv.Problem(gmv.functional(hidden), 0.5, sigma=0, box=(0, 1))
    with pytest.raises(ValueError, match="hides some of its argument"):
        gmv.pnsgd(problem, 0.3, n=4, step=0.01)


def test_values_may_leave_the_graph_where_that_changes_no_slope():
    def soft_maximum(w):
        degrees = w.mean(1)
        top = degrees.max().item()
        return top + (9 * (degrees - top)).exp().mean().log() / 9 + (w - 0.5).abs().mean()

    def plain(w):
        return (9 * w.mean(1)).exp().mean().log() / 9 + (w - 0.5).abs().mean()

    problems = (
        gmv.Problem(gmv.functional(fn), gmv.ripple, sigma=0.2, box=(0, 1))
        for fn in (soft_maximum, plain)
    )
    first, second = (gmv.pnsgd(p, 1, n=24, step=1 / 64, rng=0).weights for p in problems)
    assert abs(first - second).max() < 1e-10
