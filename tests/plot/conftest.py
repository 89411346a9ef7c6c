import matplotlib.pyplot as plt
import numpy as np
import pytest

import graphon_mv as gmv

from reference import turan


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def limit():
    times = np.linspace(0, 0.8, 9)
    return gmv.solve_fokker_planck(turan(), times, resolution=4, tolerance=1e-3, density=16)


@pytest.fixture(scope="session")
def run():
    return gmv.pnsgd(turan(), [0, 0.3, 0.6], n=12, step=0.01, replicas=3, rng=0)
