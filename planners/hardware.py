"""The machines to plan for, and the constants of the time model."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator

from planners.spec import Precision, Spec, validated
from sharded_tbe._util.documents import Size
from sharded_tbe._util.launchers import launched_ranks, launched_ranks_per_host
from sharded_tbe._util.memory import ram_limit
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import PAGE_BYTES

MAX_RANKS = 4096
# A budget that no plan reaches.
UNLIMITED_BYTES = 2**62

# The percentage of each resource that a detected budget takes.
_GPU_PERCENT = 90
_HOST_RAM_PERCENT = 80
_CPU_RAM_PERCENT = 50
_DISK_PERCENT = 80


class Costs(Spec):
    """Constants of the time model, as `sharded-tbe bench calibrate` prints them.

    The defaults are those of an H100 80GB HBM3.
    """

    module_ms: float = Field(default=0.32, gt=0)
    """CPU time to issue one module's step."""
    id_ns: float = Field(default=0.0801, gt=0)
    """Checking, sorting and following one id, whatever its row's size."""
    gather_gb_s: float = Field(default=13200, gt=0)
    """Reading a row, or its gradient, for each id."""
    hbm_gb_s: float = Field(default=2940, gt=0)
    """Updating distinct rows, writing the output and reading its gradient."""
    cache_ms: float = Field(default=0.0713, gt=0)
    """CPU time to issue one cache's step."""
    sweep_ms: float = Field(default=0.213, gt=0)
    """CPU time to issue one sweep of host memory, which several steps may share."""
    cached_id_ns: float = Field(default=0.0556, gt=0)
    """Finding one id in the cache."""
    slot_ns: float = Field(default=0.00818, gt=0)
    """Scanning one slot for victims."""
    host_gb_s: float = Field(default=68.5, gt=0)
    """Bytes read from host memory and written to it, added up."""
    host_page_ns: float = Field(default=29.6, gt=0)
    """Translating the address of one page of host memory."""
    host_page_kb: float = Field(default=PAGE_BYTES / 1e3, gt=0)
    """The span of host memory in which rows that move together share a translation."""
    host_reach_gb: float = Field(default=2.78, gt=0)
    """Host memory whose translations the device keeps, so that they cost nothing."""
    overlap: float = Field(default=0.95, ge=0, le=1)
    """Of issuing, lookups and transfers, how much of the rest the longest can hide."""
    launch_share: float = Field(default=0.127, ge=0, le=1)
    """The device's time to start a step's kernels, as a share of the CPU's to issue them."""
    contention: float = Field(default=0.288, ge=0, le=1)
    """The share of the lookups' time by which they hold up the transfers beside them."""
    keymap_ms: float = Field(default=0.24, gt=0)
    """CPU time to issue the step of one module's key map."""
    keymap_id_ns: float = Field(default=0.0719, gt=0)
    """Finding one id of a dynamic table in the key map, and scoring it."""
    intra_host_gb_s: float = Field(default=200, gt=0)
    """All-to-all bandwidth of a rank within its host. The default is assumed, not measured."""
    inter_host_gb_s: float = Field(default=25, gt=0)
    """All-to-all bandwidth of a rank to other hosts. The default is assumed, not measured."""
    float32_tflop_s: float = Field(default=42.3, gt=0)
    """The speed at which a dense model trains in `float32`."""
    tf32_tflop_s: float = Field(default=140, gt=0)
    """The same in `tf32`."""
    bfloat16_tflop_s: float = Field(default=171, gt=0)
    """The same in `bfloat16`."""

    def tflop_s(self, precision: Precision) -> float:
        return float(getattr(self, f"{precision}_tflop_s"))


CPU_COSTS = Costs(
    module_ms=0.3,
    id_ns=50,
    gather_gb_s=10,
    hbm_gb_s=3,
    cache_ms=0.2,
    sweep_ms=0.3,
    cached_id_ns=20,
    slot_ns=5,
    host_gb_s=2,
    host_page_ns=100,
    host_page_kb=4,
    host_reach_gb=0.01,
    overlap=0,
    keymap_ms=0.5,
    keymap_id_ns=20,
    intra_host_gb_s=1,
    inter_host_gb_s=1,
    float32_tflop_s=0.05,
    tf32_tflop_s=0.05,
    bfloat16_tflop_s=0.05,
)


