"""The stopwatch that the benchmarks share."""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

os.environ["GRAPHON_MV_COMPILE"] = "1"  # So that a warm-up compiles, however short it is.

#: A job, our seconds, a peer's name and its seconds.
Row = tuple[str, float, str, float]
Key = TypeVar("Key")

#: A quick run repeats until its turn has lasted this many seconds.
_SHORTEST_TURN = 0.1


def in_turns(runs: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """The best seconds of each run, after one that compiles and warms up.

    They take turns, so that a slow spell of the machine cannot fall on just one of them.
    """
    calls = {}
    for key, run in runs.items():
        run()
        calls[key] = math.ceil(_SHORTEST_TURN / once(run))
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for key, run in runs.items():
            time.sleep(0.1)  # The last library's threads stop spinning.
            best[key] = min(best[key], *(once(run) for _ in range(calls[key])))
    return best


def once(run: Callable[[], object]) -> float:
    """One run, as it comes."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def against(job: str, ours: float, peers: Mapping[str, float]) -> list[Row]:
    """A row for each peer, fastest first."""
    return [(job, ours, name, peers[name]) for name in sorted(peers, key=peers.__getitem__)]
