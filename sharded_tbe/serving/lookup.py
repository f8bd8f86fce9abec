"""The module that answers lookups from an export, and follows training through deltas."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharded_tbe._util.checks import check_choice, check_count
from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.serving import files, requests
from sharded_tbe.serving.export import check_names
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.nbit import NBitTables, padded
from sharded_tbe.serving.reports import LookupStats, Reports
from sharded_tbe.sizing import DEFAULT_CACHE_FRACTION, Placement
from sharded_tbe.tables import BoundsCheck, Pooling

MAX_ELEMENTS = 2**31 - 1  # of a request and of its output: FBGEMM indexes them in 32 bits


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
        export = Snapshot.of_export(path)
        manifest = export.manifest
        self.device = _choose_device(device)
        self.features = list(export.features if features is None else features)
        check_count("the number of features", len(self.features), 1, 2**20)
        check_names("features", self.features, export.features)
        placements = _choose_placements(placement, export)
        check_choice("bounds_check", bounds_check, BoundsCheck)
        check_count("stats_interval", stats_interval, 1, 2**62)
        if pooling is not None:
            check_choice("pooling", pooling, Pooling)
        if not 0 < cache_fraction <= 1:
            raise ValueError(f"cache_fraction must be above 0 and at most 1, not {cache_fraction}")
        if output_dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"output_dtype must be float32, float16 or bfloat16: {output_dtype}")

        tables = [export.tables[export.features[name]] for name in self.features]
        self.feature_dims = [table.dim for table in tables]
        if pooling == "none" and len(set(self.feature_dims)) > 1:
            dims = ", ".join(f"{table.name!r} has {table.dim}" for table in tables)
            raise ValueError(f"pooling 'none' needs one dim, but {dims}; choose with `features`")
        self._tables = list({table.name: table for table in tables}.values())
        numbers = {table.name: number for number, table in enumerate(self._tables)}
        table_map = [numbers[table.name] for table in tables]
        modes = [pooling or table.pooling for table in tables]
        self._pooling: Pooling = modes[0] if len(set(modes)) == 1 else "sum"
        self._served, self._precision = manifest.version, manifest.precision
        self._bounds_check, self._output_dtype = bounds_check, output_dtype
        self._lay_out_output([mode != self._pooling for mode in modes])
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
            raise MemoryError(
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
        if offsets is None:
            indices, offsets, per_sample_weights = self._unpack(indices)
        batch = self._check_shapes(indices, offsets, per_sample_weights)
        if not batch or not len(indices):
            shape = (batch, sum(self.feature_dims))
            shape = (0, self.feature_dims[0]) if self._pooling == "none" else shape
            return torch.zeros(shape, dtype=self._output_dtype, device=self.device)
        given_ids, given_offsets = indices.to(self.device), offsets.to(self.device)
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.detach().to(self.device).float().contiguous()

        with self._turn():
            indices, offsets = requests.repair(self._limits, given_ids, given_offsets)
            bounds = offsets[::batch]
            if self._bounds_check != "ignore":
                errors = self._reports.count(indices != given_ids, offsets != given_offsets, bounds)
                if self._bounds_check == "fatal" and (found := self._reports.by_table(errors)):
                    counts = ", ".join(f"{count} for table {t!r}" for t, count in found.items())
                    raise IndexError(f"ids or offsets are out of range: {counts}")
            if self._remapping is not None:
                indices, offsets = self._remapping(indices, bounds), offsets.int()
            output = self._nbit.lookup(indices, offsets, per_sample_weights)
            self._reports.after_call(self._nbit.counters())

        if self._columns is not None:
            output = output.index_select(1, self._columns)
        if self._means is not None:
            lengths = offsets.diff().view(-1, batch).clamp(min=1).where(self._means, 1)
            output /= lengths.index_select(0, self._column_features).T
        return output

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

    @torch.inference_mode()
    def apply_delta(self, path: str | os.PathLike[str]) -> None:
        """Apply the delta that follows this version. A lookup sees all of it or none of it."""
        delta = Snapshot(path)
        delta.check_follows(self._served, self._precision, self._tables)
        dense, updates = delta.dense(), []
        for number, table in enumerate(self._tables):
            for ids, packed in delta.parts(table.name):
                ids, packed = ids.to(self.device), packed.to(self.device)
                if self._remapping is not None:
                    ids = self._remapping.tables[number][ids].long()
                    ids, packed = ids[ids >= 0], packed[ids >= 0]
                updates.append((number, ids, packed))
        with self._turn():
            delta.check_follows(self._served, self._precision, self._tables)  # again, in turn
            for update in updates:
                self._nbit.update(*update)
            self._served, self.dense_state = delta.manifest.version, self.dense_state | dense
        rows = sum(len(ids) for _, ids, _ in updates)
        self.logger.info("updated %d rows to %s", rows, self._served)

    def apply_deltas(self, folder: str | os.PathLike[str]) -> int:
        """Apply, in order, the deltas in `folder` that are newer. Returns how many there were."""
        folder = Path(folder).expanduser()
        if (folder / files.MANIFEST).exists():
            raise ValueError(f"{folder} is one export or delta, not a folder of deltas")
        models = {model for model, _, _ in files.list_deltas(folder)}
        if models and self._served.model[:8] not in models:
            raise ValueError(f"every delta in {folder} is for another model")
        newer = files.deltas_after(folder, self._served)
        for path in newer:
            self.apply_delta(path)
        return len(newer)

    def cache_stats(self) -> LookupStats:
        """FBGEMM's counters, which are zero without a cache. Waits for the device."""
        with self._turn():
            stats = LookupStats(*self._nbit.counters().tolist())
            self._reports.log_arrived()
        return stats

    @torch.inference_mode()
    def reset_cache_stats(self) -> None:
        with self._turn():
            self.cache_stats()
            self._nbit.reset_counters()
            self._reports.counters_were_reset()

    def bounds_errors(self) -> dict[str, int]:
        """The number of bad ids and offsets so far, for each table that has had any."""
        with self._turn():
            return self._reports.by_table()

    @property
    def _on_cuda(self) -> bool:
        return self.device.type == "cuda"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Order this caller's work after all earlier work on the rows and the cache."""
        with self._lock:
            if self._stream is not None:
                stream = torch.cuda.current_stream(self.device)
                if stream != self._stream:
                    stream.wait_stream(self._stream)
                    self._stream = stream
            yield

    def _lay_out_output(self, means: list[bool]) -> None:
        """Find the kernel's columns that are not padding, and the sums that must become means."""
        dims = self.feature_dims[:1] if self._pooling == "none" else self.feature_dims
        real = torch.cat([torch.arange(padded(dim)) < dim for dim in dims])
        self._width = len(real)
        self._columns = None if real.all() else real.nonzero().flatten().to(self.device)
        self._means = torch.tensor(means, device=self.device)[:, None] if any(means) else None
        self._column_features = torch.repeat_interleave(torch.tensor(dims)).to(self.device)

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
            "memory: %.1f MiB on the GPU with %d cache slots, %.1f MiB on the host",
            (nbit.device_bytes + remapping * self._on_cuda) / 2**20,
            nbit.cache_slots,
            (nbit.host_bytes + remapping * (not self._on_cuda)) / 2**20,
        )

    def _unpack(self, jagged: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        if not hasattr(jagged, "variable_stride_per_key"):
            raise ValueError(
                "pass indices with offsets, or a KeyedJaggedTensor; `merge` makes the former "
                "from a tensor for each feature"
            )
        if jagged.variable_stride_per_key():
            raise ValueError("a lookup needs the same batch size for every feature")
        if jagged.keys() != self.features:
            positions = {key: position for position, key in enumerate(jagged.keys())}
            check_names("the lookup", self.features, positions)
            jagged = jagged.permute([positions[name] for name in self.features])
        weights = None if self._pooling == "none" else jagged.weights_or_none()
        return jagged.values(), jagged.offsets(), weights

    def _check_shapes(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> int:
        """Return the batch size."""
        requests.check_ids("indices", indices)
        requests.check_ids("offsets", offsets)
        batch, rest = divmod(len(offsets) - 1, len(self.features))
        if rest or batch < 0 or (len(indices) and not batch):
            raise ValueError(
                f"{len(self.features)} features need {len(self.features)} * batch size + 1 "
                f"offsets, not {len(offsets)}"
            )
        if weights is not None and self._pooling == "none":
            raise ValueError("per-sample weights need pooling")
        if weights is not None and weights.shape != indices.shape:
            raise ValueError(f"{len(indices)} ids, but weights of shape {list(weights.shape)}")
        size = max(len(indices), (len(indices) if self._pooling == "none" else batch) * self._width)
        check_count("the size of a request and of its output", size, 0, MAX_ELEMENTS)
        return batch


def _choose_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be 'cpu' or a GPU that torch finds, not '{device}'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _choose_placements(
    placement: Placement | Mapping[str, Placement], export: Snapshot
) -> dict[str, Placement]:
    given = dict.fromkeys(export.tables, placement) if isinstance(placement, str) else placement
    check_names("placement", given, export.tables)
    for name, value in given.items():
        check_choice(f"table {name!r}: placement", value, Placement)
    return {name: given.get(name, "hbm") for name in export.tables}
