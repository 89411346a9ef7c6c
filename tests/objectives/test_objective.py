import pickle

import cloudpickle
import networkx as nx
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import graphon_mv as gmv
from graphon_mv.objectives.features import IDENTITY

FORMULAS = [
    "triangle() - edge()",
    "entropy() + 50*(edge() - 0.5)**2 + 50*(triangle() - 0.1)**2",
    "-0.5*triangle()*edge() + 2",
    "triangle()/edge()**3",
    "(edge() - 2)/(triangle() + 1)",
    "entropy()*(edge()*triangle())",
    "(edge()**2)**0.25",
    "triangle()**-1",
    "2**edge()",
    "edge()**(-triangle())",
    "(entropy()*edge()).at_mean() + entropy()",
]
OURS = {name: getattr(gmv, name) for name in ("edge", "triangle", "entropy")}


def matrices(*shape, seed=0):
    noise = np.random.default_rng(seed).uniform(0.05, 0.95, shape)
    return torch.tensor(noise + noise.swapaxes(-1, -2)) / 2


def by_hand(formula, w, widths):
    terms = {
        "edge": lambda: widths @ w @ widths,
        "triangle": lambda: torch.linalg.matrix_power(w * widths, 3).trace(),
        "entropy": lambda: widths @ (w * w.log() + (1 - w) * (1 - w).log()) @ widths,
    }
    return eval(formula.replace(".at_mean()", ""), terms)


