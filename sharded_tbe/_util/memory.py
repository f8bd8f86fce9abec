"""How much RAM and how many cores this process may use, and how to write a size."""

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path


def ram_limit(root: Path = Path("/")) -> int:
    """Physical memory, or the limit of this process's container or batch job if that is lower."""
    texts = (
        _read(folder / name)
        for folder in _cgroups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    limits = [int(text) for text in texts if text.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *limits])


def core_limit(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its container's quota if that is lower."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroups(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controller.
        if not controllers or controller in controllers.split(","):
            hierarchy = root / "sys/fs/cgroup" / (controller if controllers else "")
            innermost = Path(group.lstrip("/"))
            yield from (hierarchy / folder for folder in (innermost, *innermost.parents))


def _read(file: Path) -> str:
    return file.read_text().strip() if os.access(file, os.R_OK) else ""


def format_bytes(count: float) -> str:
    """`count` in binary units, spelt so that a budget can be set to it."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 999.5 or unit == "TiB":
            break
        count /= 1024
    return f"{float(f'{count:.3g}'):.12g} {unit}"
