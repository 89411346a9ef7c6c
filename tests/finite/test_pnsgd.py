import networkx as nx
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import graphon_mv as gmv

from reference import reflected_moments, turan


def entries(run):
    """The independent entries of each last matrix."""
    last = run.weights.isel(time=-1).values
    return last[(..., *np.triu_indices(last.shape[-1]))].ravel()


def standard_errors(values, expected):
    return abs(values.mean() - expected) / stats.sem(values)


def free(sigma=1.0):
    return gmv.Problem(0 * gmv.edge(), 0, sigma=sigma, box=(-50, 50))


@pytest.mark.parametrize("n", [1, 7, 65, 150])
def test_without_noise_it_is_projected_gradient_descent(n, device):
    run = gmv.pnsgd(turan(sigma=0), [0, 0.25, 3], n=n, step=0.1, device=device)
    labels = (np.arange(n) + 0.5) / n
    iterates = [gmv.ripple(labels[:, None], labels)]
    for _ in range(30):
        w = iterates[-1]
        iterates.append(np.clip(w - 0.1 * (3 * w @ w / n - 1), 0, 1))
    expected = np.array(iterates)[[0, 2, 30]]
    np.testing.assert_allclose(run.weights, expected, atol=1e-12)
    cubes = np.einsum("tij,tjk,tki->t", expected, expected, expected) / n**3
    np.testing.assert_allclose(run.objective, cubes - expected.mean(axis=(1, 2)), atol=1e-12)


@pytest.mark.parametrize("noise", ["gaussian", "rademacher", "uniform"])
def test_noise_has_unit_variance_on_and_above_the_diagonal(noise, device):
    run = gmv.pnsgd(free(2), 0.5, n=70, step=0.25, noise=noise, replicas=60, device=device, rng=0)
    w = run.weights.values[:, -1]
    assert standard_errors(entries(run) ** 2, 2) < 4.5
    assert standard_errors(np.einsum("rii->ri", w).ravel() ** 2, 2) < 4.5
    assert standard_errors(entries(run) ** 2, 1) > 4.5  # What (Z + Zᵀ)/2 would give.
    assert standard_errors((w[0] * w[1])[np.triu_indices(70)], 0) < 4.5


def test_no_two_entries_share_their_noise():
    run = gmv.pnsgd(free(), 3, n=200, step=1, replicas=15, rng=0)
    assert len(np.unique(entries(run))) > 0.99 * entries(run).size


def test_clipping_is_biased_and_the_bridge_is_not(device):
    problem = gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1))
    settings = {"n": 250, "device": device, "rng": 0}
    clipped = entries(gmv.pnsgd(problem, 5, step=0.01, **settings))
    assert abs(clipped.mean() - 0.587) < 4.5 * stats.sem(clipped) + 5e-4
    assert standard_errors(clipped, 1 / np.tanh(2) - 0.5) > 4.5
    reflected = entries(gmv.pnsgd(problem, 1, step=0.1, scheme="bridge", **settings))
    assert (
        standard_errors(reflected, reflected_moments(1, 0, drift=1, sigma=1, box=(-1, 1))[0]) < 4.5
    )


def test_a_bridge_step_that_crosses_the_box_many_times_ends_uniform():
    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=10, box=(-1, 1))
    run = gmv.pnsgd(problem, 1, n=100, step=1, scheme="bridge", rng=0)
    assert stats.kstest(entries(run), stats.uniform(-1, 2).cdf).pvalue > 1e-5


def test_sigma_may_depend_on_time_and_degrees(device):
    def sigma(t, w):
        return (1 + t) * torch.outer(w.mean(0), w.mean(0)) / 100

    start = gmv.StepGraphon([[20, 20], [20, 0]])
    problem = gmv.Problem(0 * gmv.edge(), start, sigma=sigma, box=(-500, 500))
    run = gmv.pnsgd(problem, [0, 0.02], n=200, step=0.01, device=device, rng=0)
    moved = run.weights.diff("time").values[0]
    variance = 0.01 * (1 + 1.01**2)
    assert standard_errors(moved[:100, 100:].ravel() ** 2, 4 * variance) < 4.5
    assert standard_errors(moved[100:, 100:][np.triu_indices(100)] ** 2, variance) < 4.5


