"""How much more memory this process may take: the least that any of its caps leaves."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
#: For each version of cgroups: the files of the cap and of the use, and memory.stat's prefix.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_memory() -> tuple[int, str]:
    """The bytes that are left, and under which cap, in words."""
    machine = psutil.virtual_memory()
    caps = *_cgroup_caps(machine.total), *_slurm_caps(), *_process_caps()
    size, where = min([(machine.available, "on this machine"), *caps])
    return max(size, 0), where


def _cgroup_caps(machine_total: int) -> Iterator[tuple[int, str]]:
    """Containers and batch systems cap a cgroup. It counts cached files too, but those give way."""
    for folder, version in _cgroups(_PROCESS):
        cap_file, use_file, prefix = _CGROUP_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # A group without a cap says "max".
            cap = int((folder / cap_file).read_text())
            if cap < machine_total:
                yield cap - _in_use(folder, use_file, prefix), "in this container or job"


def _in_use(folder: Path, use_file: str, prefix: str) -> int:
    try:
        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        return int((folder / use_file).read_text()) - cached
    except (OSError, ValueError):  # Sandboxes may show the cap and nothing else.
        return psutil.Process().memory_info().rss


@cache
def _cgroups(process: Path) -> list[tuple[Path, str]]:
    """The folders of the process's memory cgroup and of those above it, with their version."""
    groups, folders = {}, []
    with contextlib.suppress(OSError, ValueError):  # Only Linux has them.
        for line in (process / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
        for line in (process / "mountinfo").read_text(errors="replace").splitlines():
            mount, _, system = (part.split(" ") for part in line.partition(" - "))
            version, root, top = system[0], mount[3], Path(mount[4])
            if version in groups and (version == "cgroup2" or "memory" in system[-1].split(",")):
                # A container often has its own group mounted as the top.
                group = groups[version]
                below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
                folders += [(top / part, version) for part in (below, *below.parents)]
    return folders


def _slurm_caps() -> Iterator[tuple[int, str]]:
    """Without cgroups, Slurm watches a job and kills it. Its sizes are MiB, and 0 is no cap."""
    node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if cap := node or per_cpu * cpus:
        yield cap * 2**20 - psutil.Process().memory_info().rss, "in this Slurm job"


def _process_caps() -> Iterator[tuple[int, str]]:
    if sys.platform == "linux":  # Elsewhere they are absent, or not enforced.
        import resource

        for kind, use, flag in (
            (resource.RLIMIT_AS, "vms", "v"),
            (resource.RLIMIT_DATA, "data", "d"),
        ):
            cap = resource.getrlimit(kind)[0]
            if cap != resource.RLIM_INFINITY:
                yield cap - getattr(psutil.Process().memory_info(), use), f"under ulimit -{flag}"
