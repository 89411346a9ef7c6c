import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import graphon_mv as gmv
from graphon_mv import checks, memory

GB = 10**9
NO_CAP = 2**63 - 4096


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    """Writes the files of a machine that has 50 of its 64 GB free."""
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    machine = SimpleNamespace(total=64 * GB, available=50 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    for name in "MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE":
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("TOP", str(tmp_path)))

    return write


def test_without_caps_the_machine_decides():
    assert memory.available_memory() == (50 * GB, "on this machine")


def test_a_container_with_cgroups_v2_where_cached_files_give_way(system):
    system(
        {
            "cgroup": "0::/",
            "mountinfo": "1 0 0:1 / / rw - overlay overlay rw\n"
            "2 1 0:2 / TOP/v2 ro shared:9 - cgroup2 cgroup rw,nsdelegate",
            "v2/memory.max": GB,
            "v2/memory.current": 900_000_000,
            "v2/memory.stat": "anon 200000000\nactive_file 100000000\ninactive_file 600000000",
        }
    )
    checks.require_memory(0.79 * GB, "n=9", "Lower it.")
    message = r"n=9 needs 4\.0 GB, but 0\.8 GB is available in this container or job\. Lower it\."
    with pytest.raises(MemoryError, match=message):
        checks.require_memory(4 * GB, "n=9", "Lower it.")
    system({"v2/memory.max": "max"})
    checks.require_memory(4 * GB, "n=9", "Lower it.")


@pytest.mark.parametrize(("root", "job"), [("/", "v1/slurm/job"), ("/slurm/job", "v1")])
def test_a_job_with_cgroups_v1_is_capped_above_its_own_group(system, root, job):
    system(
        {
            "cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/",
            "mountinfo": "2 1 0:2 / TOP/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"3 1 0:3 {root} TOP/v1 rw - cgroup cgroup rw,memory\n"
            "4 1 0:4 / TOP/unified rw - cgroup2 cgroup2 rw",
            f"{job}/step/memory.limit_in_bytes": NO_CAP,
            f"{job}/memory.limit_in_bytes": 3 * GB,
            f"{job}/memory.usage_in_bytes": 2 * GB,
            f"{job}/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
        }
    )
    assert memory.available_memory() == (2 * GB, "in this container or job")


def test_a_cap_counts_even_if_the_use_is_not_shown(system):
    mount = "2 1 0:2 / TOP/v2 ro - cgroup2 cgroup rw"
    system({"cgroup": "0::/", "mountinfo": mount, "v2/memory.max": 30 * GB})
    left = 30 * GB - psutil.Process().memory_info().rss
    assert memory.available_memory()[0] == pytest.approx(left, abs=1e7)


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"MEM_PER_NODE": "30000"}, 30_000),
        ({"MEM_PER_CPU": "5000", "CPUS_ON_NODE": "4"}, 20_000),
        ({"MEM_PER_NODE": "0"}, None),
        ({"MEM_PER_NODE": "all", "MEM_PER_CPU": "5000"}, None),
    ],
)
def test_a_slurm_job_without_cgroups(monkeypatch, variables, mebibytes):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    left = mebibytes * 2**20 - psutil.Process().memory_info().rss if mebibytes else 50 * GB
    assert memory.available_memory()[0] == pytest.approx(left, abs=1e7)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("name", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_under_an_rlimit_the_guard_agrees_with_the_system(name, use):
    resource, pnsgd = pytest.importorskip("resource"), gmv.pnsgd
    problem = gmv.Problem(gmv.edge(), 0.5, sigma=0.1, box=(0, 1))
    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), use) + GB, before[1]))
    try:
        left = memory.available_memory()[0]
        np.empty(left - 10**8, dtype=np.uint8)
        with pytest.raises(MemoryError, match="Unable to allocate"):
            np.empty(left + 10**8, dtype=np.uint8)
        with pytest.raises(MemoryError, match="available under ulimit"):
            pnsgd(problem, 1, n=10_000, step=0.5)
    finally:
        resource.setrlimit(kind, before)


def test_small_requests_ask_the_system_nothing(monkeypatch):
    monkeypatch.setattr(checks, "available_memory", lambda: (0, "here"))
    checks.require_memory(10**6, "n=9", "Lower it.")
    with pytest.raises(MemoryError):
        checks.require_memory(10**8, "n=9", "Lower it.")
