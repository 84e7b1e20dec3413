"""Tests of CPU and memory limits, read from a mock cgroup file system."""

import os

import psutil
import pytest

from latewood.core import resources

MB = 2**20

# File contents by path. "self" stands for /proc/self/cgroup. Both versions allow 2 cores (1.5 is rounded up) and
# 100 MB, of which 70 MB are in use and 20 MB of those are reclaimable page cache.
CGROUP_V2 = {
    "self": "0::/pod/job\n",
    "pod/cpu.max": "150000 100000",
    "pod/memory.max": 100 * MB,
    "pod/memory.current": 70 * MB,
    "pod/memory.stat": f"anon {50 * MB}\nactive_file {5 * MB}\ninactive_file {15 * MB}",
    "pod/job/cpu.max": "max 100000",
    "pod/job/memory.max": "max",
}
CGROUP_V1 = {  # Inside a container, the cgroup's directory is mounted as the root.
    "self": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/\n",
    "cpu,cpuacct/cpu.cfs_quota_us": 200000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 100 * MB,
    "memory/memory.usage_in_bytes": 70 * MB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MB}",
}
CGROUP_UNLIMITED = CGROUP_V1 | {"cpu,cpuacct/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}


@pytest.fixture
def mock_cgroup(tmp_path, monkeypatch):
    """Mock a machine with 64 cores, and yield a function that writes its cgroup files."""

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "self")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process_id: range(64), raising=False)
    resources._read_cpu_quotas.cache_clear()
    yield write_files
    resources._read_cpu_quotas.cache_clear()


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2])
def test_resources_follow_cgroup_limits(mock_cgroup, files):
    mock_cgroup(files)
    assert resources.get_cpu_count() == 2
    assert resources.get_total_memory() == 100 * MB
    assert resources.get_available_memory() == 50 * MB


@pytest.mark.parametrize("files", [{}, CGROUP_UNLIMITED])
def test_resources_without_limits_match_machine(mock_cgroup, files):
    mock_cgroup(files)
    assert resources.get_cpu_count() == 64
    assert resources.get_total_memory() == psutil.virtual_memory().total
    assert 0 < resources.get_available_memory() <= resources.get_total_memory()
