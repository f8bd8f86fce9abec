"""How much RAM this process may use, and how to write a size."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

# The folder of a cgroup hierarchy and the file of its limit: for version 2, and for version 1.
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def ram_limit(root: Path = Path("/")) -> int:
    """Physical memory, or the limit of this process's container or batch job if that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The limits of this process's control group, and of every group above it."""
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        for controller in _LIMIT_FILES.keys() & controllers.split(","):
            hierarchy, name = _LIMIT_FILES[controller]
            innermost = Path(group.lstrip("/"))
            for folder in (innermost, *innermost.parents):
                file = root / "sys/fs/cgroup" / hierarchy / folder / name
                if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                    yield int(text)


def format_bytes(count: float) -> str:
    """`count` in binary units, spelt so that a budget can be set to it."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 999.5 or unit == "TiB":
            break
        count /= 1024
    return f"{float(f'{count:.3g}'):.12g} {unit}"
