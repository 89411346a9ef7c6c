import matplotlib as mpl
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pytest
import torch
from matplotlib.animation import PillowWriter
from PIL import Image

import graphon_mv as gmv

from reference import turan

VALUES = np.array([[0.9, 0.1, 0.4], [0.1, 0.6, 0.2], [0.4, 0.2, 0.0]])


def drawn(ax):
    (image,) = ax.images
    return np.asarray(image.get_array())


def seen(ax, x, y):
    """The value that the rendered colour at (x, y) stands for."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1]
    column, row = ax.transData.transform((x, y)).astype(int)
    (image,) = ax.images
    levels = np.linspace(*image.get_clim(), 256)
    colours = image.to_rgba(levels, bytes=True).astype(int)
    return levels[np.abs(colours - pixels[row, column]).sum(axis=1).argmin()]


@pytest.mark.parametrize("sizes", [[1, 1, 1], [1, 3, 6]])
def test_blocks_are_to_scale_with_the_origin_at_the_lower_left(sizes):
    model = gmv.block_model(VALUES, sizes)
    ax = gmv.plot.kernel(model)
    first, second = model.edges[1:3]
    for x in first - 0.02, first + 0.02, second - 0.02, second + 0.02:
        for y in 0.05, 0.95:
            assert seen(ax, x, y) == pytest.approx(model(x, y), abs=0.01)


def test_a_result_keeps_its_unequal_blocks():
    flow = gmv.gradient_flow(turan(gmv.block_model(VALUES, [1, 3, 6])), 0.1)
    ax = gmv.plot.kernel(flow)
    assert seen(ax, 0.15, 0.15) == pytest.approx(float(flow.gamma[0, 1, 1]), abs=0.01)


@pytest.mark.parametrize(
    ("order", "place"), [([0, 1, 2], 0.993), ([0, 2, 1], 0.306), ([2, 0, 1], 0.007)]
)
def test_a_thin_block_is_seen_and_the_rest_stays_to_scale(order, place):
    values = [[0.2, 0.4, 0.9], [0.4, 0.6, 0.9], [0.9, 0.9, 0]]
    model = gmv.StepGraphon(values, [0.3, 0.7 - 1e-6, 1e-6]).permuted(order)
    ax = gmv.plot.kernel(model)
    assert seen(ax, place, 0.6) == pytest.approx(0.9, abs=0.01)
    assert [seen(ax, x, 0.6) for x in (0.275, 0.325)] == pytest.approx([0.4, 0.6], abs=0.01)
    assert "1e-06 enlarged" in ax.get_xlabel()


def test_the_thin_cells_of_a_smooth_kernel_stay_thin():
    smooth = gmv.StepGraphon([[0.2, 0.21], [0.21, 0.22]], [0.001, 0.999])
    assert gmv.plot.kernel(smooth).get_xlabel() == "$x$"


def test_entries_finer_than_a_pixel_show_as_their_mean():
    board = np.indices((2048, 2048)).sum(axis=0) % 2
    assert seen(gmv.plot.kernel(board), 0.3, 0.6) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("graphon", "values"),
    [
        (0.25, [[0.25]]),
        (torch.tensor(VALUES, requires_grad=True), VALUES),
        (nx.path_graph(3), [[0, 1, 0], [1, 0, 1], [0, 1, 0]]),
        (([0, 1], [0 * VALUES, VALUES]), VALUES),
    ],
)
def test_any_form_of_graphon(graphon, values):
    assert np.array_equal(drawn(gmv.plot.kernel(graphon)), values)


def test_time_and_replica_are_picked_and_named(run):
    last = gmv.plot.kernel(run)
    assert np.array_equal(drawn(last), run.weights[0, -1])
    ax = gmv.plot.kernel(run.isel(replica=[1, 2]), time=np.float32(0.1) * 3, replica=2)
    assert np.array_equal(drawn(ax), run.weights[2, 1])
    assert ax.get_title() == "$W^{(12)}$,  $t$ = 0.3"


def test_colour_scales(limit):
    def scale(graphon, **options):
        return gmv.plot.kernel(graphon, **options).images[0].get_clim()

    assert scale(limit.assign_attrs(box=np.array([-1, 2]))) == (-1, 2)
    assert scale(VALUES) == scale(0) == (0, 1)
    assert scale(VALUES - 0.5) == pytest.approx((-0.5, 0.5))
    assert scale(VALUES, vmax=0.5) == (0, 0.5)
    assert scale(3) == (0, 3)
    assert scale(-3) == (-3, 0)
    assert scale(limit.variance) == (limit.variance[-1].min(), limit.variance[-1].max())


def test_strip_spreads_its_panels_on_one_scale(limit):
    row = gmv.plot.strip(limit.variance)
    assert np.array_equal([drawn(ax) for ax in row], limit.variance[::2])
    assert {ax.images[0].get_clim() for ax in row} == {(0, float(limit.variance[::2].max()))}
    row = gmv.plot.strip(limit, times=[0.7, 0.1])
    assert np.array_equal([drawn(ax) for ax in row], limit.gamma[[7, 1]])
    row = gmv.plot.strip(limit, ax=plt.subplots(1, 3)[1])
    assert np.array_equal([drawn(ax) for ax in row], limit.gamma[::4])


def test_comparison_takes_the_last_shared_time_and_the_common_refinement(limit, run):
    left, middle, right = gmv.plot.comparison(limit, run, replica=1)
    gamma, weights = limit.gamma[6].to_numpy(), run.weights[1, 2].to_numpy()
    assert np.array_equal(drawn(left), gamma)
    assert np.array_equal(drawn(middle), weights)
    gap = weights - np.kron(gamma, np.ones((3, 3)))
    assert drawn(right) == pytest.approx(gap)
    assert right.images[0].get_clim() == pytest.approx((-abs(gap).max(), abs(gap).max()))


def test_comparison_holds_a_timeless_limit_fixed(run):
    right = gmv.plot.comparison(0.5, run, time=0.3)[2]
    assert drawn(right) == pytest.approx(run.weights[0, 1].to_numpy() - 0.5)


def test_the_film_has_each_time_in_order(tmp_path):
    ax = plt.subplots(figsize=(2, 2))[1]
    kernels = [np.zeros((3, 3)), gmv.block_model([[0.5, 0.5], [0.5, 0.4]], [9, 1]), 1.0]
    film = gmv.plot.animation(([0, 1, 2], kernels), ax=ax, cmap="gray", colorbar=False)
    film.save(tmp_path / "film.gif", writer=PillowWriter())
    with Image.open(tmp_path / "film.gif") as gif:
        assert gif.n_frames == 3
        for frame, level in enumerate([0, 128, 255]):
            gif.seek(frame)
            assert gif.convert("L").getpixel((100, 100)) == pytest.approx(level, abs=4)
    assert ax.get_title() == "$t$ = 2"
    assert len(ax.images) == 1


def test_given_axes_are_used_and_nothing_global_changes(limit, run):
    figure, grid = plt.subplots(2, 3)
    before = dict(mpl.rcParams)
    assert gmv.plot.kernel(limit, ax=grid[0, 0]) is grid[0, 0]
    assert gmv.plot.histogram(limit, run, at=(0, 1), ax=grid[0, 1]) is grid[0, 1]
    assert gmv.plot.edge_triangle(run, ax=grid[0, 2]) is grid[0, 2]
    assert list(gmv.plot.comparison(limit, run, ax=grid[1])) == list(grid[1])
    assert plt.get_fignums() == [figure.number]
    assert plt.gca() is grid[-1, -1]
    assert dict(mpl.rcParams) == before


@pytest.mark.parametrize("name", ["kernel", "strip", "comparison"])
def test_no_label_is_cut_off(name, limit, run):
    arguments = (limit.variance,) if name != "comparison" else (limit, run)
    figure = np.ravel(getattr(gmv.plot, name)(*arguments))[0].figure
    figure.canvas.draw()
    ink = figure.get_tightbbox()
    assert (ink.min >= 0).all()
    assert (ink.max <= figure.get_size_inches()).all()


def test_refusals_name_the_remedy_and_leave_no_figure(limit, run):
    for message, call in {
        "time=0.35 was not saved.*nearest is 0.3": lambda: gmv.plot.kernel(run, time=0.35),
        "has no times": lambda: gmv.plot.kernel(VALUES, time=1),
        "replica must be one of": lambda: gmv.plot.kernel(run, replica=3),
        "keep_weights=True": lambda: gmv.plot.strip(run.drop_vars("weights")),
        "draw it with kernel": lambda: gmv.plot.animation(VALUES),
        "vmin must be below vmax": lambda: gmv.plot.kernel(VALUES, vmin=2),
        "ax must be 3 matplotlib Axes": lambda: gmv.plot.comparison(limit, run, ax=[]),
        "share no time": lambda: gmv.plot.comparison(limit.isel(time=[1]), run),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not plt.get_fignums()


def test_a_gradient_flow_is_not_called_gamma():
    problem = gmv.Problem(-gmv.edge(), 0.2, sigma=0.5, box=(0, 1))
    assert gmv.plot.kernel(gmv.gradient_flow(problem, 1)).get_title() == "gradient flow,  $t$ = 1"


def test_signed_values_are_centred_on_zero():
    signed = np.array([[-0.1, 0.4], [0.4, 0.2]])
    image = gmv.plot.kernel(signed).images[0]
    assert (image.get_clim(), image.get_cmap().name) == ((-0.4, 0.4), "RdBu_r")
    image = gmv.plot.kernel(signed, vmin=0).images[0]
    assert (image.get_clim(), image.get_cmap().name) == ((0, 0.4), "viridis")
