"""Read a checkpoint piece by piece, without a model."""

import os
from pathlib import Path
from typing import Any

import torch

from sharded_tbe.checkpoint.archive import Archive
from sharded_tbe.checkpoint.dense import saved_dense_keys
from sharded_tbe.checkpoint.format import MODEL, TABLES, TensorBlock
from sharded_tbe.checkpoint.schedules import read_extra


class Reader:
    """A checkpoint on disk, for reading without a model or a process group.

    The index that `torch.distributed.checkpoint` writes is a pickle, so open only checkpoints
    that you trust.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._archive = Archive(Path(path))
        self.extra: Any = read_extra(self._archive)

    @property
    def tables(self) -> dict[str, torch.Tensor]:
        """Each table's name, and a meta tensor of its shape and dtype."""
        archive = self._archive
        return {name: archive.empty(key, "meta") for name, key in archive.weight_keys.items()}

    def rows(self, table: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """The weights `[start:stop]` of a table, on the CPU."""
        archive, key = self._archive, f"{TABLES}{table}.weight"
        if key not in archive.tensors:
            raise archive.lacks(f"table {table!r}")
        whole = archive.empty(key, "meta")
        rows = torch.empty_like(whole[start:stop], device="cpu")
        first = range(len(whole))[start:stop].start
        archive.fill(archive.plan([TensorBlock(key, tuple(whole.shape), (first, 0), rows)]))
        return rows

    def dense(self) -> dict[str, Any]:
        """The model's state dict without its tables, on the CPU."""
        state = self._archive.read_whole(saved_dense_keys(self._archive).values())
        return {key.removeprefix(MODEL): value for key, value in state.items()}
