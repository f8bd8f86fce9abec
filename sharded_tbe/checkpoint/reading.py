"""Read a checkpoint, into a model or piece by piece, a chunk of rows at a time."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from sharded_tbe._util.checks import check_choice
from sharded_tbe.checkpoint.contents import Contents
from sharded_tbe.checkpoint.format import (
    COLUMNS,
    HEADER,
    MODEL,
    TABLES,
    VERSION,
    Block,
    Only,
    together,
)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    only: Only = None,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Load a checkpoint in place, and return its `extra`. Call it on every rank.

    `only` loads just the `"weights"` or just the `"optimizer"` state. Nothing is changed unless
    the files are whole and hold all that is asked for. They must be trusted: see `Reader`.
    """
    with together(process_group):
        check_choice("only", only, Only)
        reader, contents = Reader(path), Contents(model)
        blocks = [] if only == "optimizer" else list(contents.weights())
        finish: list[Callable[[], object]] = []
        if only != "weights":
            blocks += _optimizer_blocks(reader, contents, optimizer, finish)
        reads = reader._plan(blocks)
    with together(process_group):
        contents.prepare_writes()
        reader._read(reads)
        for action in finish:
            action()
    return reader.extra


def _optimizer_blocks(
    reader: "Reader", contents: Contents, optimizer: Any, finish: list[Callable[[], object]]
) -> Iterator[Block]:
    """Where optimizer state goes. What must be assigned, not copied, is added to `finish`."""
    yield from contents.fused_state()
    for key, shard in contents.shards:
        # A data-parallel table under torch's SGD has no step.
        if shard.set_step and f"{key}.step" in reader._saved:
            step = torch.tensor(0)
            yield Block.whole(f"{key}.step", step)
            finish.append(partial(lambda set_step, n: set_step(int(n)), shard.set_step, step))

    tables = {key for key, _ in contents.shards}
    saved: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in (reader._numbers | reader._saved).items():
        owner_key, _, name = key.rpartition(".")
        if not (owner_key in tables and name == "weight"):
            saved[owner_key][name.partition(COLUMNS)[0]] = value
    owners = {}
    for key, parameter, owner in contents.dense_state(optimizer):
        owners[id(owner)] = owner
        # torch's optimizers create their state at the first step, so it may not exist yet.
        state, current = {}, owner.state.get(parameter, {})
        for name, value in saved[key].items():
            if not isinstance(value, dcp.TensorStorageMetadata):
                state[name] = value
                continue
            state[name] = current.get(name)
            if not isinstance(state[name], torch.Tensor):
                state[name] = _new_state(name, value, parameter, owner)
            yield contents.dense_block(key, name, state[name])
        if not state and not reader._has_optimizer:
            raise ValueError(f"checkpoint {reader._path} was saved without the optimizer of {key}")
        if state and (missing := current.keys() - state.keys()):
            raise ValueError(f"checkpoint {reader._path} has no {key}.{min(missing)}")
        if state:
            finish.append(partial(owner.state.__setitem__, parameter, state))
        elif current:
            finish.append(partial(owner.state.pop, parameter))
    finish += [
        o.post_load_state_dict for o in owners.values() if hasattr(o, "post_load_state_dict")
    ]


def _new_state(name: str, saved: Any, parameter: torch.Tensor, optimizer: Any) -> torch.Tensor:
    if name == "step":
        on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        return torch.zeros((), device=parameter.device if on_device else "cpu")
    shape = parameter.shape if len(saved.size) == parameter.dim() == 2 else saved.size
    return torch.zeros(shape, dtype=saved.properties.dtype, device=parameter.device)


@dataclasses.dataclass(frozen=True)
class _Read:
    """Fill `target` from a part of one saved chunk, or add `share` of that part to it."""

    item: ReadItem
    target: torch.Tensor
    share: float


