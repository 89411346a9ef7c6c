import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from stress.spectrum import growth_rates

import graphon_mv as gmv
from graphon_mv.errors import EngineLimitError
from graphon_mv.response import spectrum

from reference import general, triangles_through, turan, wright_fisher

E, T, STAR = gmv.edge(), gmv.triangle(), gmv.star(2)
TWO = [[0.1, 0.9], [0.9, 0.1]]


def degrees(beta):
    return gmv.Problem(-beta * (STAR - E**2), 0, sigma=1, box=(-1, 1))


def own(x):
    return x


@pytest.mark.parametrize(("beta", "known"), [(1, -0.4149637), (2, 0.4182733)])
def test_the_rate_of_splitting_by_degree(beta, known):
    def defect(rate):
        kappa = np.sqrt(2 * rate + 0j)
        return (beta * (1 - np.tanh(kappa) / kappa) / rate).real - 1

    exact = brentq(defect, known - 0.1, known + 0.1, xtol=1e-14)
    found = gmv.stability(degrees(beta), gmv.stationary(degrees(beta)))
    assert exact == pytest.approx(known, abs=1e-7)
    assert found.growth_rate.values == pytest.approx([exact, *[-(np.pi**2) / 8] * 2], abs=1e-9)
    assert found.kind[0] == "split"
    assert found.stable.item() is (known < 0)
    np.testing.assert_allclose(found.mode[0], np.sqrt(2) * np.diag([1, -1]), atol=1e-12)


@pytest.mark.parametrize("sigma", [1, 0.1, 0.02])
@pytest.mark.parametrize("is_gradient", [True, False])
def test_a_constant_push_on_a_wall(sigma, is_gradient):
    """The rates are b²/2σ² + (kπσ)²/2. At a small σ they are very badly conditioned."""
    objective, drift = (0.5 * E, None) if is_gradient else (None, lambda t, x, gamma: -0.5)
    problem = gmv.Problem(objective, 0, sigma=sigma, box=(0, 1), drift=drift)
    found = gmv.stability(problem, sigma**2 - 1 / np.expm1(min(sigma**-2, 500)), count=6)
    exact = -(0.125 / sigma**2 + (np.pi * sigma * np.array([1, 2])) ** 2 / 2)
    assert found.growth_rate.values == pytest.approx(exact.repeat(3), rel=1e-8)


@pytest.mark.parametrize("speed", [1e-8, 1e8])
def test_the_unit_of_time_does_not_matter(speed):
    def sigma(t, gamma):
        return speed**0.5

    found = gmv.stability(gmv.Problem(-2 * speed * (STAR - E**2), 0, sigma=sigma, box=(-1, 1)), 0)
    assert found.growth_rate[0] / speed == pytest.approx(0.4182733, abs=1e-7)
    assert not found.stable


def test_a_well_has_the_rates_of_ornstein_and_uhlenbeck():
    problem = gmv.Problem(gmv.entrywise(lambda x: 5 * x**2) - 2 * E**2, 0, sigma=0.1, box=(-1, 1))
    found = gmv.stability(problem, 0, count=4)
    assert found.growth_rate.values == pytest.approx([-6, -10, -10, -20], abs=1e-6)
    assert not found.mode[3].any()  # Only the variance moves.


BRUTE = {
    "two blocks": (
        turan(TWO, 0.3),
        lambda x, mean: 1 - 3 * triangles_through(mean(own)),
        lambda x, mean: 0.3,
    ),
    "a function of the second moment": (
        gmv.Problem(T - E + gmv.entrywise(2) ** 2, 0.5, sigma=0.4, box=(0, 1)),
        lambda x, mean: 1 - 3 * triangles_through(mean(own)) - 4 * x * mean(torch.square).mean(),
        lambda x, mean: 0.4,
    ),
    "noise that reads the entry and the graphon": (
        gmv.Problem(T - E, 0.5, sigma=lambda t, x, gamma: 0.2 + x * gamma.mean(), box=(0, 1)),
        lambda x, mean: 1 - 3 * triangles_through(mean(own)),
        lambda x, mean: 0.2 + x * mean(own).mean(),
    ),
}


@pytest.mark.parametrize("name", BRUTE)
def test_rates_against_finite_volumes_on_a_split_grid(name):
    problem, drift, sigma = BRUTE[name]
    found = gmv.stability(problem, gmv.solve_fokker_planck(problem, 15, tolerance=1e-4), count=4)
    push, rates, _ = growth_rates(
        drift, sigma, found.gamma.values, problem.box, 96 // len(found.x) - 8
    )
    ours = found.growth_rate.values + 1j * found.frequency.values
    np.testing.assert_allclose(push, 0, atol=1e-6)
    assert np.abs(ours[:, None] - rates).min(axis=1).max() < 1e-5
    faster = rates[(rates.real > ours[-1].real + 1e-3) & (rates.imag >= 0)]
    assert np.abs(faster[:, None] - ours).min(axis=1).max() < 1e-5


