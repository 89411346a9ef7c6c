import numba
import numpy as np
import pytest
import torch
from scipy import special, stats

from graphon_mv.native.lanes import arange, convert
from graphon_mv.native.load_store import load, store
from graphon_mv.native.random_bits import philox, sfc64
from graphon_mv.stepping.noise.laws import (
    NOISE_LAWS,
    _squared_radius,
    _turn,
    draw_uniforms,
    fill_exponential,
    fill_gaussian,
    gaussian,
)

LAWS = {"gaussian": stats.norm(), "uniform": stats.uniform(-(3**0.5), 2 * 3**0.5)}


def draws(fill, size=2**20, counter=(0, 0, 0)):
    out = np.empty(size, dtype=np.float32)
    numba.njit(lambda out, c: fill(out, len(out), 7, c[0], c[1], c[2]))(out, counter)
    return out.astype(float)


def test_philox_gives_the_published_answers():
    run = numba.njit(lambda key, c: philox(key, np.uint64(c[0]), c[1], c[2], c[3]))

    def words(key, counter):
        return [word & 0xFFFFFFFF for word in run(np.uint64(key), counter)]

    assert words(0, (0, 0, 0, 0)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits_of_pi = 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344
    assert words(0x299F31D0A4093822, digits_of_pi) == [
        0xD16CFE09,
        0x94FDCCEB,
        0x5001E420,
        0x24126EA1,
    ]


def test_each_lane_of_sfc64_is_numpys_generator():
    @numba.njit
    def run(seeds, out):
        count = convert(arange(8), np.uint64)
        state = load(seeds, 0, 8, 8), load(seeds, 8, 8, 8), load(seeds, 16, 8, 8), count
        for k in range(len(out)):
            output, state = sfc64(state)
            store(out[k], 0, output, 8)

    seeds, out = np.random.PCG64(0).random_raw((3, 8)), np.empty((50, 8), np.uint64)
    run(seeds, out)
    for lane in range(8):
        theirs = np.random.SFC64()
        state = np.array([*seeds[:, lane], lane], dtype=np.uint64)
        theirs.state = theirs.state | {"state": {"state": state}}
        np.testing.assert_array_equal(out[:, lane], theirs.random_raw(50))


def test_the_compiled_normal_quantile_matches_scipy_out_to_the_last_uniform():
    @numba.njit
    def quantiles(v):
        out = np.empty_like(v)
        for k in range(0, len(v), 8):
            store(out, k, gaussian(load(v, k, 8, len(v) - k)), len(v) - k)
        return out

    k = np.concatenate([np.arange(0, 2**23, 997), 2**23 - 1 - np.arange(1000)])
    v = ((2 * k + 1) / 2**24).astype(np.float32)
    np.testing.assert_allclose(quantiles(v), special.ndtri((1 + v.astype(float)) / 2), atol=3e-6)
    np.testing.assert_array_equal(quantiles(-v), -quantiles(v))


@pytest.mark.parametrize("name", NOISE_LAWS)
def test_loops_and_tensors_draw_from_the_law(name):
    law = NOISE_LAWS[name]
    on_tensors = law.from_uniform(draw_uniforms((2**20,), torch.Generator().manual_seed(0)))
    for z in draws(law.fill), on_tensors.double().numpy():
        assert abs(z.mean()) < 4.5 / 2**10
        if name == "rademacher":
            assert set(z) == {-1, 1}
        else:
            assert stats.kstest(z, LAWS[name].cdf).pvalue > 1e-5
            assert stats.kstest(1.02 * z, LAWS[name].cdf).pvalue < 1e-5


def test_exponentials_are_exponential():
    assert stats.kstest(draws(fill_exponential), stats.expon.cdf).pvalue > 1e-5


def test_the_two_normals_of_a_word_are_independent():
    quarters = draws(NOISE_LAWS["gaussian"].fill).reshape(-1, 4, 32).swapaxes(0, 1).reshape(4, -1)
    features = np.concatenate([quarters, quarters**2])
    correlations = np.corrcoef(features) - np.eye(8)
    assert np.abs(correlations).max() < 4.5 * 5**0.5 / 2**9  # corr(Z, Z²) has variance 5/n.


def test_no_draw_is_related_to_another_in_its_block_or_in_the_next_blocks_steps_or_streams():
    @numba.njit
    def blocks(out):
        for k in range(len(out)):
            fill_gaussian(out[k], out.shape[1], 7, k % 32, k // 32 % 32, k // 1024)

    out = np.empty((4096, 256), dtype=np.float32)
    blocks(out)

    def strongest_echo(z):
        echoes = np.fft.irfft(np.abs(np.fft.rfft(stats.zscore(z))) ** 2)[1:]
        return np.abs(echoes).max() / len(z) ** 0.5

    # The largest of half a million normals passes 6.7 once in 10⁵ tries.
    z = out.ravel().astype(float)
    assert max(strongest_echo(z), strongest_echo(z**2)) < 6.7
    assert strongest_echo(z + 0.01 * np.roll(z, 256)) > 6.7


def test_over_all_words_the_gaussian_has_its_moments_to_five_digits():
    @numba.njit
    def pairs(words):
        out = np.empty((2, len(words)), dtype=np.float32)
        for k in range(0, len(words), 8):
            lanes = load(words, k, 8, 8)
            first, second = _turn(lanes, _squared_radius(lanes, lanes)[1])
            store(out[0], k, first, 8)
            store(out[1], k, second, 8)
        return out

    # Each of the 2²² radii with one angle, and each of the 2¹⁰ angles with one radius.
    radii = np.hypot(*pairs(np.arange(2**22, dtype=np.uint32) << 10 | 512).astype(float))
    circle = pairs(np.arange(2**10, dtype=np.uint32)).astype(float) / radii[0]
    for power in 1, 2, 3, 4:
        moments = (radii**power).mean() * (circle**power).mean(axis=1)
        assert moments == pytest.approx([stats.norm.moment(power)] * 2, rel=2e-5, abs=1e-12)
    assert 5.5 < radii.max() < 5.7
