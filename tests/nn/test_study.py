from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from nn.reference_networks import DEEP_LOSS, deep, deep_forward, deep_loss

import graphon_mv as gmv
from graphon_mv import nn
from graphon_mv.nn.claim import Claim, Quantity
from graphon_mv.nn.default_step import longest_step

X = torch.linspace(-1, 1, 5, dtype=torch.float64)
TIMES, LABELS = [0.5, 1], {"widths": (4, 3, 2), "labels": "grid"}
OPTIONS = {"clones": (4, 8, 16), "observe": {"f": lambda p: deep_forward(p, X)}, "rng": 0}


def test_it_converges_to_the_known_limit_at_the_usual_rate():
    study = nn.convergence_study(deep(), TIMES, **LABELS, **OPTIONS)
    np.testing.assert_allclose(study.limit_loss, DEEP_LOSS[1:3], atol=2e-6)
    assert study.quantity.values.tolist() == ["loss", "f", "W1", "W2"]
    assert study.n.values.tolist() == [16, 32, 64]
    assert {study.attrs["verdict"], *study.verdict.values} == {"converges"}
    np.testing.assert_allclose(study.rate.sel(quantity=["W1", "W2"]), -0.5, atol=0.25)
    gaps = abs(study.loss - study.limit_loss)
    np.testing.assert_allclose(gaps, study.gap_lower.sel(quantity="loss"), atol=1e-15)


def test_a_study_is_saved_and_resumed(tmp_path):
    options = LABELS | {"clones": (1, 2), "replicas": 2, "batch": 4, "checkpoint": tmp_path / "in"}
    study = nn.convergence_study(deep(), 0.1, **options)
    assert "3 replicas" in study.attrs["reason"]
    gmv.save(study, tmp_path / "study.nc")
    with ThreadPoolExecutor(1) as executor:
        again = nn.convergence_study(deep(), 0.1, **options, executor=executor)
    assert again.identical(gmv.load(tmp_path / "study.nc"))


@pytest.mark.parametrize("claim", [{"noise": False}, {"step": 0.1}])
def test_a_wrong_limit_does_not_converge(claim):
    limit = nn.limit(deep(), TIMES, **LABELS, **claim, tolerance=1e-5, label_error=False)
    study = nn.convergence_study(deep(), TIMES, limit=limit, **OPTIONS)
    assert study.attrs["verdict"] == "does not converge"
    truth = np.abs(limit.loss - DEEP_LOSS[1:3]).max().item()
    assert study.floor.sel(quantity="loss").item() == pytest.approx(truth, rel=0.3)


def test_a_fixed_step_leaves_a_floor():
    study = nn.convergence_study(deep(), TIMES, **LABELS, **OPTIONS, step=0.125)
    assert study.attrs["verdict"] == "does not converge"


def test_without_noise_only_eulers_error_is_left():
    study = nn.convergence_study(deep(sigma=0, box=(-9, 9)), TIMES, **LABELS, **OPTIONS)
    assert study.attrs["verdict"] == "converges"
    assert study.runs.values.tolist() == [1, 1, 1]
    np.testing.assert_allclose(study.rate, -1, atol=0.1)


def test_a_kernels_gap_is_its_cut_norm_from_the_cloned_limit():
    limit = nn.limit(deep(), 0.5, **LABELS, tolerance=1e-3, label_error=False)
    p = nn.parameters(nn.train(deep(), 0.5, **LABELS, clones=3, step=0.1, rng=0))
    found = Claim(deep(), limit, [0.5], None).measure(p, None, 0, clones=3, with_gaps=True)
    gap = p["W1"].numpy() - np.kron(limit.W1[0], np.ones((3, 3)))
    assert found["bounds"][1] == pytest.approx(gmv.cut_norm(gap).lower)
    assert found["difference1"][1] == pytest.approx(gap[:3, 3:6].mean())


def test_a_sketch_keeps_the_size_of_even_a_constant():
    sketch = Quantity(np.empty(0), 1, 0, True).sketch(np.full((90, 70), 3.0))
    assert np.sqrt(np.mean(sketch**2)) == pytest.approx(3, rel=4.5 / 32)


def test_the_default_step_divides_the_times_and_follows_a_stiff_loss():
    def step(factor):
        network = deep(lambda *given: factor * deep_loss(*given))
        return longest_step(network.start((4, 3, 2), "grid", 0), np.array([0.3, 0.9]))

    assert 0.3 / step(1) == pytest.approx(round(0.3 / step(1)))
    assert step(40) < step(1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"clones": 4}, ValueError, "clones must hold 2 or more"),
        ({"clones": (2, 10**6)}, MemoryError, "neurons"),
        ({"times": 0}, ValueError, "nothing has moved"),
        ({"step": lambda n: -1}, ValueError, "step must be positive"),
        ({"bacth": 2}, TypeError, "Did you mean 'batch'"),
        ({"limit": 3}, ValueError, "brings its own widths"),
        ({"limit": 3, "widths": None, "labels": None}, ValueError, "a result of nn.limit"),
        ({"observe": {"all": lambda p: p["a"]}}, ValueError, "Average over the wide axes"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        nn.convergence_study(**{"network": deep(), "times": 0.1} | LABELS | OPTIONS | change)
