import multiprocessing
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
import xarray as xr
from distributed import Client, LocalCluster

import graphon_mv as gmv

from reference import turan


def everything(executor=None):
    """Each study once, on a problem whose functions the standard pickle refuses."""
    objective = gmv.triangle() + gmv.functional(lambda w: -w.mean())
    problem = gmv.Problem(objective, lambda x, y: x * y, sigma=lambda t, gamma: 0.3, box=(0, 1))
    shared = {"executor": executor, "rng": 0}
    return [
        gmv.convergence_study(problem, 0.25, sizes=[8, 32], step=lambda n: 2 / n, **shared),
        gmv.step_study(problem, 0.25, n=4, steps=[0.1, 0.05], replicas=3, **shared),
        gmv.chaos_study(problem, 0.25, sizes=4, replicas=32, resolution=2, **shared),
        gmv.resolution_study(problem, 0.25, resolutions=[2, 4], **shared),
        gmv.sweep(
            lambda n, rng: gmv.pnsgd(problem, 1, n=n, step=0.5, rng=rng), {"n": [2, 4]}, **shared
        ),
    ]


@pytest.fixture(scope="module")
def serial():
    return everything()


def assert_same(results, expected):
    for pair in zip(results, expected, strict=True):
        xr.testing.assert_identical(*pair)


class Backwards(Executor):
    """Finishes its ``count`` tasks from the last to the first."""

    def __init__(self, count):
        self.count, self.jobs = count, []

    def submit(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        if len(self.jobs) == self.count:
            threading.Thread(target=self.work).start()
        return self.jobs[-1][0]

    def work(self):
        for future, function, arguments in reversed(self.jobs):
            future.set_result(function(*arguments))


def test_the_order_of_completion_does_not_matter():
    def run(executor):
        return gmv.sweep(lambda k, rng: rng.random() + k, {"k": range(6)}, executor=executor, rng=0)

    xr.testing.assert_identical(run(Backwards(6)), run(None))


def test_threads(serial):
    with ThreadPoolExecutor(3) as pool:
        assert_same(everything(pool), serial)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_processes(serial, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert_same(everything(pool), serial)


def test_the_number_of_threads_does_not_matter():
    def run(threads):
        torch.set_num_threads(threads)
        settings = {"sizes": [100, 200], "step": 0.1, "replicas": 1, "limit": 0.5, "rng": 0}
        return gmv.convergence_study(turan(), 0.2, **settings)

    threads = torch.get_num_threads()
    try:
        xr.testing.assert_allclose(run(1), run(2), rtol=0, atol=1e-12)  # BLAS may round otherwise.
    finally:
        torch.set_num_threads(threads)


def test_dask(serial, tmp_path):
    def count(k, path=tmp_path / "calls"):
        with path.open("a") as file:
            return file.write("x")

    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    # Even with no dashboard the scheduler serves HTTP, by default on every interface.
    settings |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **settings) as cluster,
        Client(cluster) as client,
    ):
        assert_same(everything(client.get_executor()), serial)
        for _ in range(2):
            gmv.sweep(count, {"k": {"a": 0, "b": 0}}, executor=client.get_executor())
    assert (tmp_path / "calls").read_text() == "xxxx"


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_cancels_the_rest_and_keeps_what_finished(failure, tmp_path):
    started, released = [], threading.Event()

    def work(k):
        started.append(k)
        if k == 2:
            raise failure
        return k < 2 or released.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(failure):
            gmv.sweep(work, {"k": range(9)}, executor=pool, checkpoint=tmp_path)
        released.set()
    assert max(started) <= 3
    assert {path.name for path in tmp_path.iterdir()} == {"settings.nc", "point-0.nc", "point-1.nc"}


def test_a_failure_names_its_parameters():
    with pytest.raises(ZeroDivisionError, match=r"parameters were \{'k': 0\}"):
        gmv.sweep(lambda k: 1 / k, {"k": [1, 0]})
