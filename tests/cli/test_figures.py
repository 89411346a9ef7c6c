from pathlib import Path

import numpy as np
import pytest

import graphon_mv as gmv
from graphon_mv.cli import figures
from graphon_mv.cli.arguments import parse


@pytest.fixture(autouse=True)
def _small_noisy_run(monkeypatch):
    small = {"NOISY_SIZE": 96, "NOISY_STEP": 2e-3, "SHORT_ITERATIONS": 15_000}
    for name, value in (small | {"LIMIT_RESOLUTION": 16}).items():
        monkeypatch.setattr(figures, name, value)


def test_both_runs_end_bipartite_as_on_the_poster(command):
    status, out, err = command("figures --out .")
    assert (status, err) == (0, "")
    assert out.startswith(Path("figures.txt").read_text())
    assert len([*Path().glob("*.png"), *Path().glob("*.pdf")]) == 4

    descent = gmv.load("descent.nc")
    poster = np.zeros((7, 7))
    poster[4:, :4], poster[3, :3] = 1, [0.029, 0.010, 0.006]
    assert descent.iteration[-1] == 66_000
    assert descent.weights[-1].data == pytest.approx(poster + poster.T, abs=0.007)

    ends = [
        descent.weights[-1].data,
        gmv.load("noisy_sgd.nc").weights[-1].data.astype(float),
        gmv.load("noisy_sgd_limit.nc").gamma[-1].data,
    ]
    for line, w in zip(out.splitlines()[1:4], ends, strict=True):
        edges, triangles, lower, upper = map(float, line[30:].replace("to", "").split())
        assert edges == pytest.approx(w.mean(), abs=1e-4)
        assert triangles == pytest.approx(np.trace(w @ w @ w) / len(w) ** 3, abs=1e-4)
        assert edges == pytest.approx(0.51, abs=0.025)
        # A constant graphon is at least 1/8 from the balanced bipartite one.
        assert abs(edges - 0.5) - 1e-4 <= lower <= upper < 0.1


@pytest.mark.parametrize(("flags", "iterations"), [([], 20), (["--full"], 50)])
def test_the_figures_show_the_runs_and_say_what_was_fitted(monkeypatch, flags, iterations):
    for name, value in {"DESCENT": 10, "SHORT": 20, "NOISY": 50}.items():
        monkeypatch.setattr(figures, f"{name}_ITERATIONS", value)
    outcome = figures.figures(parse(["figures", "--out", "o", *flags]))
    noisy, limit = outcome.results["noisy_sgd"], outcome.results["noisy_sgd_limit"]
    assert noisy.iteration[-1] == iterations
    assert limit.time[-1] == noisy.time[-1]
    shown = {
        "descent": outcome.results["descent"].weights[[0, -1]],
        "noisy_sgd": [*noisy.weights[[0, -1]], limit.gamma[-1]],
    }
    for stem, kernels in shown.items():
        for ax, kernel in zip(outcome.figures[stem].axes, kernels, strict=True):
            assert np.array_equal(ax.images[0].get_array(), kernel)
            assert (ax.images[0].get_clim(), ax.images[0].cmap.name) == ((0, 1), "viridis")
    caption = " ".join(outcome.figures["noisy_sgd"].get_supxlabel().split())
    assert caption.index("Printed") < caption.index("Fitted") < caption.index("σ = 0.23")
    assert caption.index("σ = 0.23") < caption.index("Chosen by us") < caption.index("batch")
    assert ("stopping after" in caption) == (not flags)
