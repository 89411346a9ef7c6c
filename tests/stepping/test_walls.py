import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from graphon_mv.native.lanes import total, zeros
from graphon_mv.stepping.walls import WALL_RULES, bridge, mirror


def on_lanes(rule):
    @numba.njit
    def step(x, increment, spread, lo, hi):
        zero = zeros(8, np.float64)
        end, up, down = rule(zero + x, zero + increment, zero + spread, lo, hi)
        return total(end) / 8, total(up) / 8, total(down) / 8

    return step


COMPILED = {name: on_lanes(rule.step) for name, rule in WALL_RULES.items()}
steps = st.tuples(
    st.floats(0, 1), st.floats(-20, 20), st.floats(0, 5), st.floats(-3, 3), st.floats(0.1, 4)
)


def on_tensors(rule, x, increment, spread, lo, hi):
    return [v.item() for v in rule(*torch.tensor([x, increment, spread], dtype=float), lo, hi)]


@pytest.mark.parametrize("name", WALL_RULES)
@given(steps)
def test_box_skorokhod_identity_and_the_compiled_twin(name, step):
    place, increment, spread, lo, width = step
    arguments = lo + place * width, increment, spread, lo, lo + width
    end, up, down = on_tensors(WALL_RULES[name].step, *arguments)
    assert lo <= end <= lo + width
    assert min(up, down) >= 0
    assert end == pytest.approx(arguments[0] + increment + up - down, abs=1e-10)
    compiled = COMPILED[name](*arguments)
    assert compiled == pytest.approx((end, up, down), abs=1e-10)
    assert min(compiled[1:]) >= 0


@given(steps)
def test_mirror_equals_bouncing_wall_by_wall(step):
    place, increment, _, lo, width = step
    x, hi = lo + place * width, lo + width
    free, up, down = x + increment, 0, 0
    while not lo <= free <= hi:
        if free < lo:
            up, free = up + 2 * (lo - free), 2 * lo - free
        else:
            down, free = down + 2 * (free - hi), 2 * hi - free
    assert on_tensors(mirror, x, increment, 0, lo, hi) == pytest.approx([free, up, down], abs=1e-9)


@pytest.mark.parametrize(("rule", "exact"), [(bridge, True), (mirror, False)])
def test_one_bridge_step_has_the_law_of_reflected_drifting_brownian_motion(rule, exact):
    rng, x, drift = np.random.default_rng(0), 0.3, -1.0
    normal, exponential = rng.normal(size=20_000), rng.exponential(size=20_000)
    start = torch.tensor(x, dtype=float)
    end = rule(start, torch.tensor(drift + normal), torch.tensor(2 * exponential), 0.0, 50.0)[0]

    def cdf(y):
        return stats.norm.cdf(y - x - drift) - np.exp(2 * drift * y) * stats.norm.cdf(
            -y - x - drift
        )

    assert (stats.kstest(end.numpy(), cdf).pvalue > 1e-5) == exact


@given(st.floats(1e-3, 10), st.floats(0, 5), st.floats(0.5, 4), st.floats(0, 50))
def test_a_split_step_covers_at_most_a_quarter_of_the_box(dt, sigma, width, speed):
    def reach(pieces):
        return max(sigma * (dt / pieces) ** 0.5, speed * dt / pieces) / width

    pieces = WALL_RULES["bridge"].pieces(dt, sigma, width, speed)
    assert reach(pieces) <= 0.25 + 1e-12
    assert pieces == 1 or reach(pieces - 1) > 0.25 - 1e-12
    assert WALL_RULES["mirror"].pieces(dt, sigma, width, speed) == 1


@pytest.mark.parametrize("sigma", [1e3, 1e200])
def test_an_endless_split_is_refused(sigma):
    with pytest.raises(ValueError, match="more than 100,000 pieces"):
        WALL_RULES["bridge"].pieces(1, sigma, 1)
