"""Free host memory under the limits of containers and batch jobs, whose cgroup files the tests lay out."""

import resource

import psutil
import pytest

from rlhf.runtime import host_memory

MIB = 2**20
UNLIMITED_V1 = 2**63 - 4096


def version_2(limit, used, cached=0, high="max"):
    stat = f"anon 1\nfile {3 * cached}\nshmem {cached}\nactive_file {cached}\ninactive_file {cached}\n"
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


def version_1(limit, used, cached=0):
    stat = f"inactive_file 0\ntotal_active_file {cached}\ntotal_inactive_file {cached}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.mark.parametrize(
    ("memberships", "cgroups", "free"),
    [
        ("0::/", {"": version_2(100 * MIB, 90 * MIB, cached=10 * MIB)}, 30),
        ("0::/", {"": version_2(100 * MIB, 40 * MIB, high=50 * MIB)}, 10),
        ("0::/job/task", {"job": version_2(100 * MIB, 80 * MIB), "job/task": version_2("max", 5 * MIB)}, 20),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/", {"memory": version_1(100 * MIB, 70 * MIB, cached=5 * MIB)}, 40),
        ("4:memory:/job", {"memory": version_1(UNLIMITED_V1, 0), "memory/job": version_1(60 * MIB, 10 * MIB)}, 50),
        ("4:memory:/", {"memory": {"memory.limit_in_bytes": 9 * MIB, "memory.usage_in_bytes": MIB}}, 8),
    ],
    ids=["container", "throttled", "batch-job", "container-v1", "batch-job-v1", "no-statistics"],
)
def test_the_tightest_cgroup_decides(tmp_path, monkeypatch, memberships, cgroups, free):
    for folder, files in cgroups.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n".replace("\n\n", "\n"))
    (tmp_path / "memberships").write_text(memberships + "\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    assert host_memory.free_host_bytes() == free * MIB


def test_a_limit_on_the_address_space_counts():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * MIB, limits[1]))
    try:
        free = host_memory.free_host_bytes()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert 100 * MIB < free < 300 * MIB < host_memory.free_host_bytes() <= psutil.virtual_memory().total