@given(
    n=st.integers(1, 70),
    sigma=st.floats(0, 10),
    drift=st.floats(-5, 5),
    scheme=st.sampled_from(["projection", "bridge"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_matrices_stay_symmetric_and_in_the_box(n, sigma, drift, scheme, dtype):
    problem = gmv.Problem(drift * gmv.edge(), 0.99, sigma=sigma, box=(0.01, 0.99))
    run = gmv.pnsgd(problem, [0, 0.1], n=n, step=0.05, scheme=scheme, dtype=dtype, rng=n)
    w = run.weights.values.astype(float)
    np.testing.assert_array_equal(w, w.swapaxes(1, 2))
    assert 0.01 <= w.min() <= w.max() <= 0.99


@given(st.permutations(range(6)))
def test_descent_commutes_with_relabelling(order):
    start, shuffle = gmv.as_step_graphon(gmv.ripple, 6).values, np.ix_(order, order)
    plain = gmv.pnsgd(turan(start, 0), 2, step=0.1).weights.values[0]
    shuffled = gmv.pnsgd(turan(start[shuffle], 0), 2, step=0.1).weights.values[0]
    np.testing.assert_allclose(shuffled, plain[shuffle], atol=1e-12)


def test_seeds():
    def run(seed):
        return gmv.pnsgd(turan(), 1, n=4, step=0.1, replicas=2, rng=seed).weights.values

    np.testing.assert_array_equal(run(1), run(1))
    assert (run(1) != run(1 + 2**32)).any()
    assert (run(1)[0] != run(1)[1]).any()


def test_every_form_of_a_graph_is_the_same_start():
    graph = nx.cycle_graph(5)
    matrix = nx.to_numpy_array(graph)
    frozen = matrix.copy()
    frozen.flags.writeable = False
    expected = gmv.pnsgd(turan(matrix), 1, step=0.1, rng=0)
    forms = graph, matrix.astype(int), matrix.astype(bool), frozen.T, torch.tensor(matrix)
    for form in (*forms, xr.DataArray(matrix), nx.to_scipy_sparse_array(graph)):
        xr.testing.assert_equal(gmv.pnsgd(turan(form), 1, step=0.1, rng=0), expected)
    np.testing.assert_array_equal(matrix, frozen)


def test_labels_are_sorted_and_place_the_start():
    run = gmv.pnsgd(turan(), 0, step=1, labels=[0.9, 0.1, 0.4])
    assert run.label.values.tolist() == [0.1, 0.4, 0.9]
    assert run.weights[0, 0, 2] == pytest.approx(gmv.ripple(0.1, 0.9))
    run = gmv.pnsgd(turan(), 0, n=300, step=1, labels="random", replicas=2, rng=0)
    assert stats.kstest(run.label.values.ravel(), "uniform").pvalue > 1e-5
    for labels, w in zip(run.label.values, run.weights.values[:, 0], strict=True):
        assert (np.diff(labels) > 0).all()
        np.testing.assert_allclose(w, gmv.ripple(labels[:, None], labels))


def test_laws_as_starts():
    graph = entries(gmv.pnsgd(turan(gmv.Bernoulli(0.3)), 0, n=100, step=1, rng=0))
    assert set(graph) == {0, 1}
    assert standard_errors(graph, 0.3) < 4.5
    squares = entries(gmv.pnsgd(turan(gmv.Quantile(lambda u, x, y: u**2)), 0, n=99, step=1, rng=0))
    assert stats.kstest(squares, np.sqrt).pvalue > 1e-5


@pytest.mark.parametrize("replicas", [None, 3])
def test_going_on_from_a_run_equals_the_unbroken_run(replicas):
    settings = {"step": 0.1, "replicas": replicas, "rng": 0}
    problem = turan(gmv.Bernoulli(0.5), sigma=0)
    first = gmv.pnsgd(problem, [0.5, 1], n=6, **settings)
    whole = gmv.pnsgd(problem, 3, n=6, **settings)
    np.testing.assert_array_equal(gmv.pnsgd(turan(first, 0), 2, **settings).weights, whole.weights)


def test_a_thousand_replicas_need_no_stored_matrices():
    observe = {"edges": gmv.edge(), "corner": lambda w: w.mul_(2)[0, 0] / 2}
    settings = {"n": 20, "step": 0.1, "replicas": 1000, "observe": observe, "rng": 0}
    kept = gmv.pnsgd(turan(), [0.5, 1], **settings)
    light = gmv.pnsgd(turan(), [0.5, 1], keep_weights=False, **settings)
    xr.testing.assert_equal(light, kept.drop_vars("weights"))
    np.testing.assert_allclose(light.edges, kept.weights.mean(["x", "y"]))
    np.testing.assert_array_equal(light.corner, kept.weights[:, :, 0, 0])
    assert len(np.unique(light.edges)) == 2000


@pytest.mark.parametrize(
    "gradient",
    [
        lambda w: 3 * w @ w / len(w) - 1,
        lambda w, generator: (3 * w @ w / len(w) - 1).numpy() + 0 * generator.normal(),
        lambda w, *, rng: 3 * w @ w / len(w) - 1 + w.triu(1) - w.tril(-1),
    ],
)
def test_a_users_gradient_takes_the_place_of_dr(gradient):
    own = gmv.pnsgd(turan(), 1, n=8, step=0.1, gradient=gradient, rng=0)
    np.testing.assert_allclose(own.weights, gmv.pnsgd(turan(), 1, n=8, step=0.1, rng=0).weights)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_run_that_turns_non_finite_says_when(bad, device):
    problem = gmv.Problem(-gmv.edge(), 0, sigma=0, box=(0, 1))
    with pytest.raises(ValueError, match=r"NaN or infinite by iteration (3|9) \(t = 0.(3|9)\)"):
        gmv.pnsgd(
            problem,
            1,
            n=3,
            step=0.1,
            device=device,
            gradient=lambda w: w.where(w < 0.25, bad) * 0 - 1,
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": None}, "n is required"),
        ({"n": 2.5}, "n must be a whole number"),
        ({"n": 10**6}, r"n=1000000 .* needs [\d,.]+ GB"),
        ({"step": 0}, "step must be positive"),
        ({"step": 1e-12}, "step=1e-12 takes"),
        ({"noise": "gausian"}, "Did you mean 'gaussian'"),
        ({"noise": "uniform", "scheme": "bridge"}, "is Brownian"),
        ({"labels": [0.5, 2, 0, 0]}, r"labels must lie in \[0, 1\]"),
        ({"labels": [0.5]}, "labels must be a list of n=4"),
        ({"batch": 1, "gradient": lambda w: w}, "only one"),
        ({"gradient": lambda w: (3 * w @ w / 4 - 1) / 16}, r"Multiply it by W.numel\(\)"),
        ({"gradient": lambda w: w[0]}, "gradient gave shape"),
        ({"observe": {"time": gmv.edge()}}, "observe cannot use the name 'time'"),
        ({"observe": {"row": lambda w: w[0]}, "step": 1e-9}, "must give one number"),
        ({"observe": gmv.edge()}, "observe must map names"),
        ({"dtype": torch.float16}, "dtype must be"),
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"rng": -1}, "rng must be"),
    ],
)
def test_bad_input_is_refused_before_any_long_work(change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        gmv.pnsgd(turan(), 1, **{"n": 4, "step": 0.1} | change)


def test_float32_is_refused_where_it_would_lose_the_steps():
    problem = gmv.Problem(-0.3 * gmv.edge(), 100, sigma=0, box=(100, 101))
    with pytest.raises(ValueError, match=r"Use torch\.float64"):
        gmv.pnsgd(problem, 0.1, n=2, step=1e-5, dtype=torch.float32)
    assert gmv.pnsgd(problem, 0.1, n=2, step=1e-5).weights.max() == pytest.approx(100.03, abs=1e-9)


@pytest.mark.parametrize("n", [32, 200])
def test_a_callers_autocast_changes_nothing(n):
    objective = gmv.cycle(4) + gmv.hom_density(nx.house_graph())
    problem = gmv.Problem(objective, 0.5, sigma=0.2, box=(0, 1))
    settings = {"n": n, "step": 0.1, "dtype": torch.float32, "rng": 0}
    with torch.autocast("cpu"):
        inside = gmv.pnsgd(problem, 0.3, **settings)
    xr.testing.assert_equal(inside, gmv.pnsgd(problem, 0.3, **settings))
