import numba
import numpy as np
import pytest

from graphon_mv.native.load_store import load, store
from graphon_mv.native.tables import MOST_PIECES, Table, evaluate


@numba.njit
def on_lanes(table, row, x, out):
    for start in range(0, len(x), 16):
        for k, result in enumerate(evaluate(table, row, load(x, start, 16, 16))):
            store(out[k], start, result, 16)


@pytest.mark.parametrize("count", range(1, MOST_PIECES + 1))
def test_any_number_of_pieces_gives_each_polynomial_and_its_derivatives(count):
    rng = np.random.default_rng(count)
    pieces = np.full((1, 3, MOST_PIECES), np.inf, np.float32)
    left = np.arange(count) / count
    pieces[0, :, :count] = left, left, np.full(count, count)
    series = rng.normal(size=(2, 4, count)).astype(np.float32)
    t = (np.arange(16) + 0.5) / 16
    x = (left[:, None] + t / count).astype(np.float32).ravel()
    out = np.empty((3, len(x)), np.float32)
    on_lanes(Table(pieces, series), 1, x, out)
    for order, found in enumerate(out):
        expected = [np.polyval(np.polyder(terms, order), t) for terms in series[1].T]
        np.testing.assert_allclose(found / count**order, np.ravel(expected), atol=2e-5)
