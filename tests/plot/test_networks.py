import numpy as np
import pytest
from nn.reference_networks import deep, recurrent

import graphon_mv as gmv
from graphon_mv import nn

TIMES, LABELS = [0, 0.2, 0.4], {"widths": (4, 3, 2), "rng": 0}


@pytest.fixture(scope="module")
def limit():
    return nn.limit(deep(), TIMES, **LABELS, tolerance=1e-3, label_error=False)


def trained(clones, **options):
    return nn.train(deep(), TIMES, **LABELS, clones=clones, step=0.1, **options)


def test_losses_are_drawn_by_width_beside_the_limit(limit):
    wide, narrow = trained(5, replicas=3), trained(1)
    lines = gmv.plot.losses(limit, [wide, narrow]).lines
    assert [line.get_label() for line in lines] == ["4, 3, 2", "20, 15, 10", "limit"]
    for line, loss in zip(lines, (narrow.loss, wide.loss.mean("replica"), limit.loss), strict=True):
        np.testing.assert_allclose(line.get_xydata(), np.c_[TIMES, loss])


def test_a_study_brings_its_curves_and_its_gaps(limit):
    study = nn.convergence_study(deep(), TIMES, clones=(1, 2), replicas=2, limit=limit, rng=0)
    *_, widest, claimed = gmv.plot.losses(study).lines
    np.testing.assert_allclose(widest.get_ydata(), study.loss.sel(n=8).mean("replica"))
    np.testing.assert_allclose(claimed.get_ydata(), limit.loss)
    *_, dots, fit = gmv.plot.gaps(study).lines
    np.testing.assert_allclose(dots.get_ydata(), study.gap.sel(quantity="W2").values.ravel())
    assert fit.get_label().startswith(f"W2: $n^{{{study.rate[-1]:.2f}}}")


def test_each_kernel_lines_up_with_its_limit(limit):
    grid = gmv.plot.layers(limit, trained(5, replicas=2), time=0, replica=1)
    assert grid.shape == (2, 2)
    for name, row in zip(("W1", "W2"), grid, strict=True):
        left, right = (ax.images[0] for ax in row)
        np.testing.assert_allclose(np.kron(left.get_array(), np.ones((5, 5))), right.get_array())
        np.testing.assert_allclose(np.sort(left.get_array(), None), np.sort(limit[name][0], None))
        assert left.get_clim() == right.get_clim() == (-1, 1)
    run = nn.train(recurrent(), 0.1, widths=3, labels="grid", step=0.1)
    np.testing.assert_array_equal(gmv.plot.layers(run, run)[0, 1].images[0].get_array(), run.W[0])


def test_refusals(limit):
    with pytest.raises(ValueError, match="keep its weights"):
        gmv.plot.layers(limit, trained(1, keep_weights=False))
    with pytest.raises(ValueError, match="replica must be below 1"):
        gmv.plot.layers(limit, trained(1), replica=1)
    with pytest.raises(ValueError, match=r"time=0\.3 was not saved"):
        gmv.plot.layers(limit, trained(1), time=0.3)
    with pytest.raises(ValueError, match="one number a time"):
        gmv.plot.losses(limit, trained(1), name="a")
    with pytest.raises(TypeError, match="runs must be a whole result"):
        gmv.plot.losses(limit, [trained(1).loss])
