"""Every example runs at a small size, and gives the answer that theory or a record says."""

import re
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from scipy.linalg import expm

from reference import KNOWN

ROOT = Path(__file__).parents[2]
NAMES = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))


def test_every_example_is_tested_and_listed():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    assert set(NAMES) <= set(re.findall(r"^def test_(\w+)", tests, re.MULTILINE))
    page = (ROOT / "docs/examples.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\w+)\.py`", page, re.MULTILINE)) == NAMES


def test_mantel(main):
    assert nx.is_isomorphic(main(n=13, starts=16), nx.complete_bipartite_graph(6, 7))


def test_pgd_convergence(main):
    study = main(sizes=(8, 16, 32))
    assert study.attrs["verdict"] == "converges"
    assert study.rate.item() == pytest.approx(-1, abs=0.15)


def test_sgd_convergence(main):
    study = main(sizes=(8, 16, 32, 64), replicas=24)
    assert study.attrs["verdict"] == "converges"
    # The slope's standard error is about 0.06. Exact gradients would give -1.
    assert study.rate.item() == pytest.approx(-0.5, abs=0.3)


def test_pnsgd_convergence(main):
    studies = main(sizes=(16, 32, 64), replicas=6)
    assert {study.attrs["noise"] for study in studies.values()} > {"gaussian", "rademacher"}
    for study in studies.values():
        assert study.attrs["verdict"] == "converges"
        assert study.rate.item() == pytest.approx(-0.5, abs=0.3)
        # Clipping widens the box by about 0.02 at each wall, and the entries spread with it.
        np.testing.assert_allclose(study.l2.sel(n=64).mean("replica"), study.l2_predicted, rtol=0.1)


def test_gamma_against_flow(main):
    large, small, smaller = main(sigmas=(0.25, 0.1, 0.05), resolution=8)
    assert large > 0.3
    # An entry that is pressed to a wall stays σ²/(2·|drift|) away from it.
    assert small / smaller == pytest.approx(4, rel=0.2)


def test_edge_triangle_entropy(main):
    few, many = main(targets=(0.03, 0.25), resolution=8, time=2)
    # Below the curve t = e³, two equal blocks with values e ± (e³ - t)^⅓ are a critical point.
    edges, triangles = few.mean(), np.trace(few @ few @ few) / 8**3
    assert (edges, triangles) == pytest.approx((0.5, 0.03), abs=0.015)
    signs = np.kron([[-1, 1], [1, -1]], np.ones((4, 4)))
    np.testing.assert_allclose(few, edges + np.cbrt(edges**3 - triangles) * signs, atol=5e-3)
    # Above it, one large dense block holds the triangles.
    assert np.trace(many @ many @ many) / 8**3 == pytest.approx(0.25, abs=0.015)
    core = many.diagonal() > 0.5
    assert 4 < core.sum() < 8
    np.testing.assert_array_equal(many > 0.5, np.outer(core, core))


def test_entropy_drift(main):
    means = main(n=128, step=1e-3)
    assert means["own_value"] == pytest.approx(KNOWN["entropy"][1], abs=2e-6)
    assert means["at_mean"] == pytest.approx(0.6707, abs=1e-4)
    allowed = 4.5 * 0.15 / np.sqrt(128 * 129 / 2) + 1e-3  # The entries' spread, and τ.
    assert abs(means["pnsgd"] - means["own_value"]) < allowed
    assert abs(means["pnsgd"] - means["at_mean"]) > allowed


def test_linear_regression(main, script):
    limit, run = main(n=128, resolution=8)
    data, gains = script["DATA"].numpy(), np.diag(script["GAINS"])
    covariance = data.T @ data / len(data)
    # Until the walls are felt, the error in the cosine basis solves E′ = -(CE + EC).
    early = limit.objective.sel(time=slice(0, 0.5))
    errors = [expm(-t * covariance) @ gains @ expm(-t * covariance) for t in early.time.values]
    np.testing.assert_allclose(early, [np.trace(e @ covariance @ e) for e in errors], rtol=1e-2)
    assert abs(run.objective - limit.objective).max() < 0.1 * limit.objective[0]
    assert run.objective[-1] < 0.02 * run.objective[0]


def test_karate_club(main):
    # It is not the script's own penalty, so the answer does not rest on tuning it.
    assert main(penalty=3, tolerance=1e-3) == [8]


def test_torchsde_walls(main):
    means = main(paths=20_000, steps=50)
    exact = np.sqrt(-np.expm1(-4) / np.pi)
    allowed = 4.5 * 0.43 / np.sqrt(20_000) + 0.01  # The paths' spread, and Euler's bias.
    assert abs(means["bridge"] - exact) < allowed
    assert exact - means["projection"] > 2 * allowed


def test_dask_sweep(main):
    highest = main(sizes=(8, 32), sigmas=(0.16, 0.3, 0.5), workers=1)
    assert highest.values.tolist() == [0.3, 0.16]