@pytest.mark.parametrize("formula", FORMULAS)
@given(seed=st.integers(0, 2**32), sizes=st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_the_chain_rule(formula, seed, sizes):
    widths = torch.tensor(sizes, dtype=torch.float64) / sum(sizes)
    w = matrices(len(sizes), len(sizes), seed=seed).requires_grad_()
    value = by_hand(formula, w, widths)
    gradient = torch.autograd.grad(value, w)[0] / torch.outer(widths, widths)
    objective, graphon = eval(formula, dict(OURS)), gmv.StepGraphon(w, widths)
    torch.testing.assert_close(objective(graphon), value)
    torch.testing.assert_close(objective.derivative(graphon), (gradient + gradient.T) / 2)


@pytest.mark.parametrize("formula", FORMULAS)
def test_objectives_print_as_formulas(formula):
    assert str(eval(formula, dict(OURS))) == formula


@pytest.mark.parametrize("two", [2, 2.0, np.float32(2), np.int64(2), np.array(2), torch.tensor(2)])
def test_numbers_of_any_type_on_either_side(two):
    e = gmv.edge()
    combined = [two + e, two - e, two * e, two / e, two**e, e + two, e - two, e / two, e**two]
    expected = [2.25, 1.75, 0.5, 8, 2**0.25, 2.25, -1.75, 0.125, 0.0625]
    assert [objective(0.25).item() for objective in combined] == pytest.approx(expected)


def test_constants_and_terms_of_weight_zero():
    assert sum([gmv.edge(), gmv.triangle()])(0.5) == 0.625
    assert (gmv.triangle() + 0 * gmv.entropy()).features == (IDENTITY,)
    for constant in gmv.entropy() ** 0, 0 * gmv.edge() + 1, gmv.path(1):
        assert constant(matrices(2, 3, 3)).tolist() == [1, 1]
        assert constant.derivative(np.eye(2)).tolist() == [[0, 0], [0, 0]]


def test_every_form_of_graphon():
    graph = nx.complete_bipartite_graph(1, 3)
    adjacency = nx.to_numpy_array(graph)
    blocks = gmv.StepGraphon([[0, 1], [1, 0]], [0.25, 0.75])
    stack = xr.DataArray(
        np.stack([blocks.values] * 2, -1), {"width": ("x", blocks.widths)}, ("x", "y", "time")
    )
    forms = [graph, adjacency.astype(bool), adjacency.tolist(), torch.tensor(adjacency).int()]
    forms += [nx.to_scipy_sparse_array(graph), blocks, lambda x, y: (x < 0.25) != (y < 0.25), stack]
    for form in forms:
        value = gmv.cycle(4)(form)
        assert value.dtype == torch.float64
        np.testing.assert_allclose(value, 2 * 0.25**2 * 0.75**2)


EVERYTHING = (
    gmv.entropy() * gmv.clique(4)
    + gmv.star(2) / gmv.hom_density([(0, 1), (0, 1), (1, 2), (2, 0), (2, 3)])
    + gmv.entrywise(lambda x: x.sin())
    + gmv.functional(lambda w, v: w.mean().exp() * v.mean(), features=[1, torch.cos])
)


def test_a_stack_is_its_members():
    stack = matrices(2, 3, 4, 4)
    for call in EVERYTHING, EVERYTHING.derivative:
        torch.testing.assert_close(call(stack)[1, 2], call(stack[1, 2]))


def test_autograd_follows_the_value_and_the_derivative():
    w = matrices(2, 3, 3).requires_grad_()
    gradient = torch.autograd.grad(EVERYTHING(w).sum(), w)[0]
    torch.testing.assert_close(9 * gradient, EVERYTHING.derivative(w))
    assert torch.autograd.gradgradcheck(lambda w: EVERYTHING((w + w.mT) / 2), w, fast_mode=True)
    assert torch.autograd.gradcheck(lambda w: EVERYTHING.derivative((w + w.mT) / 2), w)


def test_partials_keep_the_dtype_and_the_device_and_read_no_values():
    objective = (
        gmv.entropy() * gmv.clique(4) + gmv.path(4) / gmv.cycle(5) + gmv.entrywise(torch.exp)
    )
    kernels = dict.fromkeys(objective.features, torch.empty(2, 3, 3, device="meta"))
    for widths in None, torch.empty(3, dtype=torch.float64, device="meta"):
        results = [objective.value_at(kernels, widths)]
        results += objective.partials_at(kernels, widths).values()
        assert all(result.is_meta and result.dtype == torch.float32 for result in results)


def test_equal_features_are_one_even_after_pickling():
    squares = gmv.entrywise(torch.square) + gmv.hom_density([(0, 1), (1, 0)])
    objective = gmv.edge() + gmv.entropy() * gmv.entropy() + squares
    objective += gmv.entrywise(torch.exp) * gmv.entrywise(torch.exp)
    copy = pickle.loads(cloudpickle.dumps(objective))
    assert len(copy.features) == 4
    assert copy.features[0] is IDENTITY
    assert pickle.loads(cloudpickle.dumps(EVERYTHING))(0.3) == EVERYTHING(0.3)


def test_the_entropy_feels_the_entry_unless_taken_at_the_mean():
    (h,) = gmv.entropy().features
    moments = {IDENTITY: torch.tensor([[0.2]]), h: torch.tensor([[-0.1]])}
    assert gmv.entropy().value_at(moments, None) == -0.1
    assert gmv.entropy().partials_at(moments, None) == {h: 1}
    at_mean = gmv.entropy().at_mean()
    assert at_mean.features == (IDENTITY,)
    assert at_mean.partials_at(moments, None)[IDENTITY].item() == pytest.approx(np.log(0.25))


def test_the_entropy_at_and_beyond_its_ends():
    assert gmv.entropy()(np.eye(2)) == 0
    assert gmv.entropy().derivative(np.eye(2))[0].tolist() == [np.inf, -np.inf]
    with pytest.raises(ValueError, match=r"undefined.*from 1.5 to 1.5"):
        gmv.entropy()(1.5)
    gmv.entropy().check_box(0.01, 0.99)
    for objective in gmv.edge() - gmv.entropy(), gmv.entropy().at_mean():
        with pytest.raises(ValueError, match=r"box=\(0, 1\) holds 0.*box=\(0.01, 0.99\)"):
            gmv.Problem(objective, 0.5, sigma=1, box=(0, 1))
    with pytest.raises(ValueError, match="holds 0, where"):
        gmv.entrywise(torch.reciprocal).check_box(-1, 0.7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gmv.edge() + gmv.triangle, r"Call it, as in edge\(\)"),
        (lambda: np.ones(2) * gmv.edge(), "must be one number"),
        (lambda: gmv.edge() * np.nan, "must be finite"),
        (lambda: gmv.edge() / 0, "divided by 0"),
        (lambda: (-2) ** gmv.edge(), "must be positive"),
        (lambda: gmv.edge()(torch.ones(2, 3)), "square"),
        (lambda: gmv.edge()(torch.ones(2, 3, 3).triu()), r"graphon\[0\] is not symmetric"),
        (lambda: gmv.edge()(torch.full((2, 2), np.inf)), r"graphon\[0, 0\] is inf"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
