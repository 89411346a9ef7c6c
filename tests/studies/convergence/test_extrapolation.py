import numpy as np
import pytest

from graphon_mv.studies.convergence.extrapolation import extrapolate

SIZES = np.array([16.0, 32, 64, 128])
H = SIZES[-1] / SIZES
ALONG = np.cos(np.linspace(0, 3, 8))
SHAPE = np.outer(ALONG, ALONG) / (ALONG**2).mean()


def estimate(bias, rng, *, together=False, cautious=False):
    """From runs whose blocks have independent noise, or all move together as a minibatch's do."""
    runs = []
    for n, mean in zip(SIZES, bias, strict=True):
        count = int(16 * (128 / n) ** 2)
        noise = rng.normal(size=(count, 8, 8)) * 1.4 / n
        noise = noise[:, :1, :1] * np.ones((8, 8)) / 2 if together else noise
        runs.append(mean * SHAPE + noise + noise.swapaxes(1, 2))
    return extrapolate(SIZES, H, runs, "none")[cautious]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("vanishing", [0 * H, 0.005 * H, -0.01 * H**0.5, 0.01 * H**0.5 - 0.003 * H])
def test_the_bound_covers_a_floor_and_a_vanishing_bias_is_none(vanishing, together):
    rng = np.random.default_rng(0)
    floors = [estimate(0.01 + vanishing, rng, together=together) for _ in range(12)]
    assert sum(floor.upper(2) + floor.model_error < 0.01 for floor in floors) <= 2
    none = [estimate(vanishing, rng, together=together, cautious=True) for _ in range(12)]
    assert max(floor.z_score(2 * floor.model_error) for floor in none) < 4


def test_without_noise_the_floor_is_found_under_a_larger_bias():
    runs = [(0.002 + 0.01 * h) * SHAPE[None] for h in H]
    floor, _ = extrapolate(SIZES, H, runs, "known")
    assert floor.square**0.5 == pytest.approx(0.002, rel=0.05)
    assert floor.z_score(2 * floor.model_error) == np.inf
