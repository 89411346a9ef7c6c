import numpy as np
import pytest

import graphon_mv as gmv

from reference import turan

SIZES = [4, 8, 16]


@pytest.fixture(scope="module")
def study():
    return gmv.convergence_study(turan(0.5), [0.25, 0.5], sizes=SIZES, replicas=3, rng=0)


def test_the_line_is_the_least_squares_fit_to_the_dots(study):
    ax = gmv.plot.gaps(study)
    dots, fit, l2, predicted = ax.lines
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert np.array_equal(dots.get_ydata(), study.cut_lower.max("time").data.ravel())
    line = np.polyfit(*np.log(dots.get_xydata()).T, 1)
    assert np.log(fit.get_ydata()) == pytest.approx(np.polyval(line, np.log(SIZES)))
    for value in line[0], study.rate_ci_low, study.rate_ci_high:
        assert f"{float(value):.2f}" in fit.get_label()
    assert l2.get_ydata() == pytest.approx(study.l2.max("time").prod("replica").data ** (1 / 3))
    assert predicted.get_ydata()[0] == study.l2_predicted.max()
    band = ax.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(
        study.cut_upper[0].max("time").prod().item() ** (1 / 3)
    )


def test_l2_can_be_left_out(study):
    assert len(gmv.plot.gaps(study, l2=False).lines) == 2


def test_gaps_of_zero_are_said_in_words():
    problem = gmv.Problem(-gmv.edge(), 0.9, sigma=0, box=(0, 1))
    ax = gmv.plot.gaps(gmv.convergence_study(problem, 1, sizes=SIZES, rng=0))
    ax.figure.canvas.draw()
    assert not ax.lines
    assert ax.texts[0].get_text() == "every gap is zero"


def test_only_a_whole_study_is_drawn(study, run):
    for other in run, study.isel(replica=0):
        with pytest.raises(ValueError, match="convergence_study"):
            gmv.plot.gaps(other)


def test_the_legend_names_the_band(study):
    labels = [text.get_text() for text in gmv.plot.gaps(study).get_legend().get_texts()]
    assert labels[:2] == ["cut norm", "its bracket"]


def test_runs_without_noise_show_no_interval():
    ax = gmv.plot.gaps(gmv.convergence_study(turan(0.3, sigma=0), 0.5, sizes=SIZES))
    assert "[" not in ax.lines[1].get_label()
