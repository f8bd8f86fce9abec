"""Find what a model and its optimizer hold, under keys that do not depend on the engine."""

import importlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.nn.parallel import DistributedDataParallel

from sharded_tbe.checkpoint.format import MODEL, OPTIMIZER, TABLES, Block
from sharded_tbe.embedding.module import TableBatchedEmbedding
from sharded_tbe.embedding.shards import TableShard, check_window_closed, drop_window, module_shards


def table_shards(model: nn.Module) -> list[TableShard]:
    """This rank's shards of all tables in `model`, up to date and safe to write, on any engine."""
    contents = Contents(model)
    contents.prepare_writes(keep_gradients=True)
    return [shard for _, shard in contents.shards]


class Contents:
    """A model's tables, and the rest of its state dict."""

    def __init__(self, model: nn.Module) -> None:
        self._torchrec: Any = None
        if any(
            c.__module__.startswith("torchrec.") for m in model.modules() for c in type(m).__mro__
        ):
            self._torchrec = importlib.import_module("sharded_tbe.distributed.state")
        self._holders: list[tuple[str, nn.Module]] = []
        self._dense: dict[str, Any] = {}
        self._visit(model, "", set())

        tables = [(path, holder, self._parameters(holder)) for path, holder in self._holders]
        counts = Counter(name for _, _, parameters in tables for name in parameters)
        self.shards: list[tuple[str, TableShard]] = []  # with the prefix of their keys
        self.parameter_keys = {id(v): OPTIMIZER + key for key, v in self._dense.items()}
        for path, holder, parameters in tables:
            # A table goes by its name alone, unless another has the same.
            keys = {n: TABLES + (n if counts[n] == 1 else path + n) for n in parameters}
            self.shards += [(keys[shard.name], shard) for shard in self._shards(holder)]
            self.parameter_keys |= {id(p): keys[n] for n, p in parameters.items() if p is not None}

    def weights(self) -> Iterator[Block]:
        for key, shard in self.shards:
            yield _table_block(f"{key}.weight", shard, shard.weight)
        for name, value in self._dense.items():
            if isinstance(value, ShardedTensor):
                for part in value.local_shards():
                    offsets = tuple(part.metadata.shard_offsets)
                    yield Block(MODEL + name, tuple(value.size()), offsets, part.tensor.detach())
            elif type(value) is torch.Tensor or type(value) is nn.Parameter:
                yield Block.whole(MODEL + name, value)
            else:
                raise ValueError(f"cannot checkpoint {name!r}, which is a {type(value).__name__}")

    def fused_state(self) -> Iterator[Block]:
        for key, shard in self.shards:
            for name, tensor in shard.state.items():
                yield _table_block(f"{key}.{name}", shard, tensor)

    def dense_state(self, optimizer: Any) -> Iterator[tuple[str, torch.Tensor, Any]]:
        """The key, parameter and optimizer of all that torch optimizers train."""
        fused = {key for key, shard in self.shards if shard.step is not None}
        seen = set()
        for inner in _optimizers(optimizer):
            named = {id(p): (name, p) for name, p in getattr(inner, "params", {}).items()}
            groups = {id(p): (None, p) for group in inner.param_groups for p in group["params"]}
            for identity, (name, parameter) in (groups | named).items():
                if identity in seen or isinstance(parameter, ShardedTensor):
                    continue
                seen.add(identity)
                key = self.parameter_keys.get(identity, name and OPTIMIZER + name)
                if key is None:
                    raise ValueError(
                        f"the optimizer has a parameter of shape {list(parameter.shape)} that is "
                        "not in the model"
                    )
                if key not in fused:
                    yield key, parameter, inner

    def dense_block(self, key: str, name: str, tensor: torch.Tensor) -> Block:
        """A torch optimizer's state; for a table, in the shape that a fused optimizer has."""
        shard = next((shard for table, shard in self.shards if table == key), None)
        if shard is None or tensor.dim() == 0:
            return Block.whole(f"{key}.{name}", tensor)
        if tensor.dim() == 2 and tensor.size(1) == 1 < shard.weight.size(1):
            tensor = tensor[:, 0]
        if len(tensor) != len(shard.weight):
            raise ValueError(f"table {shard.name!r}: cannot checkpoint its dense column shards")
        return _table_block(f"{key}.{name}", shard, tensor)

    def check_windows_closed(self) -> None:
        for _, holder in self._holders:
            kernels = holder.kernels() if hasattr(holder, "kernels") else ()  # type: ignore[operator]
            for module in [holder, *(kernel.tbe for kernel in kernels)]:
                if isinstance(module, TableBatchedEmbedding):
                    check_window_closed(module)

    def prepare_writes(self, keep_gradients: bool = False) -> None:
        """Make writes through the views take effect."""
        for _, holder in self._holders:
            if not isinstance(holder, TableBatchedEmbedding):
                self._torchrec.prepare_writes(holder, keep_gradients)
            elif not keep_gradients:
                drop_window(holder)

    def _visit(self, module: nn.Module, path: str, seen: set[nn.Module]) -> None:
        while (inner := self._unwrap(module)) is not module:
            module = inner
        if self._holds_tables(module):
            if module not in seen:
                seen.add(module)
                self._holders.append((path, module))
        elif any(self._holds_tables(m) or self._unwrap(m) is not m for m in module.modules()):
            module._save_to_state_dict(self._dense, path, keep_vars=True)
            for name, child in module.named_children():
                self._visit(child, f"{path}{name}.", seen)
        else:
            self._dense |= module.state_dict(prefix=path, keep_vars=True)

    def _unwrap(self, module: nn.Module) -> nn.Module:
        if isinstance(module, DistributedDataParallel):
            return module.module
        module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
        return self._torchrec.unwrap(module) if self._torchrec else module

    def _holds_tables(self, module: nn.Module) -> bool:
        collections = self._torchrec.COLLECTIONS if self._torchrec else ()
        return isinstance(module, (TableBatchedEmbedding, *collections))

    def _parameters(self, holder: nn.Module) -> dict[str, Any]:
        if not isinstance(holder, TableBatchedEmbedding):
            return self._torchrec.table_parameters(holder)
        parameters = {p.data_ptr(): p for p in holder.parameters() if p.numel()}
        views = zip(holder.tables, holder.split_embedding_weights(), strict=True)
        return {t.name: parameters.get(view.data_ptr()) if t.rows else None for t, view in views}

    def _shards(self, holder: nn.Module) -> Iterator[TableShard]:
        if isinstance(holder, TableBatchedEmbedding):
            return module_shards(holder)
        return self._torchrec.collection_shards(holder)


def _table_block(key: str, shard: TableShard, tensor: torch.Tensor) -> Block:
    if tensor.dim() == 2:
        return Block(key, (shard.rows, shard.dim), (shard.row_offset, shard.column_offset), tensor)
    columns = range(shard.column_offset, shard.column_offset + shard.weight.size(1))
    return Block(key, (shard.rows,), (shard.row_offset,), tensor, columns, shard.dim)


def _optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizers inside TorchRec's wrappers, then the wrappers, which may add state."""
    if optimizer is None or hasattr(optimizer, "_emb_module"):
        return
    for _, inner in getattr(optimizer, "optimizers", ()):
        yield from _optimizers(inner)
    yield from _optimizers(getattr(optimizer, "_optimizer", None))
    if not hasattr(optimizer, "optimizers"):
        yield optimizer
