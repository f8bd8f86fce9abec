"""Save a checkpoint through `torch.distributed.checkpoint`, a chunk of rows at a time."""

import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from sharded_tbe._util.checks import check_choice
from sharded_tbe.checkpoint import format
from sharded_tbe.checkpoint.contents import Contents
from sharded_tbe.checkpoint.format import Block, Only, is_first, together


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    only: Only = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write weights, optimizer state and step to the new folder `path`. Call it on every rank.

    The fused optimizers are found in `model`; `optimizer` is the one for the other parameters.
    `extra` is any JSON data, taken from the first rank. `only` saves just the `"weights"` or
    just the `"optimizer"` state. The folder appears whole or not at all.
    """
    folder = Path(path).absolute()
    partial = folder.with_name(f".{folder.name}.partial")
    with together(process_group):
        check_choice("only", only, Only)
        contents = Contents(model)
        contents.check_windows_closed()
        blocks = [] if only == "optimizer" else list(contents.weights())
        numbers: dict[str, Any] = {}
        if only != "weights":
            blocks += _optimizer_blocks(contents, optimizer, numbers)
        dense = {"optimizer": optimizer is not None and only != "weights", "numbers": numbers}
        try:
            header = json.dumps({"version": format.VERSION, "extra": extra} | dense)
        except TypeError as error:
            raise ValueError(f"a checkpoint's extra must be JSON data: {error}") from None
        if is_first(process_group):
            if folder.exists() and any(folder.iterdir()):
                raise FileExistsError(f"cannot save a checkpoint to {folder}: it is not empty")
            shutil.rmtree(partial, ignore_errors=True)  # left by a save that was killed
            partial.mkdir(parents=True)
    try:
        _write(partial, blocks, process_group)
        with together(process_group):
            if is_first(process_group):
                (partial / format.HEADER).write_text(header, encoding="utf-8")
                _sync(partial / format.HEADER, partial)
                partial.rename(folder)
                _sync(folder.parent)
    except OSError as error:
        raise OSError(f"cannot save a checkpoint to {folder}: {error}") from error
    finally:
        if is_first(process_group):
            shutil.rmtree(partial, ignore_errors=True)


def _optimizer_blocks(
    contents: Contents, optimizer: Any, numbers: dict[str, Any]
) -> Iterator[Block]:
    """All optimizer state. What is not a tensor goes into `numbers`."""
    yield from contents.fused_state()
    for key, shard in contents.shards:
        if shard.step is not None:
            yield Block.whole(f"{key}.step", torch.tensor(shard.step))
    for key, parameter, owner in contents.dense_state(optimizer):
        for name, value in owner.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor):
                yield contents.dense_block(key, name, value)
            else:
                numbers[f"{key}.{name}"] = value


def _write(folder: Path, blocks: Iterable[Block], group: dist.ProcessGroup | None) -> None:
    # One thread that copies nothing ahead writes each chunk before it asks for the next.
    writer = dcp.FileSystemWriter(folder, thread_count=1, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save({}, storage_writer=writer, planner=_ChunkPlanner(blocks), process_group=group)
    except dcp.CheckpointException as failed:
        cause = next(iter(failed.failures.values()))[0]
        if not isinstance(cause, Exception):
            raise cause from None
        # torch.save reports a failed write as a RuntimeError that does not say why.
        hint = "" if isinstance(cause, OSError) else "writing failed (is the disk full?): "
        raise OSError(f"{hint}{cause}") from failed


class _ChunkPlanner(dcp.DefaultSavePlanner):
    """Writes blocks in chunks of rows, all through one buffer in host memory."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._chunks = {
            MetadataIndex(chunk.saved_key, chunk.offsets): chunk
            for block in blocks
            for chunk in _chunks(block)
        }
        largest = max((chunk.tensor.nbytes for chunk in self._chunks.values()), default=0)
        self._buffer = bytearray(largest)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, chunk in self._chunks.items():
            place = ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.tensor.shape)
            data = TensorWriteData(
                place, TensorProperties(chunk.tensor.dtype), torch.Size(chunk.size)
            )
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        # The writer would clone a view, and it keeps the last chunk of every key.
        source = self._chunks[write_item.index].tensor
        if source.numel() == 0:
            return torch.empty(source.shape, dtype=source.dtype, device="cpu")
        staged = torch.frombuffer(self._buffer, dtype=source.dtype, count=source.numel())
        return staged.view(source.shape).copy_(source)


def _chunks(block: Block) -> Iterator[Block]:
    tensor = block.tensor
    if tensor.is_meta:
        raise ValueError(f"cannot save {block.key}: it is on the meta device")
    if tensor.numel() == 0 and 0 not in block.size:
        return  # an empty shard would share its offsets with a real one
    if tensor.nbytes <= format.CHUNK_BYTES:
        yield block
        return
    rows = max(1, format.CHUNK_BYTES // tensor[0].nbytes)
    for start in range(0, len(tensor), rows):
        offsets = (block.offsets[0] + start, *block.offsets[1:])
        yield dataclasses.replace(block, offsets=offsets, tensor=tensor[start : start + rows])


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
