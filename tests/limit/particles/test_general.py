"""A user's drift and a σ that reads the entry, against closed forms and finite volumes."""

import math

import numpy as np
import pytest
import torch
import torchsde
from scipy import integrate, optimize, stats

import graphon_mv as gmv

from reference import GENERAL, KNOWN, general, turan, worst_rms

CELLS = 0, [0, 0, 1], [0, 1, 1]
WRIGHT_FISHER = GENERAL["closure"][1]


def simulate(drift, sigma, start, times, box=(0, 1), **options):
    problem = gmv.Problem(None, start, drift=drift, sigma=sigma, box=box)
    return gmv.simulate_limit(problem, times, rng=0, **options)


def assert_near(limit, found, expected, doubt=1e-6):
    """Within the default tolerance, and within three reported errors."""
    error = np.abs(np.ravel(found) - expected).max()
    assert error < 1e-3 * np.ptp(limit.attrs["box"])
    assert error < 3 * limit.attrs["estimated_error"] + doubt


@pytest.mark.parametrize("name", GENERAL)
def test_reference_values_with_no_settings(name):
    limit = gmv.simulate_limit(general(name), 2, rng=0)
    assert_near(limit, limit.gamma.values[CELLS], KNOWN[name])
    assert_near(limit, limit.variance.values[CELLS] ** 0.5, np.sqrt(KNOWN[f"{name}_variance"]))


def test_the_step_on_tensors_gives_them_too(device):
    limit = gmv.simulate_limit(general("closure"), 2, device=device, density=4, paths=2, rng=0)
    assert_near(limit, limit.gamma.values[CELLS], KNOWN["closure"])


def test_stratonovichs_equation_is_told_apart():
    """It adds σσ′/2 to the drift."""
    (drift, sigma), start = GENERAL["linear_noise"], general("linear_noise").initial
    wrong = simulate(lambda t, x, g: drift(t, x, g) + sigma(t, x, g) / 4, sigma, start, 2)
    assert np.abs(wrong.gamma.values[CELLS] - KNOWN["linear_noise"]).max() > 0.01


@pytest.mark.parametrize(
    ("name", "scheme", "steps", "order"),
    [
        ("selection", "bridge", [1 / 8, 1 / 16], 2),
        ("linear_noise", "mirror", [1 / 16, 1 / 64], 1),
        ("linear_noise", "projection", [1 / 32, 1 / 128], 0.5),
    ],
)
def test_weak_orders(name, scheme, steps, order):
    settings = {"particles": 2**15, "replicas": 4, "scheme": scheme, "rng": 0}
    runs = [gmv.simulate_limit(general(name), 2, dt=dt, **settings) for dt in steps]
    errors = [np.linalg.norm(run.gamma.values[CELLS] - KNOWN[name]) for run in runs]
    measured = math.log(errors[0] / errors[1], runs[1].attrs["steps"] / runs[0].attrs["steps"])
    assert measured == pytest.approx(order, rel=0.2)


def test_the_bridge_leaves_little_bias_at_a_wall_where_sigma_has_a_slope():
    """The mirror errs by 4·10⁻³ with these steps."""
    limit = gmv.simulate_limit(general("linear_noise"), 2, particles=2**13, dt=1 / 32, rng=0)
    np.testing.assert_allclose(limit.gamma.values[CELLS], KNOWN["linear_noise"], atol=4e-4)


def test_a_gradient_written_as_a_drift_agrees_with_its_objective():
    objective, box = gmv.triangle() - gmv.edge() + 0.2 * gmv.entropy(), (0.01, 0.99)
    start, options = [[0.1, 0.8], [0.8, 0.4]], {"particles": 512, "dt": 0.02}

    def drift(t, x, gamma):
        return 1 - 3 * gamma @ gamma / len(gamma) - 0.2 * x.logit()

    problem = gmv.Problem(objective, start, sigma=0.3, box=box)
    exact = gmv.solve_fokker_planck(problem, 1, tolerance=1e-5)
    limit = simulate(drift, 0.3, start, 1, box, observe={"objective_": objective})
    assert_near(limit, worst_rms(limit.gamma - exact.gamma), 0)
    assert_near(limit, limit.objective_, exact.objective.item())
    # On one seed the two differ only in how the mean field is extrapolated.
    twins = (
        gmv.simulate_limit(problem, 1, rng=0, **options),
        simulate(drift, 0.3, start, 1, box, **options),
    )
    assert worst_rms(twins[0].gamma - twins[1].gamma) < 2 * worst_rms(twins[0].gamma_stderr)


