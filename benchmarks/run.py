"""Print the tables of docs/performance.md. Run it while the machine does nothing else."""

import argparse
from collections.abc import Iterable

import branches
import derivatives
import drawn
import extremal
import finite
import limit
import network_limit
import particle_drifts
import reflected_sde
import response
import studies
import survey
import torch
import training

PEERS = {
    "particles": limit.particle_steps,
    "drifts": particle_drifts.run,
    "volumes": limit.against_volumes,
    "accuracy": limit.to_an_error,
    "pnsgd": finite.steps,
    "descent": finite.descent,
    "derivatives": derivatives.run,
    "functional": studies.functional,
    "sdeint": reflected_sde.run,
    "gradients": response.gradients,
    "variances": response.variances,
    "branches": branches.run,
    "networks": training.steps,
    "network-limit": network_limit.rows,
    "extremal": extremal.run,
}
ALONE = {
    "drawn": drawn.block_models,
    "faint": studies.faint_noise,
    "memory": response.memory,
    "survey": survey.entry_points,
    "processes": survey.new_processes,
}


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def ratio(value: float) -> str:
    return f"{value:,.0f}×" if value >= 100 else f"{value:.1f}×" if value >= 1 else f"{value:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="shorter runs and smaller sizes")
    parser.add_argument("--only", nargs="+", choices=[*PEERS, *ALONE], default=[*PEERS, *ALONE])
    options = parser.parse_args()
    print(f"torch {torch.__version__} on {torch.get_num_threads()} threads")
    for name in options.only:
        if name in ALONE:
            print_table(["Job", "Sizes", "Seconds"], ALONE[name](options.quick))
            continue
        rows = [
            [job, duration(ours), peer, duration(theirs), ratio(theirs / ours)]
            for job, ours, peer, theirs in PEERS[name](options.quick)
        ]
        print_table(["Job", "Ours", "Peer", "Its time", "Ratio"], rows)


if __name__ == "__main__":
    main()