def test_the_engine_grows_a_mode_at_its_rate_on_unequal_blocks():
    """Nothing here is linearised: the whole equation runs from the state, moved along the mode."""
    start = gmv.StepGraphon([[0.9, 0.5], [0.5, 0.1]], [0.3, 0.7])
    problem = gmv.Problem(E**2 - STAR + 4 * (E - 0.5) ** 2, start, sigma=0.35, box=(0, 1))
    found = gmv.stability(problem, gmv.stationary(problem)).isel(rank=0)
    starts = (problem.replace(initial=found.gamma + size * found.mode) for size in (4e-3, -4e-3))
    up, down = (gmv.solve_fokker_planck(each, [14, 15], tolerance=1e-5).gamma for each in starts)
    before, after = (up - down).values
    sizes = [
        np.linalg.lstsq(found.mode.values.reshape(-1, 1), each.ravel())[0]
        for each in (before, after)
    ]
    assert np.log(sizes[1] / sizes[0]) == pytest.approx(found.growth_rate.item(), abs=5e-3)
    np.testing.assert_allclose(after / sizes[1], found.mode, atol=0.02)


def test_noise_that_vanishes_at_the_walls():
    """The drift is linear in x, so Γ obeys an ODE, and each law's rates are Jacobi's."""
    problem = general("closure").replace(initial=0.4)
    found = gmv.stability(problem, gmv.solve_fokker_planck(problem, 80, tolerance=1e-4))
    np.testing.assert_allclose(found.gamma, 0.5, atol=1e-9)
    assert found.growth_rate.values == pytest.approx([-0.2, -0.7, -1.2], abs=1e-7)
    assert list(found.kind) == ["blocks", "split", "entries"]


@pytest.mark.parametrize("infection", [0.3, 0.9])
def test_a_state_that_lies_on_a_wall(infection):
    def drift(t, x, gamma):
        return infection * (1 - x) * gamma.mean() - 0.6 * x

    found = gmv.stability(gmv.Problem(None, 0, drift=drift, sigma=wright_fisher, box=(0, 1)), 0)
    assert found.growth_rate[0] == pytest.approx(infection - 0.6, abs=1e-7)


def turning(t, x, gamma):
    """It reads the labels: the degrees' cosine drives their sine, and that drives it back."""
    angles = 2 * torch.pi * (torch.arange(len(gamma), dtype=gamma.dtype) + 0.5) / len(gamma)
    lags = angles[:, None] - angles
    push = (3 * lags.cos() + 4 * lags.sin()) @ gamma.mean(1) / len(gamma)
    return push[:, None] + push - x


@pytest.mark.parametrize("most_dense", [10**4, 0])
def test_an_oscillation_that_grows(most_dense, monkeypatch):
    monkeypatch.setattr(spectrum, "_MOST_DENSE", most_dense)
    problem = gmv.Problem(None, 0, drift=turning, sigma=0.2, box=(-1, 1))
    found = gmv.stability(problem, 0, resolution=4, count=1).squeeze("rank")
    assert (found.growth_rate, found.frequency) == pytest.approx((0.5, 2), abs=1e-6)
    assert not found.stable
    mode, sine = (torch.tensor(found[name].values[::2, ::2]) for name in ("mode", "mode_sine"))
    np.testing.assert_allclose(turning(0, mode, mode), 0.5 * mode + 2 * sine, atol=1e-5)


def test_a_function_start_and_the_error_of_its_labels():
    found = gmv.stability(turan(), gmv.stationary(turan()))
    constant = gmv.stability(turan(0.5), gmv.stationary(turan(0.5)))
    np.testing.assert_allclose(found.growth_rate, constant.growth_rate, atol=1e-9)
    assert found.label_error < 1e-9
    assert found.mode.shape == (3, 64, 64)


def test_a_function_that_is_constant_on_blocks_is_taken_on_them():
    problem = turan(gmv.block_model(TWO, [0.5431, 0.4569])).replace(sigma=0.1)
    rest = gmv.stationary(problem)
    true, values = gmv.stability(problem, rest), rest.gamma.values

    def kernel(x, y):
        return values[(x > 0.5431).astype(int), (y > 0.5431).astype(int)]

    found = gmv.stability(problem, kernel)
    np.testing.assert_allclose(found.growth_rate, true.growth_rate, atol=1e-6)
    assert not found.label_error


def zigzag(x, y):
    """Its sign changes at three labels that a grid rounds, but by symmetry its parts are equal."""
    f, g = (np.cos(np.pi * np.interp(z, [0, 0.275, 0.522, 1], [0, 1, 0, 1])) for z in (x, y))
    return 0.5 - 0.45 * f * g


