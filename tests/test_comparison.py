import networkx as nx
import numpy as np
import pytest
import torch
import xarray as xr

import graphon_mv as gmv
from graphon_mv.graphons.step import block_widths
from graphon_mv.results.datasets import grid_coordinates

from reference import ripple_gamma, turan

TIMES = [0.1, 0.2, 0.3]


def kernels(*shape, seed=0):
    values = np.random.default_rng(seed).random((*shape, shape[-1]))
    return (values + values.swapaxes(-1, -2)) / 2


def result(values, times=TIMES, widths=None, variable="weights"):
    dims = ("replica", "time", "x", "y")[-values.ndim :]
    coords = grid_coordinates(block_widths(widths, values.shape[-1]))
    coords |= {"time": times} if "time" in dims else {}
    return xr.Dataset({variable: (dims, values)}, coords, {"seed": "7"})


def blown_up(values, copies):
    return values.repeat(copies, axis=-1).repeat(copies, axis=-2)


def test_gaps_and_densities_on_one_grid():
    a, b = kernels(3, 6), kernels(3, 6, seed=1)
    gaps = gmv.compare(result(a), result(b, variable="gamma"))
    assert gaps.cut_lower.dims == ("time",)
    np.testing.assert_allclose(gaps.cut_lower, [gmv.cut_norm(gap).lower for gap in a - b])
    np.testing.assert_allclose(gaps.cut_upper, gaps.cut_lower)
    np.testing.assert_allclose(gaps.l2, np.sqrt(((a - b) ** 2).mean(axis=(1, 2))))
    np.testing.assert_allclose(gaps.edge_b, b.mean(axis=(1, 2)))
    np.testing.assert_allclose(gaps.triangle_a, np.einsum("tij,tjk,tki->t", a, a, a) / 6**3)
    assert (gaps.attrs["engine"], gaps.attrs["a_seed"]) == ("compare", "7")


@pytest.mark.parametrize(("widths", "copies"), [(None, 4), ([0.25, 1 / 6, 7 / 12], [3, 2, 7])])
def test_different_grids_meet_on_their_common_refinement(widths, copies):
    a, b = kernels(3, 4), kernels(3, 3, seed=1)
    gaps = gmv.compare(result(a), result(b, widths=widths))
    xr.testing.assert_allclose(
        gaps, gmv.compare(result(blown_up(a, 3)), result(blown_up(b, copies)))
    )
    assert (gaps.cut_lower > 0.01).all()


def test_times_match_up_to_float32_rounding():
    a = kernels(3, 4)
    rounded = torch.linspace(0.2, 0.4, 3).double().numpy()
    gaps = gmv.compare(result(a), result(a[[1, 2, 0]], rounded))
    assert gaps.time.values.tolist() == [0.2, 0.3]
    assert not gaps.l2.any()
    assert not gmv.compare(result(a), result(a).isel(time=[2, 0])).l2.any()
    with pytest.raises(ValueError, match="share no time"):
        gmv.compare(result(a), result(a, [0.1001, 1, 2]))


def test_close_times_are_not_confused():
    a = result(kernels(3, 2), [1e7, 1e7 + 1, 1e7 + 2])
    gaps = gmv.compare(a, a.isel(time=[1]))
    assert (gaps.time.item(), gaps.l2.item()) == (1e7 + 1, 0)


def test_replicas_broadcast_or_pair():
    run, limit = result(kernels(2, 3, 4)), result(kernels(3, 2), variable="gamma")
    gaps = gmv.compare(run, limit)
    assert gaps.l2.dims == ("replica", "time")
    second = gmv.compare(run.isel(replica=1), limit)
    xr.testing.assert_allclose(gaps.isel(replica=1, drop=True), second)
    xr.testing.assert_allclose(gaps.l2, gmv.compare(limit, run.transpose()).l2)
    assert not gmv.compare(run, run).l2.any()
    with pytest.raises(ValueError, match="a has 2 replicas and b has 3"):
        gmv.compare(run, result(kernels(3, 3, 4)))


