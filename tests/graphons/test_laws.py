import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv
from graphon_mv.graphons.cells import Cells
from graphon_mv.graphons.starts import as_law
from graphon_mv.results.datasets import grid_coordinates, limit_dataset

CELLS = Cells(np.array([0.25, 0.75]))
LEVELS = (np.arange(100) + 0.5) / 100
LIMIT = limit_dataset(
    CELLS,
    np.array([1.0, 2.0]),
    {"gamma": np.array([[0, 1, 2], [0, 1.3, 2]])},
    {"objective": ("time", np.zeros(2))},
    law=(np.array([0.0, 1, 2]), np.array([[1, 0, 0], [0.2, 0.3, 0.5], [0, 0, 1]])),
    attrs={},
)


@pytest.mark.parametrize(
    ("start", "means", "squares"),
    [
        ([[1, 2], [2, 3]], [1, 2, 3], [1, 4, 9]),
        (gmv.Bernoulli([[0, 0.3], [0.3, 1]]), [0, 0.3, 1], [0, 0.3, 1]),
        (gmv.Quantile(lambda u, x, y: u * (x == y)), [0.5, 0, 0.5], [1 / 3, 0, 1 / 3]),
        (LIMIT, [0, 1.3, 2], [0, 2.3, 4]),
        (LIMIT.isel(time=[1, 0]).transpose(), [0, 1.3, 2], [0, 2.3, 4]),
        (LIMIT.astype("float32"), [0, 1.3, 2], [0, 2.3, 4]),
    ],
)
def test_atoms_and_quantiles_have_the_laws_moments(start, means, squares):
    law = as_law(start)
    values, weights = law.atoms(*CELLS.labels, 8)
    quantiles = law.quantiles(LEVELS, *CELLS.labels)
    for power, expected in (1, means), (2, squares):
        np.testing.assert_allclose((values**power * weights).sum(axis=1), expected)
        np.testing.assert_allclose((quantiles**power).mean(axis=1), expected, rtol=1e-4)


def test_a_finite_run_goes_on_from_its_last_matrices():
    weights = np.arange(4.0).reshape(2, 2, 1, 1) * np.ones((2, 2))
    run = xr.Dataset(
        {"weights": (("replica", "time", "x", "y"), weights)}, grid_coordinates(np.full(2, 0.5))
    )
    assert [law.graphon.mean() for law in as_law(run).for_replicas(2)] == [1, 3]
    assert as_law(run.isel(replica=[1], time=0)).graphon.mean() == 2
    with pytest.raises(ValueError, match="initial is a run of 2 replicas"):
        as_law(run).for_replicas(3)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (gmv.Bernoulli(1.2), "1.2 at .* not a probability"),
        (gmv.Quantile(lambda u, x, y: u * x), "Quantile's function is not symmetric"),
        (LIMIT.isel(time=0), "keeps its law only at its own last time, 2"),
        (LIMIT.isel(x=[0], y=[0]), "sliced or reordered"),
        (LIMIT.isel(x=[1, 0], y=[1, 0]), "sliced or reordered"),
        (LIMIT[["gamma"]], "no last law or matrix"),
        (LIMIT.isel(time=0, drop=True), "lost its times"),
        (LIMIT.mean("time", keep_attrs=True), "lost its times"),
        (LIMIT.assign(gamma=LIMIT.gamma + 0.01), "has been changed"),
        (xr.concat([LIMIT, LIMIT], "sigma", data_vars="all"), "several results"),
        (LIMIT.gamma, "Pick one of the stack"),
    ],
)
def test_mistakes_are_named(start, message):
    with pytest.raises(ValueError, match=message):
        as_law(start).atoms(*CELLS.labels, 4)