class Reader:
    """A checkpoint on disk, for reading without a model or a process group.

    The index that `torch.distributed.checkpoint` writes is a pickle, so open only checkpoints
    that you trust.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        if not (self._path / HEADER).is_file():
            raise FileNotFoundError(f"no checkpoint at {self._path}: there is no {HEADER} in it")
        try:
            header = json.loads((self._path / HEADER).read_bytes())
            version = header["version"]
            if version == VERSION:
                self.extra: Any = header["extra"]
                self._numbers: dict[str, Any] = dict(header["numbers"])
                self._has_optimizer = header["optimizer"]
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{HEADER} cannot be read ({error!r})") from None
        if version != VERSION:
            raise ValueError(
                f"checkpoint {self._path} has format version {version!r}, but this release of "
                f"sharded-tbe reads version {VERSION}"
            )
        self._storage = dcp.FileSystemReader(self._path)
        try:
            metadata = self._storage.read_metadata()
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise self._damaged(f".metadata cannot be read ({error})") from error
        self._storage.set_up_storage_reader(metadata, False)
        self._saved: dict[str, Any] = dict(metadata.state_dict_metadata)
        self._column_shards: dict[str, list[tuple[str, range]]] = defaultdict(list)
        for key in self._saved:
            table, _, name = key.rpartition(".")
            name, _, columns = name.partition(COLUMNS)
            if columns and key.startswith(TABLES):
                span = range(*map(int, columns.split(":")))
                self._column_shards[f"{table}.{name}"].append((key, span))
        ends: dict[str, int] = defaultdict(int)
        for part in metadata.storage_data.values():
            ends[part.relative_path] = max(ends[part.relative_path], part.offset + part.length)
        for name, end in ends.items():
            file = self._path / name
            if (size := file.stat().st_size if file.exists() else 0) < end:
                raise self._damaged(f"{name} has {size:,} of its {end:,} bytes")

    @property
    def tables(self) -> dict[str, torch.Tensor]:
        """Each table's name, and a meta tensor of its shape and dtype."""
        return {
            key.removeprefix(TABLES).removesuffix(".weight"): self._empty(key, "meta")
            for key in self._saved
            if key.startswith(TABLES) and key.endswith(".weight")
        }

    def rows(self, table: str, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """The weights `[start:stop]` of a table, on the CPU."""
        key = f"{TABLES}{table}.weight"
        if key not in self._saved:
            raise ValueError(f"checkpoint {self._path} has no table {table!r}")
        whole = self._empty(key, "meta")
        rows = torch.empty_like(whole[start:stop], device="cpu")
        first = range(len(whole))[start:stop].start
        self._read(self._plan([Block(key, tuple(whole.shape), (first, 0), rows)]))
        return rows

    def dense(self) -> dict[str, torch.Tensor]:
        """The model's state dict without its tables, on the CPU."""
        state = {key: self._empty(key, "cpu") for key in self._saved if key.startswith(MODEL)}
        self._read(self._plan(Block.whole(key, tensor) for key, tensor in state.items()))
        return {key.removeprefix(MODEL): tensor for key, tensor in state.items()}

    def _empty(self, key: str, device: str) -> torch.Tensor:
        saved = self._saved[key]
        return torch.empty(saved.size, dtype=saved.properties.dtype, device=device)

    def _damaged(self, why: str) -> ValueError:
        return ValueError(f"checkpoint {self._path} is damaged or truncated: {why}")

    def _sources(self, block: Block) -> list[tuple[str, float]]:
        """The saved keys that make up `block`, and each one's share.

        Per-row state is a mean over a shard's columns, so under another split of the columns it
        is the mean of the saved shards, weighted by the columns that they have in common.
        """
        if block.key in self._saved:
            return [(block.key, 1.0)]
        if block.columns is None or block.key not in self._column_shards:
            raise ValueError(f"checkpoint {self._path} has no {block.key}")
        own = block.columns
        common = [
            (key, min(span.stop, own.stop) - max(span.start, own.start))
            for key, span in self._column_shards[block.key]
        ]
        return [(key, count / len(own)) for key, count in common if count > 0]

    def _plan(self, blocks: Iterable[Block]) -> list[_Read]:
        reads = []
        for block in blocks:
            if block.tensor.is_meta:
                raise ValueError(f"cannot load {block.key}: it is on the meta device")
            place = ChunkStorageMetadata(torch.Size(block.offsets), block.tensor.shape)
            for key, share in self._sources(block):
                saved = self._saved[key]
                if tuple(saved.size) != block.size:
                    raise ValueError(
                        f"checkpoint {self._path} has {block.key} of shape {list(saved.size)}, "
                        f"but here it is {list(block.size)}"
                    )
                if block.tensor.numel():
                    for item in create_read_items_for_chunk_list(key, saved, [place]):
                        spans = zip(item.dest_offsets, item.lengths, strict=True)
                        target = block.tensor[tuple(slice(at, at + n) for at, n in spans)]
                        reads.append(_Read(item, target, share))
        return reads

    def _read(self, reads: list[_Read]) -> None:
        for read in reads:
            if read.share != 1:
                read.target.zero_()
        try:
            plan = LoadPlan([read.item for read in reads])
            self._storage.read_data(plan, _ReadPlanner(reads)).wait()
        except (OSError, MemoryError):
            raise
        except Exception as error:  # torch.load of damaged bytes can raise anything
            raise self._damaged(f"a tensor cannot be read ({error})") from error


class _ReadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, reads: list[_Read]) -> None:
        super().__init__()
        self._reads = {id(read.item): read for read in reads}

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        read = self._reads[id(read_item)]
        return read.target if read.share == 1 else torch.empty_like(read.target, device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        read = self._reads[id(read_item)]
        if read.share != 1:
            read.target.copy_(tensor.mul_(read.share).add_(read.target.cpu()))
