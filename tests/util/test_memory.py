import os

import pytest

from sharded_tbe._util.memory import format_bytes, ram_limit

PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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
    contents = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert ram_limit(tmp_path) == expected


def test_without_control_groups_the_limit_is_physical_memory(tmp_path):
    assert ram_limit(tmp_path) == PHYSICAL


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (999, "999 B"), (1536, "1.5 KiB"), (80 * 2**30, "80 GiB"), (2**51, "2050 TiB")],
)
def test_sizes_have_three_digits_and_no_exponent(count, text):
    assert format_bytes(count) == text
