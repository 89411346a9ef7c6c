import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import expit

from reference import KNOWN


def test_wright_fisher(main):
    studies = main(sizes=(16, 32, 64))
    assert studies["Itô"].verdict == "converges"
    assert studies["Stratonovich"].verdict == "does not converge"


def test_triadic_closure(main):
    limit, study = main(start=[[0.2, 0.7], [0.7, 0.4]], sizes=(16, 32, 64))
    np.testing.assert_allclose(limit.gamma[-1].values[np.triu_indices(2)], KNOWN["closure"], 2e-3)
    assert study.verdict == "converges"


def test_glauber(main, script):
    study = main(sizes=(16, 32, 64, 128))
    assert study.verdict == "converges"
    assert study.rate.item() == pytest.approx(-0.5, abs=0.2)

    def rate(t, y):
        gamma = y.reshape(2, 2)
        return (expit(1 - 4.8 * gamma @ gamma / 2) - gamma).ravel()

    [graph] = script["glauber"](400, np.array([1.0]), np.random.default_rng(0))
    blocks = graph.reshape(2, 200, 2, 200).mean(axis=(1, 3)).ravel()
    exact = solve_ivp(rate, (0, 1), [0.2, 0.7, 0.7, 0.4], rtol=1e-8).y[:, -1]
    np.testing.assert_allclose(blocks, exact, atol=4.5 * 0.5 / np.sqrt(200 * 199 / 2))
    assert not graph.diagonal().any()
