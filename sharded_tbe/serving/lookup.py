"""The module that answers lookups from an export, and follows training through deltas."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_tbe._util.checks import check_choice, check_count, check_fraction, check_names
from sharded_tbe._util.devices import resolve_device
from sharded_tbe._util.log import InstanceLogger
from sharded_tbe._util.memory import format_bytes
from sharded_tbe.embedding.inputs import FLOAT_TYPES, Arguments, InputFormat
from sharded_tbe.errors import BoundsError, CapacityError, InvalidValueError
from sharded_tbe.serving import files, requests
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.nbit import NBitTables, padded
from sharded_tbe.serving.reports import LookupStats, Reports
from sharded_tbe.sizing import DEFAULT_CACHE_FRACTION, MAX_STEPS, Placement
from sharded_tbe.tables import BoundsCheck, Pooling

MAX_ELEMENTS = 2**31 - 1  # FBGEMM indexes a request and its output in 32 bits.
MAX_FEATURES = 2**20


class Lookup(nn.Module):
    """The tables of the export at `path`, on `device`, where they stay.

    `features` picks features and their order; only their tables are loaded. `placement` is one
    for all tables, or one for each named table with the rest in `hbm`; on CPU all are in RAM.
    `pooling` replaces the pooling that each table was exported with. Calls from several threads
    or CUDA streams take turns.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        path: str | os.PathLike[str],
        device: torch.device | str | None = None,
        placement: Placement | Mapping[str, Placement] = "hbm",
        *,
        cache_fraction: float = DEFAULT_CACHE_FRACTION,
        features: Sequence[str] | None = None,
        pooling: Pooling | None = None,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: BoundsCheck = "warning",
        stats_interval: int = 100,
    ) -> None:
        super().__init__()
        export = self._open(Snapshot.of_export(path))
        manifest = export.manifest
        self.device = resolve_device(device)
        if self.device.type == "meta":
            raise InvalidValueError("device must be cpu or cuda: a lookup needs its rows")
        self.features = list(export.features if features is None else features)
        check_count("the number of features", len(self.features), 1, MAX_FEATURES)
        check_names("features", self.features, export.features, "feature")
        placements = _choose_placements(placement, export)
        check_choice("bounds_check", bounds_check, BoundsCheck)
        check_count("stats_interval", stats_interval, 1, MAX_STEPS)
        if pooling is not None:
            check_choice("pooling", pooling, Pooling)
        check_fraction("cache_fraction", cache_fraction)
        if output_dtype not in FLOAT_TYPES:
            raise InvalidValueError(
                f"output_dtype must be float32, float16 or bfloat16: {output_dtype}"
            )

        tables = [export.tables[export.features[name]] for name in self.features]
        self.feature_dims = [table.dim for table in tables]
        if pooling == "none" and len(set(self.feature_dims)) > 1:
            found = ", ".join(f"{table.name!r} has {table.dim}" for table in tables)
            raise InvalidValueError(
                f"pooling 'none' needs one dim, but {found}; choose with `features`"
            )
        self._tables = list({table.name: table for table in tables}.values())
        numbers = {table.name: number for number, table in enumerate(self._tables)}
        table_map = [numbers[table.name] for table in tables]
        modes = [pooling or table.pooling for table in tables]
        self._pooling: Pooling = modes[0] if len(set(modes)) == 1 else "sum"
        self._format = InputFormat(len(tables), self.features, pooled=self._pooling != "none")
        self._served, self._precision = manifest.version, manifest.precision
        self._bounds_check, self._output_dtype = bounds_check, output_dtype
        means = [mode != self._pooling for mode in modes]
        dims = self.feature_dims[:1] if self._pooling == "none" else self.feature_dims
        self._output = _OutputColumns(dims, means, self.device)
        # A table without rows has a row 0 of zeros for its bad ids.
        self._limits = torch.tensor([max(table.rows, 1) for table in tables], device=self.device)

        try:
            self._nbit = NBitTables(
                self._tables,
                table_map,
                placements,
                manifest.precision,
                self._pooling,
                output_dtype,
                cache_fraction,
                self.device,
            )
            self._remapping = None
            if any(table.stored_rows < table.rows for table in self._tables):
                rows = [max(table.rows, 1) for table in self._tables]
                self._remapping = requests.Remapping(rows, table_map, self.device)
        except torch.OutOfMemoryError as error:
            raise CapacityError(
                f"{export.path} does not fit on {self.device}: place its largest tables as "
                "'cached' or 'uvm', or lower cache_fraction"
            ) from error
        self._load(export)
        self.dense_state = export.dense()

        self.logger = InstanceLogger()
        self.uuid = self.logger.uuid
        names = [table.name for table in tables]
        self._reports = Reports(self.logger, names, stats_interval, self.device)
        self._lock = threading.RLock()
        self._stream = torch.cuda.current_stream(self.device) if self._on_cuda else None
        self._describe(export, placements)

    @property
    def step(self) -> int:
        """The training step of the weights that lookups now see."""
        return self._served.step

    def forward(
        self, indices: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """`[B, sum of dims]`, or `[ids, dim]` without pooling. A pruned row reads as zeros.

        Takes ids in FBGEMM's layout, with `features * B + 1` offsets, or a `KeyedJaggedTensor`.
        """
        request, batch = self._check_request(indices, offsets, per_sample_weights)
        if not batch or not len(request.indices):
            shape = (batch, sum(self.feature_dims))
            shape = (0, self.feature_dims[0]) if self._pooling == "none" else shape
            return torch.zeros(shape, dtype=self._output_dtype, device=self.device)
        given_ids, given_offsets = request.indices.to(self.device), request.offsets.to(self.device)
        weights = request.sample_weights
        if weights is not None:
            weights = weights.detach().to(self.device).float().contiguous()

        with self._exclusive():
            indices, offsets = requests.repair(self._limits, given_ids, given_offsets)
            bounds = offsets[::batch]
            if self._bounds_check != "ignore":
                errors = self._reports.count(indices != given_ids, offsets != given_offsets, bounds)
                if self._bounds_check == "fatal" and (found := self._reports.by_table(errors)):
                    counts = ", ".join(f"{count} for table {t!r}" for t, count in found.items())
                    raise BoundsError(f"ids or offsets are out of range: {counts}")
            if self._remapping is not None:
                indices, offsets = self._remapping(indices, bounds), offsets.int()
            output = self._nbit.lookup(indices, offsets, weights)
            self._reports.after_call(self._nbit.counters())

        return self._output.finish(output, offsets, batch)

    def merge(
        self,
        ids: Mapping[str, Tensor],
        *,
        lengths: Mapping[str, Tensor] | None = None,
        offsets: Mapping[str, Tensor] | None = None,
        weights: Mapping[str, Tensor] | None = None,
        include_last_offset: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Turn a request's tensors, by feature name, into the arguments of `forward`.

        A feature has `lengths`, or `offsets`, or else one id in each bag. Offsets have `B + 1`
        entries, or `B` without `include_last_offset`. Missing `weights` are 1.
        """
        return requests.merge(
            self.features, ids, lengths or {}, offsets or {}, weights or {}, include_last_offset
        )

    def apply_delta(self, path: str | os.PathLike[str]) -> None:
        """Apply the delta that follows this version. A lookup sees all of it or none of it."""
        self._commit(self._read_delta(path))

    def apply_deltas(self, folder: str | os.PathLike[str]) -> int:
        """Apply, in order, the deltas in `folder` that are newer. Returns how many there were."""
        newer = files.deltas_to_apply(Path(folder).expanduser(), self._served)
        for path in newer:
            self.apply_delta(path)
        return len(newer)

    def cache_stats(self) -> LookupStats:
        """FBGEMM's counters, which are zero without a cache. Waits for the device."""
        with self._exclusive():
            stats = LookupStats(*self._nbit.counters().tolist())
            self._reports.log_arrived()
        return stats

    @torch.inference_mode()
    def reset_cache_stats(self) -> None:
        with self._exclusive():
            self.cache_stats()
            self._nbit.reset_counters()
            self._reports.counters_were_reset()

    def bounds_errors(self) -> dict[str, int]:
        """The number of bad ids and offsets so far, for each table that has had any."""
        with self._exclusive():
            return self._reports.by_table()

    def _open(self, snapshot: Snapshot) -> Snapshot:
        """What this lookup serves of an export or a delta. A shard serves only a part."""
        return snapshot

    @torch.inference_mode()
    def _read_delta(self, path: str | os.PathLike[str]) -> "_PendingDelta":
        """Read and check a whole delta. This changes nothing, and holds up no lookup."""
        delta = self._open(Snapshot(path))
        delta.check_follows(self._served, self._precision, self._tables)
        dense, updates = delta.dense(), []
        for number, table in enumerate(self._tables):
            for ids, packed in delta.parts(table.name):
                ids, packed = ids.to(self.device), packed.to(self.device)
                if self._remapping is not None:
                    ids = self._remapping.tables[number][ids].long()
                    ids, packed = ids[ids >= 0], packed[ids >= 0]
                updates.append((number, ids, packed))
        return _PendingDelta(delta, dense, updates)

    @torch.inference_mode()
    def _commit(self, pending: "_PendingDelta") -> None:
        delta, dense, updates = pending
        with self._exclusive():
            # Another thread may have applied a delta while this one was read.
            delta.check_follows(self._served, self._precision, self._tables)
            for number, ids, packed in updates:
                self._nbit.update(number, ids, packed)
            self._served, self.dense_state = delta.manifest.version, self.dense_state | dense
        rows = sum(len(ids) for _, ids, _ in updates)
        self.logger.info("updated %d rows to %s", rows, self._served)

    @property
    def _on_cuda(self) -> bool:
        return self.device.type == "cuda"

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Order this caller's work after all earlier work on the rows and the cache."""
        with self._lock:
            if self._stream is not None:
                stream = torch.cuda.current_stream(self.device)
                if stream != self._stream:
                    stream.wait_stream(self._stream)
                    self._stream = stream
            yield

    def _load(self, export: Snapshot) -> None:
        for number, table in enumerate(self._tables):
            start = 0
            for ids, packed in export.parts(table.name):
                self._nbit.fill(number, start, packed)
                if self._remapping is not None:
                    stored = torch.arange(start, start + len(ids), device=self.device)
                    self._remapping.tables[number][ids] = stored.int()
                start += len(ids)
        if self._on_cuda:
            torch.cuda.synchronize(self.device)

    def _describe(self, export: Snapshot, placements: Mapping[str, Placement]) -> None:
        nbit, log = self._nbit, self.logger.info
        log("serving %s in %s on %s, %s", export.path, self._precision, self.device, self._served)
        for table in self._tables:
            where = placements[table.name] if self._on_cuda else "RAM"
            shape = f"{table.rows:,} x {table.dim}, {table.stored_rows:,} rows stored"
            log("table %r: %s, in %s", table.name, shape, where)
        remapping = 0 if self._remapping is None else self._remapping.entries.nbytes
        log(
            "memory: %s on the GPU with %d cache slots, %s on the host",
            format_bytes(nbit.device_bytes + (remapping if self._on_cuda else 0)),
            nbit.cache_slots,
            format_bytes(nbit.host_bytes + (0 if self._on_cuda else remapping)),
        )

    def _check_request(self, indices: Any, offsets: Any, weights: Any) -> tuple[Arguments, int]:
        """The request's tensors, and its batch size."""
        request = self._format.check(indices, offsets, weights, None)
        if not isinstance(request.sizes, int):
            raise InvalidValueError("a lookup needs the same batch size for every feature")
        ids = len(request.indices)
        output_rows = ids if self._pooling == "none" else request.sizes
        size = max(ids, output_rows * self._output.padded_width)
        check_count("the size of a request and of its output", size, 0, MAX_ELEMENTS)
        return request, request.sizes


class _PendingDelta(NamedTuple):
    """A delta that has been read and checked, and not yet applied."""

    snapshot: Snapshot
    dense: dict[str, Tensor]
    updates: list[tuple[int, Tensor, Tensor]]


class _OutputColumns:
    """Turns the kernel's output into the user's: without padding, and with means where asked.

    The kernel has one pooling for all features, so where they differ it sums. `means` flags the
    features whose sums must be divided.
    """

    def __init__(self, dims: list[int], means: list[bool], device: torch.device) -> None:
        is_real = torch.cat([torch.arange(padded(dim)) < dim for dim in dims])
        self.padded_width = len(is_real)
        self._real_columns = None if is_real.all() else is_real.nonzero().flatten().to(device)
        self._means = torch.tensor(means, device=device)[:, None] if any(means) else None
        self._column_features = torch.repeat_interleave(torch.tensor(dims)).to(device)

    def finish(self, output: Tensor, offsets: Tensor, batch: int) -> Tensor:
        if self._real_columns is not None:
            output = output.index_select(1, self._real_columns)
        if self._means is not None:
            lengths = offsets.diff().view(-1, batch).clamp(min=1).where(self._means, 1)
            output /= lengths.index_select(0, self._column_features).T
        return output


def _choose_placements(
    placement: Placement | Mapping[str, Placement], export: Snapshot
) -> dict[str, Placement]:
    given = dict.fromkeys(export.tables, placement) if isinstance(placement, str) else placement
    check_names("placement", given, export.tables, "table")
    for name, value in given.items():
        check_choice(f"table {name!r}: placement", value, Placement)
    return {name: given.get(name, "hbm") for name in export.tables}
