import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv

from reference import turan


def test_a_plane_has_its_closed_form_errors():
    problem = gmv.Problem(-gmv.edge(), lambda x, y: x + y, sigma=0, box=(0, 9))
    result = gmv.resolution_study(problem, [0, 1], resolutions=[8, 16, 32]).sel(time=1)
    width = 1 / result.resolution
    np.testing.assert_allclose(result.l2, np.sqrt((width**2 - 32.0**-2) / 6), atol=1e-12)
    # The best sets are the right halves of the cells, in x and in y.
    np.testing.assert_allclose(result.label_error, width / 8, rtol=0.01)
    np.testing.assert_allclose(result.objective_gap, 0, atol=1e-12)


def test_the_estimate_is_near_the_true_error_of_the_ripple(tmp_path):
    result = gmv.resolution_study(turan(), [0.5, 2], resolutions=[8, 16, 32, 128])
    coarse = result.isel(resolution=slice(3))
    assert (coarse.label_error > 0.8 * coarse.cut_lower).all()
    assert (coarse.label_error < 2 * coarse.cut_upper).all()
    assert (coarse.objective_gap.max("time").diff("resolution") < 0).all()
    assert (result.solver == "solve_fokker_planck").all()
    gmv.save(result, tmp_path / "resolutions.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "resolutions.nc"), result)


def test_only_a_grid_that_cuts_across_blocks_has_an_error():
    start = gmv.StepGraphon([[0.1, 0.9], [0.9, 0.3]], [0.3, 0.7])
    result = gmv.resolution_study(turan(start), 1, resolutions=[8, 10, 20]).squeeze()
    assert (result.label_error[1:] == 0).all()
    assert result.cut_upper[1] < 1e-4
    assert result.label_error[0] > result.cut_lower[0] / 2 > 0.005


def test_one_resolution_is_refused():
    with pytest.raises(ValueError, match="resolutions must hold 2 or more"):
        gmv.resolution_study(turan(), 1, resolutions=32)
