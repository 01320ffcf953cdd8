"""How much host memory this process may still take, within the limits of its machine, container or batch job."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# For each controller: the files with its limits, the file with its usage, and the prefix of its statistics' names.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),  # version 2
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),  # version 1
}


def free_host_bytes() -> int:
    """Return the bytes that this process can allocate before it meets any limit. Cached files count as free."""
    free = [psutil.virtual_memory().available, *_free_in_cgroups()]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        free.append(address_space - psutil.Process().memory_info().vms)
    return min(free)


def bytes_below_peak() -> int:
    """Return how much more resident memory this process has held at its peak than it holds now."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(peak - psutil.Process().memory_info().rss, 0)


def _free_in_cgroups() -> Iterator[int]:
    """Yield the bytes that are left under each memory limit of this process's cgroup and its ancestors."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limits, usage, prefix = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for folder in (CGROUPS / controller / each for each in (group, *group.parents)):
            for limit in limits:
                with suppress(OSError, ValueError):  # the folder is outside this container, or the limit is "max"
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    yield left + _cached_bytes(folder, prefix)


def _cached_bytes(cgroup: Path, prefix: str) -> int:
    """Return the bytes of cached files that a cgroup is charged for. The kernel drops them before it kills."""
    statistics = {}
    with suppress(OSError):  # some sandboxes give a limit and no statistics
        statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
