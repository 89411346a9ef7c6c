import os
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import graphon_mv as gmv


def model(scale=1.0, start=0.5, late=0.3, box=(0, 1)):
    """Problems that all print alike."""
    objective = gmv.functional(lambda w: scale * w.mean() ** 2)
    return gmv.Problem(
        objective,
        lambda x, y: start * x * y,
        sigma=lambda t, gamma: 0.3 if t < 0.4 else late,
        box=box,
    )


def study(folder, problem=None, times=0.5, **changes):
    limit = ([0.25, 0.5], np.full((2, 4, 4), 0.2))
    settings = {"sizes": [2, 4, 16], "replicas": 2, "limit": limit, "rng": 0} | changes
    return gmv.convergence_study(problem or model(), times, checkpoint=folder, **settings)


def noise(n, times, rng, level=1):
    return np.full((len(times), n, n), level * rng.random())


def contents(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.parametrize(
    "call",
    [
        lambda **k: gmv.convergence_study(model(), 0.25, sizes=[2, 4], replicas=3, **k),
        lambda **k: gmv.convergence_study(model(), 0.25, sizes=[2, 4], simulate=noise, **k),
        lambda **k: gmv.step_study(model(), 0.25, n=4, steps=[0.1, 0.05], replicas=3, **k),
        lambda **k: gmv.chaos_study(model(), 0.25, sizes=4, replicas=32, resolution=2, **k),
        lambda **k: gmv.resolution_study(model(), 0.25, resolutions=[2, 4], **k),
        lambda **k: gmv.sweep(
            lambda n, rng: gmv.pnsgd(model(), 1, n=n, step=0.5, rng=rng), {"n": [2, 4]}, **k
        ),
    ],
)
def test_a_resumed_call_reuses_the_seed_and_ends_with_the_same_numbers(call, tmp_path):
    first = call(checkpoint=tmp_path)
    xr.testing.assert_identical(first, call(rng=first.attrs["seed"]))
    tasks = sorted(set(tmp_path.iterdir()) - {tmp_path / "settings.nc"})
    assert all(gmv.load(path).data_vars for path in tasks)
    tasks[-1].unlink()
    kept = contents(tmp_path)
    xr.testing.assert_identical(call(checkpoint=str(tmp_path)), first)
    assert contents(tmp_path).items() > kept.items()


@pytest.mark.skipif(sys.platform == "win32", reason="There is no SIGKILL.")
def test_resuming_after_sigkill(tmp_path):
    source = textwrap.dedent("""
        import sys
        import graphon_mv as gmv

        problem = gmv.Problem(gmv.triangle(), lambda x, y: x * y, sigma=0.3, box=(0, 1))

        def simulate(n, times, rng):
            if n == 16 and __name__ == "__main__":
                print("waiting", flush=True)
                sys.stdin.read()
            return gmv.pnsgd(problem, times, n=n, step=1 / n, rng=rng)

        def study(**settings):
            settings |= {"sizes": [4, 8, 16], "simulate": simulate}
            return gmv.convergence_study(problem, 1, **settings)
    """)
    command = [sys.executable, "-c", f"{source}\nstudy(checkpoint=sys.argv[1])", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"waiting\n"
        child.kill()
    assert child.returncode == -signal.SIGKILL
    kept = contents(tmp_path)
    assert len(kept) == 2 + 2 * 4
    namespace = {"__name__": "resumed"}
    exec(source, namespace)
    resumed = namespace["study"](checkpoint=tmp_path)
    xr.testing.assert_identical(resumed, namespace["study"](rng=resumed.seed))
    assert contents(tmp_path).items() > kept.items()


@pytest.mark.skipif(sys.platform == "win32", reason="There is no fork.")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_resuming_after_a_lost_worker(tmp_path):
    parent = os.getpid()

    def work(k, rng):
        if k == 2 and os.getpid() != parent:
            os._exit(1)
        return rng.random()

    with ProcessPoolExecutor(1, get_context("fork")) as pool, pytest.raises(BrokenProcessPool):
        gmv.sweep(work, {"k": range(4)}, executor=pool, checkpoint=tmp_path, rng=0)
    assert len(contents(tmp_path)) == 3
    resumed = gmv.sweep(work, {"k": range(4)}, checkpoint=tmp_path)
    xr.testing.assert_identical(resumed, gmv.sweep(work, {"k": range(4)}, rng=0))


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        ({}, {"problem": model(scale=1 + 1e-6)}, "its results"),
        ({}, {"problem": model(start=0.5 + 1e-6)}, "its results"),
        ({}, {"problem": model(late=0.31)}, "its results"),
        ({}, {"problem": model(box=(0, 2))}, "its results"),
        ({}, {"times": [0.25, 0.5]}, "times"),
        ({}, {"sizes": [2, 4, 17]}, "sizes"),
        ({}, {"replicas": 3}, "replicas"),
        ({}, {"rng": 1}, r"rng \(it was 0\)"),
        ({}, {"noise": "uniform"}, "its results"),
        ({}, {"limit": ([0.5], 0.2 + 1e-7 * np.eye(4)[None])}, "its results"),
        ({}, {"simulate": noise}, "step"),
        ({"step": lambda n: 1 / n}, {"step": lambda n: 1 / min(n, 8)}, "step"),
        ({"gradient": lambda w: w}, {"gradient": lambda w: 1.01 * w}, "its results"),
        ({"simulate": noise}, {"simulate": lambda n, *a: noise(n, *a, level=2 / n)}, "its results"),
        ({"simulate": noise}, {"simulate": lambda n, *a: noise(n, *a, n < 9)}, "its results"),
        ({"simulate": noise}, {"simulate": lambda n, *a: noise(n, *a, n != 4)}, "its results"),
    ],
)
def test_another_call_is_refused_and_nothing_is_overwritten(before, after, name, tmp_path):
    study(tmp_path, **before)
    kept = contents(tmp_path)
    with pytest.raises(ValueError, match=f"checkpoint=.* differs in: .*{name}"):
        study(tmp_path, **after)
    assert contents(tmp_path) == kept