class Hardware(Spec):
    """Equal ranks on equal hosts. On CPU, `hbm` is RAM and `host` is disk."""

    hbm: Size
    """Device memory that each rank may use."""
    host: Size
    """Host memory that the ranks of one host may use together."""
    ranks: int = Field(default=1, ge=1, le=MAX_RANKS)
    ranks_per_host: int | None = Field(default=None, ge=1)
    """Unset: all ranks are on one host."""
    device: Literal["cuda", "cpu"] = "cuda"
    costs: Costs = Costs()
    detected: tuple[Literal["hbm", "host"], ...] = ()
    """The budgets that `detect` took from the machine that it ran on, which a report points out."""

    @model_validator(mode="after")
    def _check_hosts_are_equal(self) -> Self:
        if self.ranks % self.local:
            raise ValueError(
                f"ranks ({self.ranks}) must be a multiple of ranks_per_host ({self.local})"
            )
        return self

    @property
    def local(self) -> int:
        """The number of ranks on each host."""
        return min(self.ranks, self.ranks_per_host or self.ranks)

    @property
    def hosts(self) -> int:
        return self.ranks // self.local

    @property
    def default_costs(self) -> Costs:
        """The constants of this kind of device, where none are stated."""
        return CPU_COSTS if self.device == "cpu" else Costs()

    @property
    def link_ns(self) -> tuple[float, float]:
        """The nanoseconds to send a byte to each other rank of this host, and of other hosts."""
        near = (self.local - 1) / self.costs.intra_host_gb_s
        return near, (self.ranks - self.local) / self.costs.inter_host_gb_s

    @property
    def all_reduce_ns(self) -> float:
        """The nanoseconds to average a byte, which is sent twice: to be summed, and handed out."""
        near, far = self.link_ns
        return 2 * (near + far / self.local) / self.ranks

    @classmethod
    def detect(cls, host_dir: str | Path | None = None, **stated: Any) -> Self:
        """This machine, or the job that it is part of, with `stated` fields replaced.

        The budgets are 90% of the GPU's memory and 80% of RAM. On CPU they are a rank's share of
        half the RAM, and 80% of the free disk under `host_dir`. Constants that `costs` leaves out
        are those of the device.
        """
        complaint = "cannot plan for this hardware"
        fields = {key: value for key, value in stated.items() if value is not None}
        fields.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
        fields.setdefault("ranks", launched_ranks())
        # The budgets depend on the other fields, so those are checked first.
        given = validated(cls, {"hbm": 0, "host": 0, **fields}, complaint)
        ranks_per_host = given.ranks_per_host or launched_ranks_per_host(given.ranks)

        stated_costs = given.costs.model_dump(exclude_unset=True)
        fields["costs"] = given.default_costs.model_copy(update=stated_costs)
        fields["detected"] = [budget for budget in ("hbm", "host") if budget not in fields]

        detected: dict[str, Any] = {"ranks_per_host": ranks_per_host}
        if given.device == "cpu":
            detected["hbm"] = ram_limit() * _CPU_RAM_PERCENT // 100 // ranks_per_host
            detected["host"] = _free_disk_bytes(host_dir) * _DISK_PERCENT // 100
        else:
            detected["host"] = ram_limit() * _HOST_RAM_PERCENT // 100
            if "hbm" not in fields:
                detected["hbm"] = _gpu_bytes() * _GPU_PERCENT // 100
        return validated(cls, detected | fields, complaint)


def _gpu_bytes() -> int:
    if not torch.cuda.is_available():
        raise InvalidValueError("there is no GPU here to measure: state `hbm`, such as 72GiB")
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def _free_disk_bytes(host_dir: str | Path | None) -> int:
    """The free space on the disk that holds `host_dir`, or will once it has been created."""
    folder = Path(host_dir or tempfile.gettempdir()).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free
