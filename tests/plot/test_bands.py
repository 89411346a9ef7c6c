import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv

from reference import turan

VALUES = {"mean": [0.5, 0.6], "entry_variance": [0, 0.04], "label_variance": [0, 0.012]}
RESULT = xr.Dataset(
    {name: (("observable", "time"), [values]) for name, values in VALUES.items()},
    {"observable": ["edges"], "time": [0, 0.1]},
)


@pytest.mark.parametrize(("labels", "variance"), [("grid", 4e-4), ("random", 16e-4)])
def test_the_band_has_the_predicted_width_for_the_runs_own_size_and_labels(labels, variance):
    settings = {"n": 10, "step": 0.1, "replicas": 3, "observe": {"edges": gmv.edge()}, "rng": 0}
    ax = gmv.plot.band(RESULT, run=gmv.pnsgd(turan(0.5), [0, 0.1], labels=labels, **settings))
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(0.6 + 1.959964 * variance**0.5)
    assert len(ax.lines) == 4


@pytest.mark.parametrize(
    ("result", "arguments", "message"),
    [
        (RESULT, {}, "needs n"),
        (RESULT, {"n": 8, "level": 95}, "level must"),
        (RESULT, {"n": 8, "observable": "edge"}, "Did you mean 'edges'"),
        (RESULT.isel(time=0), {"n": 8}, "one time"),
        (RESULT.assign(label_variance=np.nan), {"n": 8, "labels": "random"}, "NaN"),
    ],
)
def test_mistakes(result, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.plot.band(result, **arguments)
