"""The cells that engines choose, against closed forms and independent values."""

import networkx as nx
import numpy as np
import pytest
import torch

import graphon_mv as gmv

from reference import turan

LABELS = np.array([0.0, 0.13, 0.3, 0.71, 1.0])
CUT = 2**-0.5

#: Starts, with their degrees and their edge density.
STARTS = {
    "analytic": (
        lambda x, y: np.exp(-3 * x - 3 * y),
        lambda x: np.exp(-3 * x) * (1 - np.exp(-3)) / 3,
        ((1 - np.exp(-3)) / 3) ** 2,
    ),
    "kink on the diagonal": (np.minimum, lambda x: x - x**2 / 2, 1 / 3),
    "kink on an axis": (
        lambda x, y: abs(x - 0.3) * abs(y - 0.3),
        lambda x: 0.29 * abs(x - 0.3),
        0.29**2,
    ),
    "jump on an axis": (
        lambda x, y: x * y * (x < CUT) * (y < CUT),
        lambda x: x * (x < CUT) / 4,
        1 / 16,
    ),
    "thin community": (
        lambda x, y: 1.0 * ((abs(x - 0.13) < 0.002) & (abs(y - 0.13) < 0.002)),
        lambda x: 0.004 * (abs(x - 0.13) < 0.002),
        0.004**2,
    ),
    "jump on a curve": (
        lambda x, y: 1.0 * (x + y < 1.07),
        lambda x: (1.07 - x).clip(max=1),
        0.56755,
    ),
    "scalars only": (lambda x, y: max(x, y), lambda x: (1 + x**2) / 2, 2 / 3),
}


def star_limit(start, x, t):
    """R = star(2)/2 is linear far from the walls: degrees decay at rate ½, and edges at rate 1."""
    function, degrees, edges = STARTS[start]
    excess = degrees(x) - edges
    initial = np.vectorize(function)(x[:, None], x)
    return initial + np.expm1(-t / 2) * (excess[:, None] + excess) + np.expm1(-t) * edges


def star_problem(start, objective=None, sigma=0.0):
    return gmv.Problem(objective or gmv.star(2) / 2, STARTS[start][0], sigma=sigma, box=(-1, 1))


def rms(error):
    return np.sqrt(np.square(np.asarray(error)).mean())


@pytest.mark.parametrize(
    ("start", "tolerance"),
    [(start, None) for start in STARTS]
    + [("analytic", 1e-9), ("kink on an axis", 1e-8), ("jump on an axis", 1e-8)]
    + [("kink on the diagonal", 1e-5), ("thin community", 1e-7), ("jump on a curve", 4e-4)],
)
def test_the_error_from_the_labels_is_within_the_tolerance_and_the_estimate(start, tolerance):
    settings = {"labels": LABELS, "observe": {"edges": gmv.edge()}, "tolerance": tolerance}
    limit = gmv.solve_limit(star_problem(start), 1, **settings).isel(time=0)
    estimate = limit.attrs["estimated_error"]
    assert limit.attrs["label_error"] <= estimate <= (tolerance or 2e-3)
    assert rms(limit.gamma_at - star_limit(start, LABELS, 1)) <= 2 * estimate
    assert abs(limit.edges - STARTS[start][2] / np.e) <= 2 * estimate
    if "averaged" not in limit.attrs:
        assert rms(limit.gamma - star_limit(start, limit.x.values, 1)) <= 2 * estimate


def by_degrees(w):
    return w.mean(0).square().mean() / 2


@pytest.mark.parametrize("start", ["analytic", "jump on an axis"])
def test_a_functional_gets_equal_cells(start):
    tolerance = 1e-6 if start == "analytic" else 1e-2
    problem = star_problem(start, gmv.functional(by_degrees))
    limit = gmv.solve_limit(problem, 1, labels=[0.13, 0.4], tolerance=tolerance)
    assert np.ptp(limit.width.values) == 0
    exact = star_limit(start, np.array([0.13, 0.4]), 1)
    assert rms(limit.gamma_at[0] - exact) <= 2 * limit.attrs["estimated_error"] <= 2 * tolerance


def test_a_sigma_that_reads_the_graphon_gets_equal_cells_with_an_edge_on_the_jump():
    def start(x, y):
        return np.where((x < 0.3) == (y < 0.3), 0.2, 0.8)

    def sigma(t, gamma):
        return gamma.mean(0)[:, None] * gamma.mean(0)

    limit = gmv.solve_limit(turan(start, sigma), 1, labels=[0.29, 0.31], tolerance=1e-5)
    blocks = gmv.solve_fokker_planck(
        turan(gmv.block_model([[0.2, 0.8], [0.8, 0.2]], [3, 7]), sigma), 1
    )
    np.testing.assert_allclose(limit.gamma_at, blocks.gamma, atol=2e-5)


