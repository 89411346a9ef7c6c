from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr

import graphon_mv as gmv

from reference import turan


def round_trip(result, folder):
    gmv.save(result, folder / "sweep.nc")
    xr.testing.assert_identical(gmv.load(folder / "sweep.nc"), result)


def test_each_value_lands_under_its_labels(tmp_path):
    grid = {
        "a": range(3),
        "b": torch.tensor([0.3, 0.1]),
        "word": ["x", "yy"],
        "flag": [True, False],
    }
    result = gmv.sweep(lambda a, b, word, flag: {"sum": a + b + flag, "text": word * a}, grid)
    assert result["sum"].dims == ("a", "b", "word", "flag")
    assert result["sum"].sel(a=2, b=0.1, word="x", flag=True) == 3.1
    assert result.text.sel(a=2, b=0.3, word="yy", flag=False) == "yyyy"
    round_trip(result, tmp_path)


def test_objects_get_distinct_labels(tmp_path):
    grid = {
        "objective": [gmv.edge(), gmv.triangle()],
        "start": [lambda x, y: 0 * x + 0.2, lambda x, y: 0 * x + 0.5],
        "box": {"unit": (0, 1), "wide": (-1, 1)},
    }

    def run(objective, start, box):
        return gmv.gradient_flow(gmv.Problem(objective, start, sigma=0, box=box), 0, resolution=2)

    result = gmv.sweep(run, grid)
    assert result.objective.to_numpy().tolist() == ["edge()", "triangle()"]
    values = result.run_objective.sel(box="wide", time=0)
    np.testing.assert_allclose(values, [[0.2, 0.5], [0.2**3, 0.5**3]])
    np.testing.assert_array_equal(result.run_box.sel(box="wide")[0, 0], [-1, 1])
    round_trip(result, tmp_path)


def test_different_grids_and_times_keep_their_own_labels(tmp_path):
    def run(n, end):
        return gmv.pnsgd(turan(), [0.1, end], n=n, step=0.05, rng=0)

    result = gmv.sweep(run, {"n": [2, 3, 6], "end": [0.2, 0.3]})
    for n, end in (2, 0.3), (3, 0.2), (6, 0.3):
        own = result.weights.sel(n=n, end=end, drop=True)
        for dim in own.dims:
            own = own.dropna(dim, how="all")
        xr.testing.assert_equal(own, run(n, end).weights)
    round_trip(result, tmp_path)


def test_laws_of_different_lengths_still_start_a_run(tmp_path):
    def limit(sigma):
        problem = turan(gmv.StepGraphon([[0.1, 0.9], [0.9, 0.3]]), sigma)
        return (gmv.solve_fokker_planck if sigma else gmv.gradient_flow)(problem, 0.5)

    runs = {sigma: limit(sigma) for sigma in (0, 0.2, 1)}
    assert len({run.sizes["atom"] for run in runs.values()}) > 1
    result = gmv.sweep(limit, {"sigma": list(runs)})
    for sigma, run in runs.items():
        went_on = gmv.solve_fokker_planck(turan(result.sel(sigma=sigma)), 0.1)
        np.testing.assert_allclose(
            went_on.gamma, gmv.solve_fokker_planck(turan(run), 0.1).gamma, atol=2e-6
        )
    assert result.run_engine.sel(sigma=0) == "gradient_flow"
    assert result.log_density.sel(sigma=0).isnull().all()
    round_trip(result, tmp_path)


def test_a_run_on_its_own_cells_is_of_as_much_use_as_it_was_alone():
    def limit(m):
        return gmv.solve_fokker_planck(turan(), [0.1, 0.2], resolution=m, tolerance=1e-4)

    picked, alone = gmv.sweep(limit, {"m": [2, 3]}).sel(m=2), limit(2)
    assert picked.sizes["x"] == 5
    assert not gmv.compare(picked, alone).l2.any()
    for use in (
        lambda run: gmv.free_energy(turan(), run),
        lambda run: gmv.velocity(turan(), run).total,
        lambda run: gmv.triangle()(run.gamma),
        lambda run: gmv.StepGraphon(run.gamma[-1]).values,
        lambda run: gmv.gradient_flow(turan(run), 0.1).gamma,
    ):
        np.testing.assert_allclose(use(picked), use(alone), rtol=1e-9)


