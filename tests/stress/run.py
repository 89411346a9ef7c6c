"""Judge the limit engines on drawn problems: ``PYTHONPATH=tests python -m stress.run``."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from stress.families import GENERAL, draw
from stress.judge import TOLERANCES, has_no_answer, is_understated, is_wrong, judge

COLUMNS = {
    "calls": lambda r: 1,
    "judged": lambda r: r["outcome"] == "judged",
    "not judged": lambda r: r["outcome"] == "not judged",
    "refused": lambda r: r["outcome"] == "refused",
    "out of time": lambda r: r["outcome"] == "out of time",
    "crashed": lambda r: r["outcome"] == "crashed",
    "warned": lambda r: r.get("warned", False),
    "> 2 tolerances": is_wrong,
    "> 3 errors": is_understated,
    "> 3 triangles_error": lambda r: r.get("observed_understated", False),
    "CPU s": lambda r: r["seconds"],
}


def table(records):
    lines = [f"{'':20}" + "  ".join(COLUMNS)]
    for engine in TOLERANCES:
        if own := [r for r in records if r["engine"] == engine]:
            sums = (f"{sum(map(count, own)):{len(name)}.0f}" for name, count in COLUMNS.items())
            lines.append(f"{engine:20}" + "  ".join(sums))
    seconds = sum(r["reference_seconds"] for r in records)
    return "\n".join([*lines, f"The reference took {seconds:.0f} CPU seconds."])


def failures(records):
    """The rules that these records break."""
    answers = [r for r in records if "error" in r]
    unjudged = sum(r["outcome"] == "not judged" for r in records)
    rules = {
        "an answer is off by more than twice its tolerance": any(map(is_wrong, records)),
        "over 1% are off by more than three times their reported error": (
            sum(map(is_understated, answers)) > len(answers) / 100
        ),
        "an engine crashed, or solve_limit gave no answer": any(map(has_no_answer, records)),
        "the reference is too rough for over 5% of the answers": unjudged > len(records) / 20,
    }
    return [rule for rule, is_broken in rules.items() if is_broken]


def describe(record):
    numbers = [name for name in ("error", "reported", "tolerance") if name in record]
    numbers += ["reference_error"] * ("error" in record)
    words = [f"seed {record['seed']}", *record["kinds"], record["engine"], record["outcome"]]
    words += [record[name] for name in ("worst", "message") if name in record]
    words += [f"{name} {record[name]:.1e}" for name in numbers] + [f"{record['seconds']:.1f} s"]
    return ", ".join(words + ["warned"] * record.get("warned", False))


def seed_range(text):
    return range(*map(int, text.split(":"))) if ":" in text else [int(text)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    usual = [range(500), range(GENERAL, GENERAL + 210)]
    add("seeds", nargs="*", type=seed_range, default=usual, help="as 7 or 0:500")
    add("--engines", nargs="+", choices=TOLERANCES, help="call these on every problem")
    add("--kind", help="only problems of this kind, such as blocks, pulse, kink or curved_jump")
    add("--workers", type=int, default=os.cpu_count())
    add("--limit", type=float, default=180, help="CPU seconds for a call of solve_limit")
    add("--out", type=Path, default=Path("out/stress.jsonl"), help="a line for each call")
    add("--verbose", action="store_true", help="print every problem and every call")
    given = parser.parse_args()
    seeds = [s for part in given.seeds for s in part if given.kind in (None, *draw(s)[1])]

    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    given.out.parent.mkdir(parents=True, exist_ok=True)
    records, work = [], partial(judge, engines=given.engines, limit=given.limit)
    pool = ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn"))
    with pool, given.out.open("w") as file:
        results = (pool.map if given.workers > 1 else map)(work, seeds)
        for seed, found in zip(seeds, results, strict=True):
            if given.verbose:
                print(draw(seed)[0])
            for record in found:
                print(json.dumps(record), file=file, flush=True)
                is_bad = is_wrong(record) or is_understated(record)
                if given.verbose or is_bad or record["outcome"] != "judged":
                    print(describe(record), flush=True)
            records += found
    print(f"\n{len(seeds)} problems\n{table(records)}")
    if broken := failures(records):
        raise SystemExit(f"Failed: {'; '.join(broken)}.")
    print("Passed.")


if __name__ == "__main__":
    main()