def test_walls_without_noise_absorb_and_never_push():
    """Neutral Wright-Fisher: X is a martingale, and E X(1 - X) falls at the rate σ²."""
    times = np.array([1, 4, 60])
    limit = simulate(None, WRIGHT_FISHER, 0.2, times, density=10, paths=200)
    assert_near(limit, limit.gamma, 0.2)
    assert_near(limit, limit.variance**0.5, np.sqrt(0.16 * -np.expm1(-times / 4)))
    assert_near(limit, limit.density[-1] / 10, [0.8, *[0] * 8, 0.2])
    assert max(limit.local_time_lo.max(), limit.local_time_hi.max()) < 2e-4
    assert set(limit.path[-1].values) == {0, 1}


def test_square_root_noise_comes_to_its_gamma_law_and_then_rests():
    """dX = (0.02 - X)dt + 0.25√X dB has a pole at 0 in its density at rest."""
    law = stats.gamma(0.64, scale=1 / 32)
    limit = simulate(lambda t, x, g: 0.02 - x, lambda t, x, g: x.sqrt() / 4, 0.5, 500, density=40)
    assert_near(limit, [limit.gamma.item(), limit.variance.item() ** 0.5], [law.mean(), law.std()])
    bins = np.diff(law.cdf(np.linspace(0, 1, 41)))
    assert_near(limit, worst_rms(limit.density.values[0] / 40 - bins), 0)
    assert limit.attrs["steps"] < 1000  # All the way would take over 3,000.


def test_a_zero_of_sigma_inside_the_box_absorbs_too():
    """X stays positive, so E|X| is constant. Euler's steps would cross, and widen the spread."""
    limit = simulate(None, lambda t, x, gamma: 0.3 * x.abs().sqrt(), 0.02, 1, box=(-1, 2))
    assert_near(limit, limit.variance**0.5, 0.3 * 0.02**0.5)


def test_a_drift_out_of_a_noiseless_wall_is_taken_up_by_its_local_time():
    limit = simulate(lambda t, x, gamma: -0.5, WRIGHT_FISHER, 0.1, 3)
    assert_near(limit, [limit.gamma.item(), limit.local_time_lo.item()], [0, 1.4])


@pytest.mark.parametrize("sigma", [0, 0.02])
def test_a_late_pulse_of_drift_is_not_skipped_as_rest(sigma):
    def drift(t, x, gamma):
        return 0.3 - x + (8.0 if 17.31 < t < 17.33 else 0.0)

    limit = simulate(drift, sigma, 0.3, 18)
    assert_near(limit, limit.gamma, 0.3 + 8 * (math.exp(-0.67) - math.exp(-0.69)))


def test_a_pulse_of_noise_that_reads_the_entry():
    limit = simulate(
        None, lambda t, x, g: (x * (1 - x)).sqrt() * (3 if 4 < t < 4.03 else 0), 0.4, 5
    )
    assert_near(limit, limit.variance**0.5, math.sqrt(0.24 * -math.expm1(-0.27)))


