"""Quantized rows behind FBGEMM's n-bit inference kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sharded_tbe._util.extras import require_torchrec
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.serving.manifest import StoredTable
from sharded_tbe.serving.quantize import Precision, int2_as_int4
from sharded_tbe.sizing import Placement
from sharded_tbe.tables import Pooling

MAX_STORED_ROWS = 2**31 - 1  # The CUDA kernels hold a row number in 32 bits.
MAX_CUDA_DIM = {"fp16": 4096, "int8": 4092, "int4": 4088, "int2": 4080}


def padded(dim: int) -> int:
    """The width that the kernels see: whole bytes of codes, and aligned output."""
    return dim + -dim % 4


class NBitTables:
    """Rows by their stored number. It trusts its input: ids in range or -1, offsets in order."""

    def __init__(
        self,
        tables: Sequence[StoredTable],
        feature_table_map: list[int],
        placements: Mapping[str, Placement],
        precision: Precision,
        pooling: Pooling,
        output_dtype: torch.dtype,
        cache_fraction: float,
        device: torch.device,
    ) -> None:
        require_torchrec("Looking up an export")
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

        location = fbgemm.EmbeddingLocation
        locations = {
            "hbm": location.DEVICE,
            "uvm": location.MANAGED,
            "cached": location.MANAGED_CACHING,
        }
        # FBGEMM's int2 kernels for CUDA return wrong columns (seen in 1.6 on an H100).
        self._widen = precision == "int2" and device.type == "cuda"
        kind = fbgemm.SparseType("int4" if self._widen else precision)
        specs = []
        for table in tables:
            if table.stored_rows > MAX_STORED_ROWS:
                raise InvalidValueError(
                    f"table {table.name!r} stores {table.stored_rows:,} rows, and a lookup takes "
                    f"at most {MAX_STORED_ROWS:,}; prune it"
                )
            if device.type == "cuda" and table.dim > MAX_CUDA_DIM[precision]:
                raise InvalidValueError(
                    f"table {table.name!r} has dim {table.dim}, and on a GPU {precision} lookups "
                    f"take at most {MAX_CUDA_DIM[precision]}; export it as fp16"
                )
            where = locations[placements[table.name]] if device.type == "cuda" else location.HOST
            shape = max(table.stored_rows, 1), padded(table.dim)
            specs.append((table.name, *shape, kind, where))
        self._tbe = tbe = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
            specs,
            feature_table_map=feature_table_map,
            pooling_mode=fbgemm.PoolingMode[pooling.upper()],
            device=device,
            output_dtype=fbgemm.SparseType.from_dtype(output_dtype),
            # Its own check comes after the cache has read the ids, and edits them in place.
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
            cache_load_factor=cache_fraction,
            gather_uvm_cache_stats=True,
            uvm_host_mapped=True,  # Its default is managed memory, which can hang a GPU.
        )
        tbe.initialize_weights()
        self._rows = [rows for rows, _ in tbe.split_embedding_weights(split_scale_shifts=False)]
        starts = dict(zip(feature_table_map, tbe.cache_hash_size_cumsum.tolist(), strict=False))
        self._cache_starts = {
            index: starts[index]
            for index, (*_, where) in enumerate(specs)
            if where == location.MANAGED_CACHING
        }
        self.cache_slots = len(tbe.lxu_cache_weights)
        self.host_bytes = tbe.host_size + tbe.uvm_size
        self.device_bytes = tbe.dev_size + sum(b.nbytes for b in tbe.buffers() if b.is_cuda)

    def lookup(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        return self._tbe.forward(indices, offsets, weights)

    def fill(self, table: int, start: int, packed: Tensor) -> None:
        """Store consecutive rows, before the first lookup."""
        rows, packed = self._rows[table], int2_as_int4(packed) if self._widen else packed
        rows[start : start + len(packed), : packed.shape[1]] = packed.to(rows.device)

    def update(self, table: int, numbers: Tensor, packed: Tensor) -> None:
        """Replace rows, and their copies in the cache. It admits and evicts nothing."""
        packed = int2_as_int4(packed) if self._widen else packed
        tbe, width = self._tbe, packed.shape[1]
        self._rows[table][numbers, :width] = packed
        if table in self._cache_starts and len(numbers):
            slots = torch.ops.fbgemm.lxu_cache_lookup(
                numbers + self._cache_starts[table], tbe.lxu_cache_state, tbe.total_cache_hash_size
            )
            resident = slots >= 0
            tbe.lxu_cache_weights[slots[resident].long(), :width] = packed[resident]

    def counters(self) -> Tensor:
        return self._tbe.get_uvm_cache_stats()

    def reset_counters(self) -> None:
        self._tbe.reset_uvm_cache_stats()
