"""What writing and reading a checkpoint share: its keys, blocks and failures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist

VERSION = 1
HEADER = "checkpoint.json"
CHUNK_BYTES = 64 * 2**20

# A key is TABLES + table + "." + ("weight", "step" or a state's name), or MODEL + a name from the
# state dict, or OPTIMIZER + such a name + "." + a state's name. Each column shard of a table has
# per-row state of its own, whose key ends in COLUMNS + "start:stop".
TABLES, MODEL, OPTIMIZER, COLUMNS = "tables.", "model.", "optimizer.", "@"

Only = Literal["weights", "optimizer", None]


@dataclass(frozen=True)
class Block:
    """This rank's `tensor` is the block at `offsets` of the tensor `key`, of shape `size`."""

    key: str
    size: tuple[int, ...]
    offsets: tuple[int, ...]
    tensor: torch.Tensor
    columns: range | None = None  # for per-row state: the columns that it was computed from
    dim: int = 0  # and all the columns of its table

    @classmethod
    def whole(cls, key: str, tensor: torch.Tensor) -> "Block":
        return cls(key, tuple(tensor.shape), (0,) * tensor.dim(), tensor.detach())

    @property
    def saved_key(self) -> str:
        if self.columns is None or len(self.columns) == self.dim:
            return self.key
        return f"{self.key}{COLUMNS}{self.columns.start}:{self.columns.stop}"


def is_first(group: dist.ProcessGroup | None) -> bool:
    return not dist.is_initialized() or dist.get_rank(group) == 0


@contextmanager
def together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Run a block on every rank; if it fails on one, raise on all, so that none is left waiting."""
    error: Exception | None = None
    try:
        yield
    except Exception as raised:
        error = raised
    reports: list[tuple[Callable[[str], Exception], str] | None] = []
    if dist.is_initialized():
        kind = next((k for k in (OSError, ValueError) if isinstance(error, k)), RuntimeError)
        reports = [None] * dist.get_world_size(group)
        dist.all_gather_object(reports, (kind, str(error)) if error else None, group)
    if error:
        raise error
    for rank, report in enumerate(reports):
        if report:
            raise report[0](f"{report[1]} (on rank {rank})")
