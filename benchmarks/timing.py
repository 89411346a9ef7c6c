"""The stopwatch that the benchmarks share."""

import time
from collections.abc import Callable, Mapping

#: A job, our seconds, a peer's name and its seconds.
Row = tuple[str, float, str, float]


def seconds(run: Callable[[], object], repeats: int = 5) -> float:
    """The best of several runs, after one that compiles and warms up."""
    time.sleep(0.2)  # The last library's threads stop spinning.
    run()
    return min(once(run) for _ in range(repeats))


def once(run: Callable[[], object]) -> float:
    """One run, as it comes."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def against(job: str, ours: float, peers: Mapping[str, float]) -> list[Row]:
    """A row for each peer, fastest first."""
    return [(job, ours, name, peers[name]) for name in sorted(peers, key=peers.__getitem__)]