def test_a_slice_keeps_its_time_and_a_graphon_is_held_fixed():
    run = result(kernels(3, 4))
    assert gmv.compare(run, run.sel(time=0.2)).time.values.tolist() == [0.2]
    both = gmv.compare(run.sel(time=0.2), run.weights.isel(time=1))
    assert (both.l2.dims, float(both.time), float(both.l2)) == ((), 0.2, 0)
    fixed = gmv.compare(run, run.sel(time=0.2).drop_vars("time"))
    assert (fixed.l2 == 0).values.tolist() == [False, True, False]
    assert gmv.compare(0.2, 0.7).l2.item() == pytest.approx(0.5)
    assert gmv.compare((TIMES, run.weights.values), 0).cut_lower.values == pytest.approx(
        run.weights.mean(["x", "y"]).values
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_function_is_evaluated_at_least_as_finely_as_the_other_side(order):
    grid = gmv.as_step_graphon(gmv.ripple, 300)
    assert gmv.compare(*[gmv.ripple, grid][::order]).l2 == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda a: (TIMES, a),
        lambda a: (torch.tensor(TIMES), torch.tensor(a, requires_grad=True)),
        lambda a: (TIMES, list(a)),
        lambda a: (TIMES, a.tolist()),
        lambda a: (TIMES, [nx.from_numpy_array(matrix) for matrix in a]),
        lambda a: xr.DataArray(a.T, {"time": TIMES}, ("i", "j", "time")),
    ],
)
def test_a_users_trajectory_gives_the_same_but_must_say_align(hold):
    a, limit = kernels(3, 4), result(kernels(3, 3))
    xr.testing.assert_allclose(
        gmv.compare(hold(a), limit, align=False), gmv.compare(result(a), limit)
    )
    with pytest.raises(ValueError, match="b has no labels, so align is required"):
        gmv.compare(limit, hold(a))


def test_align_undoes_a_shuffle():
    run, order = result(kernels(3, 9)), np.random.default_rng(0).permutation(9)
    shuffled = run.isel(x=order, y=order)
    assert (gmv.compare(run, shuffled, align=False).cut_lower > 0.01).all()
    aligned = gmv.compare(run, shuffled, align=True)
    assert not (aligned.cut_upper + aligned.l2 + aligned.l2_lower).any()
    with pytest.raises(ValueError, match="align is required"):
        gmv.compare(run, shuffled)


def test_motifs_can_be_chosen_and_the_result_saved(tmp_path):
    a = kernels(3, 4)
    gaps = gmv.compare(result(a), 0.5, motifs={"square": gmv.cycle(4)})
    np.testing.assert_allclose(gaps.square_a, (np.linalg.eigvalsh(a / 4) ** 4).sum(axis=1))
    assert "edge_a" not in gaps
    assert gmv.compare(0.1, 0.5, motifs=[gmv.cycle(4)]).cycle_4_b == pytest.approx(0.5**4)
    gmv.save(gaps, tmp_path / "gaps.nc")
    xr.testing.assert_identical(gmv.load(tmp_path / "gaps.nc"), gaps)


def test_only_the_cut_gap_of_a_real_run_is_small():
    times = [0.5, 1]
    limit = (times, [gmv.StepGraphon(gamma) for gamma in ripple_gamma()[:2]])
    run = gmv.pnsgd(turan(), times, n=128, step=1 / 128, replicas=2, rng=0)
    gaps = gmv.compare(run, limit)
    assert gaps.cut_upper.max() < 0.02
    assert gaps.l2.min() > 0.15
    assert gmv.compare(run, gmv.ripple).cut_lower.min() > 0.1


RUN = result(kernels(3, 4))


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (kernels(3, 4), {}, r"a holds several kernels but no times. Pass \(times, kernels\)"),
        (([0, 1], kernels(3, 4)), {}, "a must pair its 2 times"),
        (([1, 0], kernels(2, 4)), {}, "a's times must increase"),
        (((0, 1), (0.2, 0.4)), {}, "a is not symmetric"),
        (xr.concat([RUN, RUN], "time", data_vars="all"), {}, "must be distinct numbers"),
        (RUN.drop_vars("weights"), {}, "keep_weights=True"),
        (RUN.drop_vars("time"), {}, "a has no times"),
        (RUN.isel(x=0), {}, "two dimensions of vertices"),
        (RUN.isel(x=[0, 1], y=[2, 3]), {}, "other cells in x than in y"),
        (RUN.where(RUN.time < 0.3), {}, r"a\(t=0.3\)\[0, 0\] is nan"),
        (RUN, {"align": "yes"}, "align must be True or False"),
        (RUN, {"motifs": ["edge"]}, "motifs must be a dict or a list of objectives"),
    ],
)
def test_mistakes_are_named(a, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gmv.compare(a, RUN, **options)


@pytest.mark.parametrize(
    ("pair", "means"),
    [
        (([0, 1], [0.2, lambda x, y: x + y]), [0.2, 1]),
        (([0, 1], [0.2, np.full((3, 3), 0.4)]), [0.2, 0.4]),
        (([0, 1], [0.2, 0.4]), [0.2, 0.4]),
        ((range(3), np.array([0.2, 0.4, 0.5])), [0.2, 0.4, 0.5]),
        ((1, 0.2), [0.2]),
        (([0, 0.5], [0.5, 0.4]), [0.5, 0.4]),
        ((np.array([0, 1]), torch.tensor([1, 0])), [1, 0]),
        (((0, 1), (1, 0)), 0.5),
        ([[0, 0.5], [0.5, 0.4]], 0.35),
    ],
)
def test_a_number_among_the_kernels_is_a_constant(pair, means):
    np.testing.assert_allclose(gmv.compare(pair, 0).edge_a, means)