def test_a_functional_that_reads_the_labels_splits_the_starts_blocks():
    def towards_products(w):
        x = (torch.arange(len(w), dtype=w.dtype) + 0.5) / len(w)
        return (w * torch.outer(x, x) ** 2).mean()

    problem = gmv.Problem(gmv.functional(towards_products), 0.5, sigma=0, box=(-1, 1))
    limit = gmv.solve_limit(problem, 1, labels=LABELS, observe={"edges": gmv.edge()})
    np.testing.assert_allclose(limit.gamma_at[0], 0.5 - np.outer(LABELS, LABELS) ** 2, atol=1e-6)
    assert abs(limit.edges[0] - (0.5 - 1 / 9)) <= 2 * limit.edges_error[0] < 2e-3


@pytest.mark.parametrize("waves", [16, 32])
def test_detail_that_a_grid_and_its_double_both_miss(waves):
    """For the triangle, a wave's amplitude solves a′ = -3a²/2."""

    def wave(x, y):
        return np.cos(2 * np.pi * waves * (x - y))

    limit = gmv.solve_limit(gmv.Problem(gmv.triangle(), wave, sigma=0, box=(-1, 1)), 1)
    x = limit.x.values
    assert len(x) > 1.8 * waves
    assert rms(limit.gamma[0] - wave(x[:, None], x) / 2.5) < 2e-3
    blind = gmv.solve_limit(
        gmv.Problem(gmv.triangle(), wave, sigma=0, box=(-1, 1)), 1, resolution=16
    )
    assert blind.attrs["label_error"] > rms(blind.gamma[0] - 1 / 2.5) / 3 > 0.03