def test_a_cycle_of_the_mean_field_is_not_taken_for_rest():
    """The two blocks turn about (½, ½) at the rate 2π, and never come to rest."""
    turn = 2 * math.pi * torch.tensor([[0, 1.0], [-1, 0]])

    def drift(t, x, gamma):
        halves = gamma.view(2, len(gamma) // 2, 2, -1).mean(dim=(1, 3))
        speeds = torch.diag(turn.to(gamma) @ (halves.diagonal() - 0.5))
        return torch.kron(speeds, gamma.new_ones(len(gamma) // 2, len(gamma) // 2))

    problem = gmv.Problem(None, [[0.502, 0.5], [0.5, 0.5]], drift=drift, sigma=0, box=(0, 1))
    limit = gmv.simulate_limit(problem, 6.25, resolution=2, rng=0)
    np.testing.assert_allclose(limit.gamma.values[CELLS], [0.5, 0.5, 0.498], atol=5e-4)
    assert limit.attrs["steps"] < 1000  # A false rest shows as an error, which doubles them.


@pytest.mark.parametrize("sigma", [0, 0.01])
def test_a_narrow_well_in_a_drift_is_not_leapt(sigma):
    def drift(t, x, gamma):
        u = (x - 0.6) / 0.004
        return 1 - 10 * u * torch.exp(-u * u)

    rest = 0.6 + 0.004 * optimize.brentq(lambda u: 10 * u - math.exp(u * u), 0, 0.5)
    limit = simulate(drift, sigma, 0.4, 0.4)
    assert_near(limit, limit.gamma, rest, doubt=1e-5)


def test_a_drift_stops_at_the_first_rest_of_its_mean_field():
    limit = simulate(
        lambda t, x, g: 10 * (0.3 - 3 * g.mean() ** 2 + 3 * g.mean() ** 3), 0.002, 0, 2
    )
    assert_near(limit, limit.gamma, optimize.brentq(lambda p: 0.1 - p**2 + p**3, 0, 0.6))


@pytest.mark.parametrize("sigma", [0.002, 0.1])
def test_a_jump_in_the_drift_holds_a_two_sided_exponential_law(sigma):
    limit = simulate(lambda t, x, gamma: 0.5 - (x - 0.4).sign(), sigma, 0.45, 0.6)
    assert_near(limit, limit.gamma, 0.4 + 2 * sigma**2 / 3, doubt=1e-6 + sigma**4 / 5)


def test_a_kink_that_moves_with_the_mean_field():
    """For a normal X, the drift |X - Γ| would have the mean √(2v/π). It stays near that."""

    limit = simulate(lambda t, x, g: 0.2 * (x - g.mean()).abs(), 0.05, 0.5, 0.5)
    rise = integrate.quad(lambda t: 0.2 * 0.05 * math.sqrt(2 * t / math.pi), 0, 0.5)[0]
    assert_near(limit, limit.gamma, 0.5 + rise, doubt=2e-5)


def test_labels_and_tagged_particles_on_unequal_blocks():
    """With a drift that is linear in x, the mean follows an ODE."""
    widths, start = np.array([0.25, 0.75]), np.array([[0.2, 0.7], [0.7, 0.4]])
    drift = GENERAL["closure"][0]

    def velocity(_, flat):
        gamma = flat.reshape(2, 2)
        return (2 * (1 - gamma) * (gamma * widths @ gamma) + 0.1 - 0.7 * gamma).ravel()

    exact = integrate.solve_ivp(velocity, (0, 1), start.ravel(), rtol=1e-9).y[:, -1]
    tags = [(0.1, 0.9)] * 300 + [(0.1, 0.1)] * 200
    given = gmv.StepGraphon(start, widths)
    limit = simulate(drift, WRIGHT_FISHER, given, 1, labels=[0.1, 0.9], paths=tags)
    assert_near(limit, limit.gamma_at, exact)
    for paths, mean in zip(np.split(limit.path.values[0], [300]), exact[1::-1], strict=True):
        assert abs(paths.mean() - mean) < 4.5 * stats.sem(paths)


@pytest.mark.parametrize("name", ["selection", "linear_noise"])
def test_stock_torchsde_integrates_as_sde(name):
    sde, dt = gmv.as_sde(general(name), particles=4000), 2**-6
    bm = torchsde.BrownianInterval(0, 2, sde.y0.shape, sde.y0.dtype, entropy=0, dt=dt)
    ys = torchsde.sdeint(sde, sde.y0, [0, 2], bm=bm, method="euler", dt=dt)
    allowed = 4.5 * np.sqrt(np.divide(KNOWN[f"{name}_variance"], 4000)) + 3e-3  # Euler's bias.
    assert (abs(sde.gamma(ys)[1:].numpy()[CELLS] - KNOWN[name]) < allowed).all()


def test_the_torchsde_scheme_keeps_the_mean_at_a_wall_that_absorbs():
    """Folding there would raise it to about 0.16."""
    options = {"scheme": "torchsde", "particles": 2048, "dt": 0.02}
    limit = simulate(None, lambda t, x, gamma: (x * (1 - x)).sqrt(), 0.1, 1, **options)
    assert limit.gamma.item() == pytest.approx(0.1, abs=4.5 * limit.gamma_stderr.item() + 4e-3)


def test_a_drift_that_turns_nan_is_refused_with_its_time():
    problem = gmv.Problem(
        turan().objective, 0.5, drift=lambda t, x, g: (1 - t).sqrt() * x, sigma=0.1, box=(0, 1)
    )
    with pytest.raises(ValueError, match=r"drift gave nan at t = 1"):
        gmv.simulate_limit(problem, 2, rng=0)
