import numpy as np
import pytest
import torch
from nn.reference_networks import (
    DEEP_LOSS,
    DEEP_WIDE_LOSS,
    RECURRENT_LOSS,
    TIMES,
    deep,
    deep_forward,
    deep_loss,
    recurrent,
)
from scipy.integrate import solve_ivp
from stress.networks import draw

import graphon_mv as gmv
from graphon_mv.errors import AccuracyWarning, UnstableStateError
from graphon_mv.nn import Edges, Network, Neurons, Shared, limit, parameters
from graphon_mv.nn.probe import has_kinks

NEW = torch.linspace(-1, 1, 7, dtype=torch.float64)
PREDICTIONS = {"f": lambda p: deep_forward(p, NEW)}


def on_grid(network, times=TIMES, widths=(4, 3, 2), **options):
    return limit(network, times, widths=widths, labels="grid", **{"label_error": False} | options)


@pytest.fixture(scope="module")
def deep_limit():
    return on_grid(deep(), observe=PREDICTIONS, label_error=True)


def test_a_deep_network_has_its_known_limit(deep_limit):
    np.testing.assert_allclose(deep_limit["loss"], DEEP_LOSS, atol=1e-6, rtol=0)
    assert deep_limit["W1"].dims == ("time", "layer1", "layer0")
    assert deep_limit.attrs["noise_effect"] == pytest.approx(0.141 - 0.131, abs=1e-3)
    assert "note" not in deep_limit.attrs


def test_a_directed_kernel_that_is_used_three_times_has_its_known_limit():
    noisy, flow = (
        on_grid(recurrent(), widths=2, **k) for k in ({}, {"noise": False, "tolerance": 1e-4})
    )
    np.testing.assert_allclose(noisy["loss"], RECURRENT_LOSS, atol=1e-6, rtol=0)
    assert flow["loss"][-1] == pytest.approx(0.088, abs=5e-4)


def test_the_error_from_the_labels_covers_the_way_to_infinitely_many(deep_limit):
    coarse, fine = (on_grid(deep(), widths=n, tolerance=1e-6)["loss"] for n in (16, 32))
    np.testing.assert_allclose((4 * fine - coarse) / 3, DEEP_WIDE_LOSS, atol=1e-6, rtol=0)
    gap = abs(deep_limit["loss"] - DEEP_WIDE_LOSS)
    assert 1 < deep_limit["loss_label_error"].max() / gap.max() < 3
    assert (gap < 1.3 * deep_limit["loss_label_error"]).all()


def test_many_labels_are_judged_by_half_as_many(monkeypatch):
    monkeypatch.setattr("graphon_mv.nn.survey._MANY_LABELS", 16)
    found = limit(deep(), TIMES, widths=16, tolerance=1e-4, rng=0)
    assert 1 < found["loss_label_error"].max() / abs(found["loss"] - DEEP_WIDE_LOSS).max() < 30
    assert found.attrs["stable"]


@pytest.mark.parametrize("engine", ["deterministic", "particles"])
def test_the_errors_cover_the_gap_to_a_finer_run(deep_limit, engine):
    rough = on_grid(deep(), tolerance=5e-3, engine=engine, observe=PREDICTIONS, rng=0)
    gaps = (rough - deep_limit) ** 2
    assert 1e-8 < gaps["W1"].mean(("layer0", "layer1")).max() ** 0.5 < 5e-3
    assert (gaps["loss"] ** 0.5 <= 4 * rough["loss_error"] + 1e-12).all()
    assert (gaps["f"].mean("f_axis0") ** 0.5 <= 4 * rough["f_error"] + 1e-12).all()