def test_parts_that_form_from_a_function_get_their_true_widths():
    problem = turan(zigzag, 0.25)
    rest = gmv.stationary(problem, resolution=32)
    rounded = gmv.stability(problem, rest)
    rest.attrs["label_error"] = rest.attrs["estimated_error"]  # As if it had chosen those cells.
    found = gmv.stability(problem, rest)
    true = gmv.stability(turan(TWO), gmv.stationary(turan(TWO)))
    assert abs(rounded.growth_rate - true.growth_rate).min() > 0.05
    gap = abs(found.growth_rate - true.growth_rate)[:2].max()  # The two parts share the second.
    assert gap < found.estimated_error < -1e-3 * true.growth_rate[0]
    # No other start can tell those widths.
    for other in 0.5, lambda x, y: zigzag(1 - x, 1 - y):
        with pytest.warns(gmv.AccuracyWarning, match="32 cells a side"):
            same = gmv.stability(turan(other, 0.25), rest)
        assert (abs(same.growth_rate - true.growth_rate) < same.growth_rate_error).all()
    with pytest.raises(ValueError, match="out of reach"):
        gmv.stability(turan(0.5), rest, tolerance=1e-3)


def test_label_error_covers_the_gap_to_a_finer_grid():
    def misfit(w):
        return (w.mean(1) - (torch.arange(len(w)) + 0.5) / len(w)).square().mean()

    problem = gmv.Problem(gmv.functional(misfit) + T, 0.5, sigma=0.3, box=(0, 1))
    coarse, fine = (
        gmv.stability(problem, gmv.stationary(problem, resolution=m), count=1) for m in (6, 12)
    )
    assert 1e-3 < abs(coarse.growth_rate - fine.growth_rate) < coarse.label_error < 0.1


@pytest.mark.parametrize("sigma", [0.3, lambda t, gamma: 0.3])
def test_a_graphon_alone_tells_a_state_with_a_second_moment(sigma):
    problem = gmv.Problem(T - 2 * gmv.entrywise(2) ** 2 + 0.8 * E, 0.2, sigma=0.3, box=(0, 1))
    rest = gmv.stationary(problem)
    found = gmv.stability(problem.replace(sigma=sigma), rest.gamma.item())
    np.testing.assert_allclose(found.growth_rate, gmv.stability(problem, rest).growth_rate, 1e-6)


def test_any_form_of_rest_gives_the_same_and_can_be_saved(tmp_path):
    problem = turan(TWO)
    rest = gmv.stationary(problem)
    found = gmv.stability(problem, rest)
    rounded = rest.gamma.values.round(3)
    for other in rest.gamma, rounded.tolist(), torch.tensor(rounded).float(), found:
        same = gmv.stability(problem, other)
        np.testing.assert_allclose(same.growth_rate, found.growth_rate, atol=1e-8)
    gmv.save(found, tmp_path / "rates.nc")
    assert gmv.load(tmp_path / "rates.nc").identical(found)


@pytest.mark.parametrize(
    ("problem", "rest", "options", "message"),
    [
        (turan(TWO), TWO, {}, "rest is not at rest"),
        (turan(TWO), 0.575, {}, "rest is not at rest"),
        (turan(TWO, 0), 0.5, {}, "sigma > 0"),
        (turan(TWO, lambda t, gamma: 0.25 + (t > 1e9)), 0.5, {}, "sigma reads t"),
        (gmv.Problem(E, 0, sigma=1, box=(0, 1), drift=lambda t, x, g: -t), 0, {}, "drift reads t"),
        (turan(TWO), 2, {}, "outside box"),
        (turan(TWO), 0.57, {"tolerance": 1e-12}, "finer than rounding"),
        (turan(TWO), 0.57, {"count": 0}, "count must be"),
        (turan(TWO, 1e-3), [[0, 1], [1, 0]], {}, "sigma is too small"),
    ],
)
def test_refusals(problem, rest, options, message):
    with pytest.raises(ValueError, match=message):
        gmv.stability(problem, rest, **options)


def test_walls_that_both_absorb_are_refused():
    with pytest.raises(EngineLimitError, match="both walls absorb"):
        gmv.stability(gmv.Problem(None, 0.5, sigma=wright_fisher, box=(0, 1)), 0.5)


def test_what_has_no_potential_has_no_gibbs_state_or_free_energy():
    problem = general("closure")
    with pytest.raises(ValueError, match="stationary needs the drift of an objective"):
        gmv.stationary(problem)
    with pytest.raises(ValueError, match="free_energy needs the drift of an objective"):
        gmv.free_energy(problem, gmv.stationary(turan(0.5)))
