import os

import pytest

from sharded_tbe._util.memory import core_limit, format_bytes, ram_limit

PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def write_cgroups(root, membership, limits):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/", {"memory.max": "max"}, PHYSICAL),
        ("0::/job/task", {"job/memory.max": "4096", "job/task/memory.max": "8192"}, 4096),
        ("0::/job", {"other/memory.max": "4096"}, PHYSICAL),
        ("3:cpu,memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}, 4096),
        ("3:memory:/job", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, PHYSICAL),
    ],
)
def test_the_lowest_limit_above_the_process_counts(tmp_path, membership, limits, expected):
    write_cgroups(tmp_path, membership, limits)
    assert ram_limit(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/job", {"cpu.max": "250000 100000", "job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, membership, limits, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    write_cgroups(tmp_path, membership, limits)
    assert core_limit(tmp_path) == expected


def test_without_control_groups_the_limit_is_physical_memory(tmp_path):
    assert ram_limit(tmp_path) == PHYSICAL


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (999, "999 B"), (1536, "1.5 KiB"), (80 * 2**30, "80 GiB"), (2**51, "2050 TiB")],
)
def test_sizes_have_three_digits_and_no_exponent(count, text):
    assert format_bytes(count) == text
