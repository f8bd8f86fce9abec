"""The machines to plan for, and the constants of the time model."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, model_validator

from planners.spec import Spec

MAX_RANKS = 4096


class Costs(Spec):
    """Constants of the time model, as `sharded-tbe bench calibrate` prints them.

    The defaults are those of an H100 80GB HBM3.
    """

    module_ms: float = Field(default=0.85, gt=0)
    """CPU time to issue one module's step."""
    id_ns: float = Field(default=0.18, gt=0)
    """Checking, sorting and following one id, whatever its row's size."""
    gather_gb_s: float = Field(default=8000, gt=0)
    """Reading a row, or its gradient, for each id."""
    hbm_gb_s: float = Field(default=2800, gt=0)
    """Updating distinct rows, writing the output and reading its gradient."""
    cache_ms: float = Field(default=0.35, gt=0)
    """CPU time to issue one cache's step."""
    cached_id_ns: float = Field(default=0.2, gt=0)
    """Finding one id in the cache."""
    slot_ns: float = Field(default=0.02, gt=0)
    """Scanning one slot for victims."""
    host_gb_s: float = Field(default=62, gt=0)
    """Bytes read from host memory and written to it, added up."""
    host_page_ns: float = Field(default=33, gt=0)
    """Translating the address of one page of host memory."""
    host_page_kb: float = Field(default=65.536, gt=0)
    """The span of host memory in which rows that move together share a translation."""
    host_reach_gb: float = Field(default=6.5, gt=0)
    """Host memory whose translations the device keeps, so that they cost nothing."""
    overlap: float = Field(default=0.95, ge=0, le=1)
    """Of issuing, lookups and transfers, the share of the shorter two that the longest hides."""
    intra_host_gb_s: float = Field(default=200, gt=0)
    """All-to-all bandwidth of a rank within its host. Assumed, not measured."""
    inter_host_gb_s: float = Field(default=25, gt=0)
    """All-to-all bandwidth of a rank to other hosts. Assumed, not measured."""


CPU_COSTS = Costs(
    module_ms=0.3,
    id_ns=50,
    gather_gb_s=10,
    hbm_gb_s=3,
    cache_ms=0.5,
    cached_id_ns=20,
    slot_ns=5,
    host_gb_s=2,
    host_page_ns=100,
    host_page_kb=4,
    host_reach_gb=0.01,
    overlap=0,
    intra_host_gb_s=1,
    inter_host_gb_s=1,
)


class Hardware(Spec):
    """Equal ranks on equal hosts. On CPU, `hbm` is RAM and `host` is disk."""

    hbm: ByteSize
    """Device memory that each rank may use."""
    host: ByteSize
    """Host memory that the ranks of one host may use together."""
    ranks: int = Field(default=1, ge=1, le=MAX_RANKS)
    ranks_per_host: int | None = Field(default=None, ge=1)
    """Unset: all ranks are on one host."""
    device: Literal["cuda", "cpu"] = "cuda"
    costs: Costs = Costs()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranks % self.local:
            raise ValueError(
                f"ranks ({self.ranks}) must be a multiple of ranks_per_host ({self.local})"
            )
        return self

    @property
    def local(self) -> int:
        return min(self.ranks, self.ranks_per_host or self.ranks)

    @classmethod
    def detect(cls, host_dir: str | Path | None = None, **stated: Any) -> Self:
        """This machine, or the torchrun job that it is part of, with `stated` fields replaced.

        The budgets are 90% of the GPU's memory and 80% of RAM. On CPU they are a rank's share of
        half the RAM, and 80% of the free disk under `host_dir`.
        """
        import torch

        fields = {key: value for key, value in stated.items() if value is not None}
        cuda = torch.cuda.is_available()
        ranks = fields.setdefault("ranks", int(os.environ.get("WORLD_SIZE", 1)))
        local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        local = fields.setdefault("ranks_per_host", local)
        if fields.setdefault("device", "cuda" if cuda else "cpu") == "cpu":
            folder = Path(host_dir or tempfile.gettempdir()).absolute()
            disk = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists()))
            found = {"hbm": _ram() // 2 // max(1, local), "host": disk.free * 4 // 5}
            return cls.model_validate({**found, "costs": CPU_COSTS, **fields})
        if "hbm" not in fields:
            if not cuda:
                raise ValueError("there is no GPU here to measure: state `hbm`, such as 72GiB")
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            fields["hbm"] = gpu.total_memory * 9 // 10
        return cls.model_validate({"host": _ram() * 4 // 5, **fields})


def _ram() -> int:
    """Physical memory, or the container's limit if that is lower."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdigit() else total