ENGINES = {
    "solve_limit": gmv.solve_limit,
    "solve_fokker_planck": gmv.solve_fokker_planck,
    "simulate_limit": lambda *arguments, **options: gmv.simulate_limit(
        *arguments, **options, rng=0
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_half_graph(engine):
    observe = {"triangles": gmv.triangle(), "edges": gmv.edge()}
    limit = ENGINES[engine](turan(gmv.half_graph()), 1, observe=observe).isel(time=0)
    assert limit.attrs["averaged"]
    assert 1e-4 < limit.attrs["label_error"] < 1e-3
    for name, value in ("triangles", 0.135572), ("edges", 0.534274):
        assert abs(limit[name] - value) < 3 * limit[f"{name}_error"] < 2e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_a_function_with_two_blocks(engine):
    problem = turan(lambda x, y: np.where((x < 0.3) == (y < 0.3), 0.2, 0.8))
    limit = ENGINES[engine](problem, 2, observe={"triangles": gmv.triangle()}).isel(time=0)
    block = (limit.x.values > 0.3).astype(int)
    exact = np.array([[0.0456022, 0.8931290], [0.8931290, 0.3747512]])[block][:, block]
    assert rms(limit.gamma - exact) < limit.attrs["tolerance"]
    assert abs(limit.triangles - 0.1567582) < limit.attrs["tolerance"]


def test_six_digits_at_any_labels_are_one_call():
    settings = {"labels": [0.1, 0.3, 0.7], "observe": {"triangles": gmv.triangle()}}
    limit = gmv.solve_limit(turan(), 1, tolerance=1e-6, **settings).isel(time=0)
    assert limit.gamma_at.sel(label_x=0.1, label_y=0.3) == pytest.approx(0.3964195, abs=1e-6)
    assert limit.gamma_at.sel(label_x=0.7, label_y=0.7) == pytest.approx(0.7299036, abs=1e-6)
    assert limit.triangles == pytest.approx(0.1719200, abs=1e-6)
    assert abs(gmv.triangle()(limit.gamma) - 0.1719200) < limit.attrs["grid_error"] < 1e-3
    rough = gmv.simulate_limit(turan(), 1, rng=0, **settings).isel(time=0)
    assert rough.sizes["x"] == 32
    assert rms(rough.gamma_at - limit.gamma_at) < 1e-3
    assert abs(rough.triangles - 0.1719200) < 3 * rough.triangles_error


def test_parts_that_have_separated_get_a_warning_or_a_refusal():
    """The flow of -star(2) + edge² sends the rows above the mean degree to 1, and others to -1."""
    objective = gmv.edge() ** 2 - gmv.star(2)
    problem = gmv.Problem(objective, lambda x, y: (x**3 + y**3) / 4, sigma=0, box=(-1, 1))
    with pytest.warns(gmv.AccuracyWarning, match="parts have separated") as caught:
        limit = gmv.solve_limit(problem, 10, observe={"edges": gmv.edge()})
    assert caught[0].filename == __file__
    fine = gmv.gradient_flow(problem, 10, resolution=200, tolerance=1e-3)
    assert abs(limit.edges - fine.gamma.mean()) < 3 * limit.attrs["estimated_error"]
    assert limit.attrs["estimated_error"] > 2e-3
    with pytest.raises(ValueError, match=r"tolerance=1e-05 is out of reach.*pass resolution"):
        gmv.solve_limit(problem, 10, tolerance=1e-5)


def test_a_front_that_two_grids_round_alike_still_counts():
    """The parts meet just off ½, where every even grid has an edge.

    Plain finite volumes on 300 cells a side put 152 of them into the first part.
    """

    def start(x, y):
        return 0.5 - 0.4 * np.cos(2.97 * x) * np.cos(2.97 * y)

    problem = gmv.Problem(gmv.triangle() - gmv.edge(), start, sigma=0.2, box=(0, 1))
    parts = gmv.block_model([[0.1, 0.9], [0.9, 0.1]], [152, 148])
    rest, true = gmv.stationary(problem), gmv.stationary(problem.replace(initial=parts))
    error = rms(rest.gamma - gmv.as_step_graphon(true.gamma, rest.sizes["x"]).values)
    assert 1e-3 < error < 2 * rest.label_error < 5 * error


def test_fronts_do_not_cancel_in_the_error_of_a_given_resolution():
    problem = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.ripple, sigma=0.15, box=(0, 1))
    rest = gmv.stationary(problem, resolution=33, tolerance=1e-3)
    # The parts have the shares 0.54 and 0.46, and 33 cells round three fronts.
    assert 0.005 < abs((rest.gamma[0] < 0.5).mean() - 0.54) < rest.label_error < 0.1


def test_a_jump_along_a_curve_cannot_have_six_digits():
    with pytest.raises(ValueError, match="out of reach"):
        gmv.solve_limit(star_problem("jump on a curve"), 1, tolerance=1e-6)


@pytest.mark.parametrize("start", [*list(STARTS)[:4], "jump on a curve"])
@pytest.mark.parametrize("resolution", [5, 16])
def test_a_given_resolution_reports_its_error_from_the_labels(start, resolution):
    limit = gmv.gradient_flow(star_problem(start), 2, resolution=resolution)
    x = (np.arange(resolution) + 0.5) / resolution
    np.testing.assert_allclose(limit.x, x)
    error = rms(limit.gamma[0] - star_limit(start, x, 2))
    assert error / 2 < limit.attrs["label_error"] < 30 * error
    assert limit.attrs["estimated_error"] < 2e-6


@pytest.mark.parametrize("engine", ENGINES)
def test_a_graph_is_averaged_over_coarser_cells(engine):
    graph = nx.relaxed_caveman_graph(30, 10, 0.1, seed=0)
    start = ENGINES[engine](turan(graph), [0, 0.1], resolution=16).isel(time=0)
    means = gmv.coarsen(graph, 16).values
    assert rms(start.gamma - means) < start.attrs["tolerance"]
    assert rms(start.variance - means * (1 - means)) < start.attrs["tolerance"]
    assert start.attrs["label_error"] > 0


def test_averaging_reports_the_structure_that_it_hides():
    side = np.arange(200) % 2
    problem = turan(side[:, None] != side)
    coarse, whole = (gmv.solve_limit(problem, 1, resolution=m) for m in (10, None))
    assert whole.attrs["label_error"] == 0
    assert coarse.attrs["label_error"] > abs(coarse.gamma.mean() - whole.gamma.mean()) > 0.02


def test_a_finer_result_is_averaged_with_its_law():
    fine = gmv.solve_fokker_planck(turan(), 0.5, resolution=9)
    start = gmv.solve_fokker_planck(turan(fine), 0, resolution=4)
    squares = gmv.coarsen((fine.variance + fine.gamma**2)[0], 4).values
    np.testing.assert_allclose(start.gamma[0], gmv.coarsen(fine.gamma[0], 4).values, atol=1e-9)
    np.testing.assert_allclose((start.variance + start.gamma**2)[0], squares, atol=2e-4)


@pytest.mark.parametrize("width", [1e-12, 1e-30])
@pytest.mark.parametrize("engine", [*ENGINES.values(), gmv.gradient_flow])
def test_a_sliver_of_a_block_keeps_its_own_values(engine, width):
    values = np.array([[0.1, 0.2, 0.3], [0.2, 0.9, 0.5], [0.3, 0.5, 0.6]])
    problem = gmv.Problem(
        gmv.edge(), gmv.block_model(values, [0.5, width, 0.5]), sigma=0.1, box=(-1, 2)
    )
    limit = engine(problem, [0, 0.1])
    np.testing.assert_allclose(limit.gamma, [values, values - 0.1], atol=3e-3)


def test_a_front_is_moved_beside_a_users_function_and_labels():
    """A function is interpolated at labels, which two blocks with one label would make NaN."""
    users = gmv.functional(lambda w: (w @ w * w).mean() / len(w)) - gmv.edge()
    with pytest.warns(gmv.AccuracyWarning, match="parts have separated"):
        flow = gmv.gradient_flow(gmv.Problem(users, gmv.ripple, sigma=0, box=(0, 1)), 8, labels=0.5)
    fine = gmv.gradient_flow(turan(), 8, resolution=101, tolerance=1e-3)
    assert abs(flow.objective - fine.objective).item() < flow.objective_error.item() < 0.1
