import numpy as np
import pytest
from stress.response import EDGE, KINDS, study

import graphon_mv as gmv

from reference import turan

#: What n = 16 and a step of 1/32 may add to a variance.
BIAS = 0.12


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "and a drift" not in kind])
def test_replicas_have_the_predicted_variance(kind):
    found = study(kind, n=16, replicas=1024, step=1 / 32)
    assert (abs(found.ratio - 1) < 4.5 * found.ratio_stderr + BIAS).all()


def test_a_study_tells_the_mean_field_from_independent_entries(tmp_path):
    settings = {"observe": {"edges": EDGE}, "sizes": [8, 16], "replicas": 256, "rng": 0}
    found = gmv.fluctuation_study(turan(0.5), [0, 1], checkpoint=tmp_path / "kept", **settings)
    last = found.sel(time=1, n=16).squeeze()
    naive = 2 * gmv.solve_fokker_planck(turan(0.5), 1).variance.item() / 16**2
    assert naive > (1 + BIAS) * last.variance + 4.5 * last.variance_stderr
    assert last.variance == pytest.approx(np.var(last.value, ddof=1).item())
    assert last.normality_pvalue > 1e-5
    assert found.ratio.sel(time=0).isnull().all()
    gmv.save(found, tmp_path / "study.nc")
    assert gmv.load(tmp_path / "study.nc").equals(found)


def test_a_law_that_is_not_normal_is_seen():
    """This observable is a square at first order, so V is 0."""
    problem = gmv.Problem(0 * EDGE, 0, sigma=1, box=(-1, 1))
    found = gmv.fluctuation_study(problem, 0.2, observe={"square": EDGE**2}, sizes=8, rng=0)
    assert found.entry_variance.item() < 1e-20
    assert found.normality_pvalue.item() < 1e-10
