import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv
from graphon_mv.cli.arguments import parse
from graphon_mv.cli.verify import status_of, verify_figure
from graphon_mv.studies import cross_check as checking
from graphon_mv.studies.common.default_step import measure_scales

from reference import ripple_gamma, turan, worst_rms

HEADER = "import graphon_mv as gmv\n"


def test_the_defaults_and_the_forms_of_options():
    options = parse(["verify", "--out", "o"])
    assert (options.times, options.sizes) == ([0.5, 1, 2], [32, 64, 128, 256, 512])
    options = parse(["verify", "--out", "o", "--sizes", "64,", "8,16", "--step", "0.5/n"])
    assert (options.sizes, options.step(10)) == ([8, 16, 64], 0.05)
    assert parse(["verify", "--out", "o", "--step", "0.5"]).step(10) == 0.5


def test_the_report_the_files_and_the_figure_are_those_of_the_study(command):
    Path("notes.txt").write_text("mine")
    Path("study.nc").write_text("earlier")
    status, out, err = command("verify --out . --overwrite --sizes 16 32 64 --times 0 0.5 --seed 3")
    assert (status, err) == (0, "")
    assert Path("notes.txt").read_text() == "mine"
    assert out.startswith(Path("verify.txt").read_text())
    assert Path("verify.png").read_bytes().startswith(b"\x89PNG")
    assert Path("verify.pdf").read_bytes().startswith(b"%PDF")

    study, limit, run = (gmv.load(f"{name}.nc") for name in ("study", "limit", "run"))
    direct = gmv.convergence_study(turan(), [0, 0.5], sizes=[16, 32, 64], rng=3)
    xr.testing.assert_allclose(study, direct)
    table = np.array([line.split() for line in out.splitlines() if line[:7].strip().isdigit()])
    assert table[:, 2].astype(float) == pytest.approx(direct.gap.mean("replica").data, rel=0.005)
    assert f"{float(direct.rate):.2f}, with 95% interval {float(direct.rate_ci_low):.2f}" in out
    assert "Verdict  converges" in out
    assert "torchsde agrees" in out
    assert "simulate_limit agrees with solve_fokker_planck" in out
    particles = gmv.load("particles.nc")
    error = particles.gamma.sel(time=0.5).data - ripple_gamma()[0]
    assert particles.engine == "simulate_limit"
    assert worst_rms(error) == pytest.approx(particles.gap.item(), abs=1e-4)
    # The study may refine the limit's grid, which moves the gap by far less than a new run would.
    first = study.l2.sel(n=64, replica=0, time=0.5).item()
    assert gmv.compare(run, limit).l2[-1].item() == pytest.approx(first, rel=0.003)

    gamma, weights, means, rates = verify_figure(limit, run, study).axes
    assert np.array_equal(gamma.images[0].get_array(), limit.gamma[1])
    assert np.array_equal(weights.images[0].get_array(), run.weights[1])
    blocks = run.weights[1].data.reshape(8, 8, 8, 8).mean(axis=(1, 3))
    assert means.images[0].get_array().data == pytest.approx(blocks)
    assert np.array_equal(rates.lines[0].get_ydata(), study.gap.data.ravel())


def test_a_fixed_step_fails(command):
    Path("mine.py").write_text(HEADER + "p = gmv.Problem(-gmv.edge(), 0.9, sigma=0.5, box=(0, 1))")
    status, out, _ = command("verify mine.py:p --out o --sizes 16 32 64 --times 0.2 --step 0.1")
    assert status == 1
    assert "Verdict  does not converge" in out


def test_a_users_file_in_a_process_whose_output_is_ascii(tmp_path):
    folder = tmp_path / "my problems"
    folder.mkdir()
    (folder / "starts.py").write_text(HEADER + "law = gmv.block_model([[0, 1], [1, 0.5]], [1, 3])")
    (folder / "mine.py").write_text(
        f"{HEADER}from starts import law\n"
        "def φ(w): return w**2\n"
        "p = gmv.Problem(gmv.entrywise(φ) - gmv.edge(), law, sigma=0, box=(0, 1))\n"
        "if __name__ == '__main__': raise SystemExit(9)\n",
        encoding="utf-8",
    )
    program = Path(sys.executable).with_name("graphon-mv")
    options = "--out", "o", "--sizes", "8,16,32", "--times", "0.25"
    done = subprocess.run(
        [program, "verify", f"{folder}/mine.py:p", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"from runs without noise" in done.stdout
    assert rb"entrywise(\u03c6)" in done.stdout
    limit = gmv.load(tmp_path / "o/limit.nc")
    assert limit.width.data.tolist() == [0.25, 0.75]
    exact = 0.5 + np.exp(-0.5) * np.array([[-0.5, 0.5], [0.5, 0]])
    assert limit.gamma[0].data == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(
    ("study", "check", "status"),
    [
        ("converges", "agrees", 0),
        ("converges", "disagrees", 1),
        ("does not converge", "unresolved", 1),
        ("unresolved", "agrees", 3),
        ("converges", "unresolved", 3),
    ],
)
def test_exit_status(study, check, status):
    assert status_of(study, check, "agrees") == status_of(study, "agrees", check) == status


def checked(problem, time):
    times = np.array([time])
    return checking.torchsde_check(problem, times, measure_scales(problem, times, [32]), 0)


@pytest.mark.parametrize(
    ("problem", "time"),
    [
        (turan(gmv.Bernoulli(0.5)), 0.25),
        (gmv.Problem(gmv.entropy() - gmv.edge(), 0.2, sigma=0.5, box=(0.01, 0.99)), 0.25),
        (gmv.Problem(-5 * gmv.edge(), 0.923, sigma=0, box=(0, 1)), 0.05),
    ],
)
def test_torchsde_agrees_within_a_narrow_margin(problem, time):
    check = checked(problem, time)
    assert check.verdict == "agrees"
    assert 4.5 * check.stderr + check.allowance < 0.025


def test_both_checks_catch_a_limit_that_takes_the_entropy_at_the_mean(monkeypatch):
    def problem(entropy):
        return gmv.Problem(entropy - gmv.edge(), 0.7, sigma=0.5, box=(0.01, 0.99))

    wrong = problem(gmv.entropy().at_mean())
    solve = checking.solve_block_model
    monkeypatch.setattr(checking, "solve_block_model", lambda _, *a, **k: solve(wrong, *a, **k))
    assert checking.particle_check(problem(gmv.entropy()), np.ones(1), 0).verdict == "disagrees"
    assert checked(problem(gmv.entropy()), 1).verdict == "disagrees"


def test_a_long_horizon_is_shortened_rather_than_stepped_coarsely(monkeypatch):
    monkeypatch.setattr(checking, "_MOST_STEPS", 50)
    check = checked(gmv.Problem(-gmv.edge(), 0.5, sigma=0, box=(0, 1)), 100)
    assert check.time.item() == pytest.approx(50 * check.dt)
    assert check.gamma.item() == pytest.approx(0.5 + check.time.item())


def test_an_unstable_state_leaves_the_check_unresolved(command):
    problem = "gmv.Problem(-5 * (gmv.edge() - 0.5) ** 2, 0.5001, sigma=0.1, box=(0, 1))"
    Path("mine.py").write_text(f"{HEADER}p = {problem}")
    status, out, _ = command("verify mine.py:p --out o --sizes 4 8 --times 0.6 --replicas 1")
    assert status == 3
    assert "Check    unresolved. torchsde's replicas split" in out
    assert "from one replica" in out