def symmetric(sigma):
    """Triangles, a non-linear function of an entrywise term and decay, on a box off centre."""

    def start(x, y):
        return 0.5 + 0.2 * np.cos(3 * (x - y)) * (x + y - 1)

    def init(u):
        values = start(u.numpy(), u.numpy().T)
        options = {"spread": 0.1, "decay": 0.4, "features": {"E": torch.exp}}
        return {"W": Edges(values, sigma=sigma, box=(0.1, 0.9), **options)}

    def loss(p):
        w = (p["W"] + p["W"].T) / 2
        return (w @ w * w).mean() / len(w) - p["W"].mean() + 0.1 * p["E"].mean() ** 2

    penalty = 0.1 * gmv.entrywise(torch.exp) ** 2 + 0.2 * gmv.entrywise(2)
    nodes = (np.arange(3) + 0.5) / 3

    def quantile(u, x, y):
        return start(nodes[(3 * x).astype(int)], nodes[(3 * y).astype(int)]) + 0.1 * (2 * u - 1)

    objective = gmv.triangle() - gmv.edge() + penalty
    problem = gmv.Problem(objective, gmv.Quantile(quantile), sigma=sigma, box=(0.1, 0.9))
    return Network(init, loss, label_dims=1), problem


@pytest.mark.parametrize(
    ("sigma", "engine", "tolerance"),
    [(0.3, "deterministic", 1e-6), (0, "deterministic", 1e-5), (0.3, "particles", 6e-3)],
)
def test_a_symmetric_problem_agrees_with_the_graphon_engines(sigma, engine, tolerance):
    network, problem = symmetric(sigma)
    solve = gmv.solve_fokker_planck if sigma else gmv.gradient_flow
    expected = solve(problem, [0.5, 2], resolution=3, tolerance=tolerance / 10)["gamma"]
    found = on_grid(network, [0.5, 2], 3, engine=engine, tolerance=tolerance, rng=0)
    np.testing.assert_allclose(found["W"], expected, atol=tolerance, rtol=0)


