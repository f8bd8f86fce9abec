"""Builds everything of a module that belongs to one device."""

from typing import Any

import torch

from sharded_tbe._util.log import InstanceLogger
from sharded_tbe._util.memory import format_bytes
from sharded_tbe.embedding.bounds import BoundsMonitor
from sharded_tbe.embedding.capturing import Capturing, cannot_capture
from sharded_tbe.embedding.guard import Guard
from sharded_tbe.embedding.inputs import InputParser, Request
from sharded_tbe.embedding.options import ModuleOptions
from sharded_tbe.embedding.passes import Passes
from sharded_tbe.embedding.rows import RowAccess
from sharded_tbe.embedding.statistics import CacheMonitor, Reporting
from sharded_tbe.embedding.step import StepRunner
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.storage.allocation import Storage
from sharded_tbe.storage.cache import RowCache
from sharded_tbe.storage.inflight import InFlightBatches
from sharded_tbe.storage.keymap import KeyMap
from sharded_tbe.storage.memory import MemoryPlan, plan_memory
from sharded_tbe.storage.replaying import Capturer
from sharded_tbe.storage.streams import CudaStreams, Streams
from sharded_tbe.storage.translator import Translator
from sharded_tbe.tables import DynamicTable

_CAPTURE_ABOVE = "call the module outside the graph, and capture only the model above it"


class Runtime:
    """A module's memory, with the objects that work on it. Moving a module builds a new one."""

    def __init__(
        self,
        options: ModuleOptions,
        updates: UpdateState,
        device: torch.device,
        logger: InstanceLogger,
    ) -> None:
        layout = options.layout()
        state = {} if updates.optimizer is None else updates.optimizer.state
        plan = plan_memory(options.tables, layout, state, options.weights_dtype, options.cache)
        self.device = device
        self._options = options
        self.storage = Storage(
            plan, device, options.host_dir, options.check_accesses, updates.accumulate
        )
        buffers, slots = self.storage.buffers, self.storage.slots
        on_gpu = device.type == "cuda"
        # A capture cannot wait for a check of the accesses.
        may_capture = on_gpu and not options.check_accesses
        capturer = Capturer(CudaStreams(device) if on_gpu else Streams(), may_capture)
        cache = None if slots is None else RowCache(buffers, slots, options.cache.policy, capturer)
        self.batches = InFlightBatches(buffers, cache, capturer)
        self.keymap = None if self.storage.map_buffers is None else KeyMap(self.storage, capturer)
        translator = None if self.keymap is None else Translator(self.keymap, self.batches)
        self.rows = RowAccess(self.storage, self.batches, translator)
        self.parser = InputParser(layout, device, options.feature_names)

        self.bounds_monitor = None
        if options.bounds_check != "ignore":
            fatal = options.bounds_check == "fatal"
            self.bounds_monitor = BoundsMonitor(self.storage, fatal, logger)
        self.cache_monitor = None
        if cache is not None or self.keymap is not None:
            reports = Reporting(logger, options.stats_interval, options.stats_reporter)
            self.cache_monitor = CacheMonitor(plan, self.batches, self.keymap, reports)
        faults = None if self.bounds_monitor is None else self.bounds_monitor.faults
        updates.leave_device()
        self.capturing = Capturing(updates, device)
        self.runner = StepRunner(
            buffers, self.batches, updates, options.output_dtype, faults, self.capturing, translator
        )
        self.guard = Guard(device, self.batches, self.storage.host, translator)
        self.passes = Passes(self.runner, updates, self.guard)
        _log_tables(logger, plan, device)

    def request(
        self, indices: Any, offsets: Any, sample_weights: Any, sizes: Any, training: bool
    ) -> Request:
        """The checked arguments of a forward pass or a prefetch."""
        is_captured = self.capturing.is_active()
        if is_captured:
            _check_capturable(self._options)
        request = self.parser.parse(indices, offsets, sample_weights, sizes, is_captured)
        return request if self.keymap is None else request._replace(may_insert=training)

    def after_forward(self) -> None:
        if self.capturing.is_active():
            return  # The monitors read from the device. They catch up at the next eager call.
        if self.cache_monitor is not None:
            self.cache_monitor.after_forward()
        if self.bounds_monitor is not None:
            self.bounds_monitor.after_forward()


def _check_capturable(options: ModuleOptions) -> None:
    for table in options.tables:
        if isinstance(table, DynamicTable):
            raise cannot_capture(f"dynamic table {table.name!r}", _CAPTURE_ABOVE)
        if table.placement != "hbm":
            raise cannot_capture(
                f"table {table.name!r}, whose placement is {table.placement!r},", _CAPTURE_ABOVE
            )
    if options.bounds_check == "fatal":
        raise cannot_capture("bounds_check='fatal'", "use 'warning', and call bounds_errors()")
    if options.check_accesses:
        raise cannot_capture("check_accesses=True", "it waits for every kernel")


def _log_tables(logger: InstanceLogger, plan: MemoryPlan, device: torch.device) -> None:
    memory = plan.memory
    logger.info(
        "%d tables on %s: %s of device memory, %s of it a cache of %d slots; %s of host memory",
        len(plan.tables),
        device,
        format_bytes(memory.device_bytes),
        format_bytes(memory.cache_bytes),
        memory.cache_slots,
        format_bytes(memory.host_bytes),
    )
    for table, row_bytes in zip(plan.tables, plan.row_bytes, strict=True):
        kind = f"{table.placement}, frozen" if table.frozen else table.placement
        kind = f"dynamic, {kind}" if isinstance(table, DynamicTable) else kind
        size = format_bytes(table.rows * row_bytes)
        logger.info("table %r: %d x %d, %s, %s", table.name, table.rows, table.dim, kind, size)
