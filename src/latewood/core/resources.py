"""The CPU and memory limits of this process, including those of Linux control groups (cgroups) version 1 and 2.

In a container, these limits are usually lower than the machine's totals.
"""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_cpu_count() -> int:
    """Return the number of usable cores, like `joblib.cpu_count`, whose import would add 50 ms to every command."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([core_count, *_read_cpu_quotas()])


def get_total_memory() -> int:
    """Return the physical memory or the lowest cgroup limit, whichever is lower, in bytes."""
    import psutil

    return min([psutil.virtual_memory().total, *_read_memory_limits().values()])


def get_available_memory() -> int:
    """Return the bytes that can still be allocated. The page cache counts as available, since it can be reclaimed."""
    import psutil

    available_bytes = psutil.virtual_memory().available
    for cgroup, limit_bytes in _read_memory_limits().items():
        usage = _read_tokens(cgroup / "memory.current") or _read_tokens(cgroup / "memory.usage_in_bytes")
        if usage:
            available_bytes = min(available_bytes, limit_bytes - int(usage[0]) + _read_page_cache_bytes(cgroup))
    return max(available_bytes, 0)


def _read_page_cache_bytes(cgroup: Path) -> int:
    tokens = _read_tokens(cgroup / "memory.stat")
    counters = dict(zip(tokens[::2], map(int, tokens[1::2]), strict=True))
    # In version 1, only the "total_" counters include descendant cgroups.
    return sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in ("active_file", "inactive_file"))


@cache
def _read_cpu_quotas() -> list[int]:
    """Return the quota of each cgroup that has one, in cores, rounded up."""
    quotas = []
    for cgroup in _list_cgroup_directories("cpu"):
        tokens = _read_tokens(cgroup / "cpu.max")
        if not tokens:  # Version 1 has one file for the quota and one for the period.
            tokens = _read_tokens(cgroup / "cpu.cfs_quota_us") + _read_tokens(cgroup / "cpu.cfs_period_us")
        if len(tokens) == 2 and tokens[0].isdigit():  # "max" and -1 mean no limit.
            quota, period = map(int, tokens)
            quotas.append(math.ceil(quota / period))
    return quotas


def _read_memory_limits() -> dict[Path, int]:
    """Return the limit in bytes of each cgroup that has one, by its directory."""
    limits = {}
    for cgroup in _list_cgroup_directories("memory"):
        tokens = _read_tokens(cgroup / "memory.max") or _read_tokens(cgroup / "memory.limit_in_bytes")
        if tokens and tokens[0].isdigit():
            limits[cgroup] = int(tokens[0])
    return limits


def _list_cgroup_directories(controller: str) -> list[Path]:
    """List the directories of this process's cgroup for `controller` and of its ancestors, whose limits also apply."""
    directories = []
    for line in _read_text(_CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 lists no controllers.
            cgroup = PurePosixPath(cgroup_name.lstrip("/"))
            directories += [_CGROUP_ROOT / controllers / path for path in (cgroup, *cgroup.parents)]
    return directories


def _read_tokens(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    """Return the content of `path`, or an empty string if it cannot be read."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
