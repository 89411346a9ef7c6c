import numpy as np
import pytest
import torch
from stress.response import BLOCKS, EDGE, OBSERVE, TRIANGLE, paths

import graphon_mv as gmv

from reference import turan

UNEQUAL = gmv.StepGraphon(BLOCKS, [0.25, 0.75])


@pytest.mark.parametrize(
    ("start", "edges", "triangles", "by_label"),
    [
        (0.5, 0.0173, 0.0166, 0),
        (gmv.Bernoulli(0.5), 0.0209, 0.0181, 0),
        (UNEQUAL, 0.0164, 0.0157, 0.0098341),
    ],
)
def test_the_variances_of_edges_and_triangles(start, edges, triangles, by_label):
    found = gmv.fluctuations(turan(start), 1, observe=OBSERVE).squeeze()
    np.testing.assert_allclose(found.entry_variance, [edges, triangles], atol=5e-5)
    assert found.label_variance.sel(observable="triangles") == pytest.approx(by_label, abs=2e-7)
    assert found.attrs["estimated_error"] < 1e-3


def test_the_closed_form_at_rest():
    rest = gmv.stationary(turan(0.5))
    p, v = rest.gamma.item(), rest.variance.item()
    found = gmv.fluctuations(turan(rest), 3, observe={"edges": EDGE}).squeeze()
    exact = 2 * v / (1 + 12 * p * v / 0.25**2)
    # The start's independent entries have ten times that variance, which is gone but for e⁻¹⁸.
    assert abs(found.entry_variance - exact) < min(found.entry_variance_error + 1e-7, 1e-3 * exact)


def test_ornstein_uhlenbeck_at_every_time_and_to_a_tolerance():
    """Far from the walls the mean entry is one, with the rate 2 + 1."""
    times, start = np.array([0, 0.1, 0.5]), gmv.Quantile(lambda u, x, y: u - 0.5 + x * y)
    problem = gmv.Problem(EDGE**2 + gmv.entrywise(2) / 2, start, sigma=0.5, box=(-3, 4))
    found = gmv.fluctuations(problem, times, observe={"edges": EDGE}, tolerance=1e-4).squeeze()
    decay = np.exp(-6 * times)
    np.testing.assert_allclose(found["mean"], decay**0.5 / 4, atol=1e-5)
    np.testing.assert_allclose(found.entry_variance, decay / 6 + (1 - decay) / 12, rtol=1e-4)
    # The label x moves the start's mean by 2·x/2, whose variance is 1/12.
    np.testing.assert_allclose(found.label_variance, decay / 12, rtol=1e-4)


def test_a_drift_gives_what_its_objective_does():
    """Its function knows no weights, so V′ takes another way."""
    problem = gmv.Problem(
        None, UNEQUAL, sigma=0.25, box=(0, 1), drift=lambda t, x, gamma: 1 - 3 * paths(gamma)
    )
    settings = {"times": 0.3, "observe": {"triangles": TRIANGLE}, "tolerance": 5e-3}
    found, expected = (gmv.fluctuations(p, **settings) for p in (problem, turan(UNEQUAL)))
    for name in "entry_variance", "label_variance":
        gap = abs(found[name] - expected[name])
        assert gap < found[f"{name}_error"] + expected[f"{name}_error"] < 5e-3 * expected[name]


def test_a_result_is_stored_and_no_mode_of_torch_changes_it(tmp_path):
    problem = turan(0.5, torch.tensor(0.25, requires_grad=True))
    with torch.inference_mode():
        found = gmv.fluctuations(problem, [0, 0.1], labels="grid")
    assert found.identical(gmv.fluctuations(turan(0.5), [0, 0.1], labels="grid"))
    assert found.observable.item() == "objective"
    gmv.save(found, tmp_path / "clt.nc")
    assert gmv.load(tmp_path / "clt.nc").equals(found)


@pytest.mark.parametrize(
    ("problem", "arguments", "message"),
    [
        (turan(0.5, 0), {}, "sigma is 0"),
        (turan(0.5), {"times": 0}, "only 0"),
        (turan(0.5), {"tolerance": 2}, "tolerance is relative"),
        (turan(0.5), {"labels": "grids"}, "Did you mean 'grid'"),
        (turan(0.5), {"observe": {"mean": torch.mean}}, "must be an Objective"),
        (turan(0.5), {"observe": {"w": gmv.functional(lambda w: (w * w).mean())}}, "features"),
        (gmv.Problem(None, 0.5, sigma=1, box=(0, 1)), {}, "no objective"),
        (gmv.Problem(1e6 * (EDGE - 0.5) ** 2, 0.5, sigma=1, box=(0, 2)), {}, "stiff penalty"),
    ],
)
def test_refusals(problem, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.fluctuations(problem, **{"times": 1} | arguments)
