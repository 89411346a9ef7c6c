import itertools

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import graphon_mv as gmv
from graphon_mv.studies.entry_statistics import law_distances, pooled_covariances

from reference import reflected_density, turan


def test_pooled_covariances_equal_brute_force():
    weights = np.random.default_rng(0).normal(size=(5, 1, 6, 6))
    weights = weights + weights.swapaxes(-1, -2)
    found = {2: [], 1: [], 0: []}
    for e, f in itertools.product(itertools.combinations(range(6), 2), repeat=2):
        found[len({*e} & {*f})].append(np.cov(weights[:, 0, *e], weights[:, 0, *f])[0, 1])
    np.testing.assert_allclose(pooled_covariances(weights)[:, 0], [*map(np.mean, found.values())])


def test_the_distances_are_scipys_up_to_a_bin():
    samples = np.random.default_rng(0).beta(2, 3, 400) * 2 - 1
    found = law_distances(samples[:, None], np.full((1, 1000), 0.5), (-1, 1))
    uniform = np.linspace(-1, 1, 10_001)
    assert found["wasserstein"] == pytest.approx(
        stats.wasserstein_distance(samples, uniform), abs=2e-3
    )
    assert found["kolmogorov"] == pytest.approx(
        stats.kstest(samples, "uniform", (-1, 2))[0], abs=2e-3
    )
    assert found["kolmogorov_noise"] == pytest.approx(stats.kstwo.mean(400), rel=0.1)


def test_chaos_propagates_for_the_triangle(tmp_path):
    result = gmv.chaos_study(turan(), [0, 1], sizes=[4, 16, 64], resolution=16, rng=0)
    end = result.sel(time=1)
    assert end.wasserstein[0] > 3 * end.wasserstein_noise[0]
    assert end.wasserstein[-1] < 3 * end.wasserstein_noise[-1]
    assert (end.correlation < -10 * end.correlation_stderr).all()
    assert end.correlation[1] / end.correlation[2] == pytest.approx(4, rel=0.15)
    assert abs(end.disjoint_correlation[-1]) < abs(end.correlation[-1]) / 10
    np.testing.assert_allclose(result.entry.sel(time=0), gmv.ripple(*result.attrs["at"]))
    np.testing.assert_allclose(result.wasserstein.sel(time=0), 0, atol=1e-12)
    assert result.correlation.sel(time=0).isnull().all()
    gmv.save(result, tmp_path / "chaos.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "chaos.nc"), result)


def test_entries_that_do_not_interact_have_the_exact_law_unless_clipped():
    problem = gmv.Problem(-gmv.edge(), 0, sigma=1, box=(-1, 1))
    settings = {"sizes": 6, "step": 0.05, "replicas": 2000, "rng": 0}
    result = gmv.chaos_study(problem, 1, scheme="bridge", **settings).squeeze()
    exact = reflected_density(1, 0, result.value.to_numpy(), drift=1, sigma=1, box=(-1, 1))
    np.testing.assert_allclose(result.density, exact, atol=2e-3)
    bound = stats.kstwo.isf(1e-5, 2000)
    assert result.kolmogorov < bound < gmv.chaos_study(problem, 1, **settings).kolmogorov
    assert abs(result.correlation) < 5 * result.correlation_stderr


def test_a_noise_shared_through_the_degrees_shows_as_a_known_correlation():
    def gradient(w, rng):
        push = rng.normal(size=len(w))
        return push[:, None] + push

    problem = gmv.Problem(0 * gmv.edge(), 0, sigma=0, box=(-9, 9))
    result = gmv.chaos_study(problem, 0.1, sizes=8, step=0.1, gradient=gradient, rng=0).squeeze()
    assert abs(result.correlation - 0.5) < 5 * result.correlation_stderr < 0.1
    assert abs(result.disjoint_correlation) < 5 * result.disjoint_correlation_stderr


@pytest.mark.parametrize("at", [(0.1, 0.9), (0.9, 0.1), (0.29, 0.29), (0, 1)])
def test_the_entry_sits_at_its_labels(at):
    start = gmv.StepGraphon([[0.1, 0.9], [0.9, 0.3]], [0.3, 0.7])
    result = gmv.chaos_study(turan(start), [0, 0.1], sizes=5, replicas=32, at=at, rng=0)
    assert (result.entry.sel(time=0) == start(*at)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"at": (0.5, 2)}, "at must be two labels"),
        ({"sizes": [2, 8]}, "at least 4"),
        ({"replicas": 4}, "at least 32"),
        ({"labels": "random"}, "no argument 'labels'"),
        ({"problem": turan(sigma=0)}, "no entry is random"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.chaos_study(**{"problem": turan(), "times": 1} | settings)