def test_seeds_and_verdicts_are_kept_for_each_run(tmp_path):
    study = partial(gmv.convergence_study, turan(0.5), 1, sizes=[4, 8])
    result = gmv.sweep(study, {"step": [0.1, 0.05], "replicas": [2, 3]}, rng=0)
    assert len(np.unique(result["seed"])) == 4
    own = result.sel(step=0.05, replicas=3)
    again = study(step=0.05, replicas=3, rng=own["seed"].item())
    np.testing.assert_array_equal(own.gap, again.gap)
    assert own["verdict"] == again.verdict
    assert result.gap.sel(replicas=2, replica=2).isnull().all()
    round_trip(result, tmp_path)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_any_names_gaps_and_attributes_are_stored(checkpoint, tmp_path):
    def run(k):
        flags = xr.DataArray([True] * k, {"t/τ": range(k)}, "t/τ", attrs={"made by": {"k": k}})
        words = xr.DataArray(["a"] * k, {"t/τ": range(k)}, "t/τ")
        own = {"L/n": 1 / k, "flags": flags, "words": words, "ragged": ("i", np.arange(k))}
        attrs = {"ok": True, "list": ["a", "b"][:k], "uneven": [[1], [2, 3]], "big": 2**70}
        return xr.Dataset(own | ({"only here": "yes"} if k == 2 else {}), attrs=attrs)

    folder = tmp_path / "tasks" if checkpoint else None
    result = gmv.sweep(run, {"k": [1, 2]}, checkpoint=folder)
    np.testing.assert_array_equal(result["L/n"], [1, 0.5])
    np.testing.assert_array_equal(result["flags"], [[1, np.nan], [1, 1]])
    np.testing.assert_array_equal(result["ragged"], [[0, np.nan], [0, 1]])
    assert result["words"].to_numpy().tolist() == [["a", ""], ["a", "a"]]
    assert result["list"].to_numpy().tolist() == [["a", ""], ["a", "b"]]
    assert result["only here"].to_numpy().tolist() == ["", "yes"]
    xr.testing.assert_identical(gmv.sweep(run, {"k": [1, 2]}, checkpoint=folder), result)
    round_trip(result, tmp_path)


def test_a_union_of_grids_that_memory_cannot_hold_is_refused():
    def run(k):
        axes = {dim: k + np.arange(4) / 4 for dim in "abcde"}
        return xr.DataArray(np.zeros([4] * 5), axes, list(axes))

    with pytest.raises(MemoryError, match="Stacking 50 runs"):
        gmv.sweep(run, {"k": range(50)})


def test_the_seed_replays_and_an_rng_of_ones_own_is_respected():
    def draw(k, rng):
        return np.random.default_rng(rng).random(2)

    first = gmv.sweep(draw, {"k": [0, 1]})
    xr.testing.assert_identical(gmv.sweep(draw, {"k": [0, 1]}, rng=first.seed), first)
    assert len(np.unique(first.result)) == 4
    np.testing.assert_array_equal(gmv.sweep(partial(draw, rng=5), {"k": [0]}).result[0], draw(0, 5))
    np.testing.assert_array_equal(gmv.sweep(draw, {"k": [0], "rng": [5]}).result[0, 0], draw(0, 5))


@pytest.mark.parametrize(
    ("function", "grid", "message"),
    [
        (lambda a: a, [1, 2], "parameters must map names"),
        (lambda a: a, {"a": 3}, "must be a list of values"),
        (lambda a: a, {"a": "text"}, "must be a list of values"),
        (lambda a: a, {"a": []}, "must give 1 to 100,000 points"),
        (lambda a: a, {"a": range(10**12)}, "must give 1 to 100,000 points"),
        (lambda a: a, {"a": [1, 1.0]}, "repeats a value"),
        (lambda a: a, {"b": [1]}, r"must take the parameters \['b'\]"),
        (lambda a: None, {"a": [1]}, "function's 'result' must hold real numbers"),
        (lambda a: xr.DataArray([1, 2], {"i": [a, 1]}), {"a": [0, 1]}, "without repeats"),
        (lambda a: np.zeros([2] * a), {"a": [1, 2]}, "in only some runs"),
        (
            lambda a: gmv.pnsgd(turan(), [1, 2], n=2, step=1).isel(time=a),
            {"a": [0, slice(None)]},
            "in only some runs",
        ),
    ],
)
def test_bad_input_is_refused(function, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmv.sweep(function, grid)