def test_with_distant_walls_it_is_an_ode_and_says_so():
    def init(u, v):
        kernel = torch.cos(3 * (v - u.T))[:, :, None] * torch.tensor([1, -0.5])
        return {
            "W": Edges(kernel, sigma=0.5, spread=0.3, box=(-40, 50), rate=2, decay=0.1),
            "a": Neurons(30 * v[:, 0], rate=0.5, decay=0.2),
            "c": Shared(0, rate=3),
            "h": torch.cat([u, 1 - u], dim=1),
        }

    def output(w, a, c, h):
        return (a * torch.tanh((w * h).sum(2).mean(1) / 5)).mean() + c

    def loss(p):
        return (output(*(p[name] for name in "Wach")) - 200).square() / 200

    result = on_grid(Network(init, loss, label_dims=(1, 1)), [0, 0.1], (3, 2), tolerance=1e-7)
    assert "noise-free flow" in result.attrs["note"]
    first, last = parameters(result, 0), parameters(result)
    factors = torch.tensor([2.0 * 6] * 12 + [0.5 * 2] * 2 + [3.0], dtype=torch.float64)
    decays = torch.tensor([2 * 0.1] * 12 + [0.5 * 0.2] * 2 + [0], dtype=torch.float64)

    def drift(t, flat):
        x = torch.tensor(flat, requires_grad=True)
        value = loss({"W": x[:12].view(2, 3, 2), "a": x[12:14], "c": x[14], "h": first["h"]})
        return -(factors * torch.autograd.grad(value, x)[0] + decays * x).detach()

    start, end = (np.concatenate([p[name].ravel() for name in "Wac"]) for p in (first, last))
    expected = solve_ivp(drift, (0, 0.1), start, rtol=1e-10, atol=1e-10).y[:, -1]
    np.testing.assert_allclose(end, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("engine", ["deterministic", "particles"])
def test_a_free_parameter_may_go_far_beside_a_kernel_at_its_walls(engine):
    def init(u):
        return {"W": Edges(0 * (u + u.T), sigma=1, box=(0, 1)), "c": Shared(0)}

    network = Network(init, lambda p: 2 * p["W"].mean() - 100 * p["c"], label_dims=1)
    result = on_grid(network, 4, 1, engine=engine, tolerance=3e-3, rng=0)
    assert result["c"].item() == pytest.approx(400)
    # The state at rest has the density exp(-4x).
    assert result["W"].item() == pytest.approx(1 / 4 - 1 / np.expm1(4), abs=3e-3)


@pytest.mark.parametrize("sigma", [0, 1])
def test_a_free_parameter_may_go_far_and_come_back_between_saved_times(sigma):
    def init(u):
        return {"W": Edges(0 * (u + u.T), sigma=sigma, box=(0, 1)), "c": Shared([0, 0])}

    def loss(p):  # c₁ = 1 - exp(-t), and c₀ = 200·t·exp(-t).
        c = p["c"]
        return (c[0] - 200 * (1 - c[1].detach())) ** 2 / 2 + (c[1] - 1) ** 2 / 2

    result = on_grid(Network(init, loss, label_dims=1), 6, 1, tolerance=1e-4)
    assert result["c"][0, 0] == pytest.approx(1200 * np.exp(-6), abs=2e-4)


def test_little_noise_is_left_to_particles():
    result, flow = on_grid(deep(sigma=0.003), rng=0), on_grid(deep(), noise=False, tolerance=1e-5)
    assert result.attrs["solver"] == "simulate_limit"
    assert flow["loss"][-1] == pytest.approx(0.131, abs=5e-4)
    np.testing.assert_allclose(result["loss"], flow["loss"], atol=1e-4)


def test_a_step_removes_most_of_the_bias_of_clipping():
    step, rng, x = 0.04, np.random.default_rng(0), np.zeros(200_000)
    for _ in range(25):
        x = np.clip(x + 0.5 * step + 0.5 * step**0.5 * rng.normal(size=len(x)), 0, 2)

    def init(u):
        return {"W": Edges(0 * (u + u.T), sigma=0.5, box=(0, 2))}

    network = Network(init, lambda p: -0.5 * p["W"].mean(), label_dims=1)
    plain, moved = (on_grid(network, 1, 1, step=s)["W"].item() - x.mean() for s in (None, step))
    assert abs(moved) < 0.008 < 0.04 < abs(plain)


def independent_kernels(mean):
    def init(u, v, w):
        kernels = {"W1": mean * torch.cos(3 * (v - u.T)), "W2": mean * torch.cos(3 * (w - v.T))}
        edges = {
            k: Edges(x, spread=0.5, sigma=0.5, box=(-1, 1), rate=3) for k, x in kernels.items()
        }
        return edges | {"U": Neurons(3 * u[:, 0]), "b": 0 * v[:, 0], "a": Neurons(8 * w[:, 0] - 4)}

    return Network(init, deep_loss, label_dims=(1, 1, 1), data=deep().data)


def test_a_saddle_that_real_networks_leave_is_no_prediction():
    stuck, options = independent_kernels(0), {"widths": 4, "labels": "grid", "rng": 0}
    with pytest.raises(UnstableStateError, match="saddle that real networks leave"):
        limit(stuck, 2, **options)
    with pytest.warns(AccuracyWarning, match="saddle"):
        result = limit(stuck, [0, 2], on_saddle="warn", **options)
    real = gmv.nn.train(stuck, [0, 2], clones=32, step=0.04, **options)
    assert not result.attrs["stable"]
    assert np.ptp(result["loss"].values) < 1e-6 < 0.05 < np.ptp(real["loss"].values)
    assert limit(stuck, 0.2, **options).attrs["stable"]  # They have not left yet.
    assert limit(independent_kernels(0.4), 4, tolerance=1e-3, **options).attrs["stable"]


@pytest.mark.parametrize(
    "term",
    [
        lambda p: 1e-3 * p["W1"].square().mean(),
        lambda p: p["W2"].abs().mean(),
        lambda p: (p["W1"].tanh() * p["U"]).mean(),
        lambda p: p["W1"].max(),
        lambda p: (
            (p["W1"] @ p["W1"].T / len(p["U"])).square().mean() + 0.01 * (p["W1"] ** 2).mean()
        ),
    ],
)
def test_a_hidden_entrywise_term_is_refused(term):
    with pytest.raises(ValueError, match=r"single entries of 'W\d'.*decay="):
        on_grid(deep(lambda p, x, y: deep_loss(p, x, y) + term(p)))


@pytest.mark.parametrize(
    "term",
    [
        lambda p: (p["W1"] @ p["W1"].T / len(p["U"])).square().mean(),
        lambda p: p["W1"].mean(1).square().mean() + p["a"].square().mean(),
        lambda p: (p["W2"] @ p["W1"] / len(p["b"])).square().mean(),
    ],
)
def test_a_function_of_averages_is_not(term):
    network = deep(lambda p, x, y: deep_loss(p, x, y) + term(p))
    assert on_grid(network, 0)["loss"].item() > DEEP_LOSS[0]


def test_a_gradient_that_jumps_loosens_the_default_tolerance():
    def error(size):
        return deep(lambda p, x, y: size(deep_forward(p, x) - y).mean())

    assert not has_kinks(error(torch.square))
    # This gradient passes through 0 where all neurons do, and is smooth there.
    assert not any(has_kinks(draw(seed, saddles=False)[0]) for seed in (200, 203, 204))
    assert not has_kinks(error(lambda r: torch.nn.functional.huber_loss(r, 0 * r, delta=0.3)))
    assert 1e-3 < on_grid(error(torch.abs), 0.2).attrs["tolerance"] <= 2e-2


def test_a_loss_that_sums_or_is_random_is_refused():
    with pytest.raises(ValueError, match="each neuron of layer 2 was cloned"):
        on_grid(deep(lambda p, x, y: deep_loss(p, x, y) + 1e-3 * p["a"].square().sum()))
    with pytest.raises(ValueError, match="turn dropout off"):
        on_grid(deep(lambda p, x, y: deep_loss(p, x, y) * torch.rand(())))


def test_a_loss_may_hold_its_own_data_in_float32(deep_limit):
    x, y = (part.float() for part in deep().data)

    def loss(p):
        h = torch.tanh(x[:, None] @ p["U"][None])
        h = torch.tanh(2 * h @ p["W1"].T / h.shape[1] + p["b"])
        return (
            (p["a"] * torch.tanh(2 * h @ p["W2"].T / h.shape[1])).mean(1) - y
        ).square().mean() / 2

    with torch.inference_mode():
        result = on_grid(Network(deep().init, loss, label_dims=(1, 1, 1)), 0.5)
    assert result["loss"].item() == pytest.approx(deep_limit["loss"][1].item(), abs=1e-6)


def test_a_stored_limit_gives_predictions_in_one_line(deep_limit, tmp_path):
    gmv.save(deep_limit, tmp_path / "limit.nc")
    loaded = gmv.load(tmp_path / "limit.nc")
    np.testing.assert_allclose(
        deep_forward(parameters(loaded, 2), NEW), deep_limit["f"].sel(time=2)
    )
    with pytest.raises(ValueError, match=r"time=3\.5 was not saved"):
        parameters(loaded, 3.5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"widths": 10**5}, MemoryError, "widths=.*few tens"),
        ({"widths": (4, 3)}, ValueError, "each of the 3 layers"),
        ({"tolerance": 1e-14}, ValueError, "finer than rounding"),
        ({"step": 0}, ValueError, "step must be positive"),
        ({"observe": {"W1": len}}, ValueError, "cannot use the name"),
        ({"observe": {"loss_error": len}}, ValueError, "needs the name"),
        ({"observe": {"f": lambda p: p["V"]}}, ValueError, r"observe\['f'\] must be.*'V'"),
    ],
)
def test_bad_requests_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        on_grid(deep(), **options)