def test_the_same_call_in_other_words_is_accepted(tmp_path):
    first = study(tmp_path)
    again = study(tmp_path, times=np.float32([0.5]), sizes=(16, 4, 2), step=lambda n: 0.5 / n)
    xr.testing.assert_identical(again, first)


def test_files_from_elsewhere_are_refused(tmp_path):
    study(tmp_path / "a")
    study(tmp_path / "b", rng=1)
    shutil.copy(tmp_path / "b/n4-replica1.nc", tmp_path / "a")
    with pytest.raises(ValueError, match=r"n4-replica1\.nc that another call"):
        study(tmp_path / "a")
    with pytest.raises(ValueError, match="differs in: study"):
        gmv.sweep(lambda k: k, {"k": [0]}, checkpoint=tmp_path / "b")
    (tmp_path / "b/settings.nc").unlink()
    with pytest.raises(ValueError, match=r"but no settings\.nc"):
        study(tmp_path / "b", rng=1)
    with pytest.raises(ValueError, match="is a file"):
        study(tmp_path / "a/settings.nc")


def test_an_algorithm_that_ignores_its_rng_is_refused_at_the_start(tmp_path):
    with pytest.raises(ValueError, match="two results for one rng"):
        study(tmp_path, simulate=lambda n, times, rng: noise(n, times, np.random.default_rng()))
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda p, **k: gmv.convergence_study(p, 0.5, sizes=[2, 4], simulate=noise, **k),
        lambda p, **k: gmv.step_study(p, 0.5, n=4, steps=[0.25, 0.05], replicas=3, **k),
        lambda p, **k: gmv.chaos_study(p, 0.5, sizes=4, replicas=32, resolution=2, **k),
        lambda p, **k: gmv.resolution_study(p, 0.5, resolutions=[2, 4], **k),
    ],
)
def test_each_study_notices_another_problem(call, tmp_path):
    call(model(), checkpoint=tmp_path)
    kept = contents(tmp_path)
    with pytest.raises(ValueError, match="differs in"):
        call(model(late=0.31), checkpoint=tmp_path)
    assert contents(tmp_path) == kept


def test_a_folder_of_version_0_1_is_refused_untouched_and_stays_readable(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data/format-1/checkpoint", tmp_path / "a")
    kept = contents(folder)
    with pytest.raises(ValueError, match=r"not begun by this version.*load reads its results"):
        gmv.sweep(lambda k: k**2, {"k": [1, 2]}, checkpoint=folder, rng=0)
    assert contents(folder) == kept
    assert [gmv.load(folder / f"point-{k}.nc").result for k in (0, 1)] == [1, 4]
