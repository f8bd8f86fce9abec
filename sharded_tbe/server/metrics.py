"""A server's Prometheus metrics."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from sharded_tbe.server.limits import Occupancy
from sharded_tbe.server.refusals import RequestError
from sharded_tbe.server.state import ServerState
from sharded_tbe.serving import LookupStats

UpdateKind = Literal["export", "delta"]

PREFIX = "sharded_tbe_"
_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]
_POWERS_OF_TWO = [2**power for power in range(17)]
_STATS_SECONDS = 0.25  # If the model thread is busy for longer, a scrape has the last counters.


class Metrics(Collector):
    """Counts events as they happen, and reads the server's state when it is scraped."""

    def __init__(self, state: ServerState, occupancy: Occupancy) -> None:
        self._state, self._occupancy = state, occupancy
        self._cache_stats: LookupStats | None = None
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(PREFIX + name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: list) -> Histogram:
            return Histogram(PREFIX + name, meaning, ["model"], registry=registry, buckets=buckets)

        self._requests = counter("requests", "Inference requests.", "model", "status")
        self._latency = histogram("request_seconds", "Latency of answered requests.", _SECONDS)
        self._waited = histogram("queue_seconds", "The longest wait in each batch.", _SECONDS)
        self._batch_seconds = histogram("batch_seconds", "The time of a batch.", _SECONDS)
        self._batch_requests = histogram("batch_requests", "Requests in a batch.", _POWERS_OF_TWO)
        self._batch_rows = histogram("batch_rows", "Rows in a batch.", _POWERS_OF_TWO)
        self._updates = counter("updates", "Exports and deltas that were loaded.", "kind")
        self._failures = counter("update_failures", "Those that could not be.", "kind")
        self.update_blocked = gauge("update_blocked", "1 while the next cannot be.", "kind")
        self.pinned = gauge("pinned", "1 while a version is pinned.")
        for kind in get_args(UpdateKind):
            for metric in (self._updates, self._failures, self.update_blocked):
                metric.labels(kind)

    def record_request(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, int(status)).inc()
        if status == 200:
            self._latency.labels(model).observe(seconds)

    def record_batch(
        self, model: str, *, requests: int, rows: int, waited: float, seconds: float
    ) -> None:
        self._batch_requests.labels(model).observe(requests)
        self._batch_rows.labels(model).observe(rows)
        self._waited.labels(model).observe(waited)
        self._batch_seconds.labels(model).observe(seconds)

    def record_update(self, kind: UpdateKind) -> None:
        self._updates.labels(kind).inc()

    def record_failed_update(self, kind: UpdateKind) -> None:
        self._failures.labels(kind).inc()
        self.update_blocked.labels(kind).set(1)

    async def scrape(self) -> bytes:
        """All metrics, in Prometheus's text format."""
        with contextlib.suppress(TimeoutError, RequestError):
            async with asyncio.timeout(_STATS_SECONDS):
                self._cache_stats = await self._state.model_thread.run(self._read_cache_stats)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Prometheus's client calls this for the metrics that describe the present."""
        state, occupancy = self._state, self._occupancy
        deployment = state.deployment
        is_ready = deployment is not None and not state.is_draining and state.failure() is None
        yield _gauge("ready", "1 while the server is ready.", is_ready)
        yield _gauge("queue_requests", "Requests that are in the server.", occupancy.requests)
        yield _gauge("queue_bytes", "The bytes of their bodies and replies.", occupancy.bytes)
        if deployment is not None:
            served = deployment.served
            labels = {
                "version": served.name,
                "export": deployment.checksum,
                "uuid": state.logger.uuid,
            }
            info = GaugeMetricFamily(PREFIX + "version_info", "What is served.", labels=[*labels])
            info.add_metric(list(labels.values()), 1)
            yield info
            yield _gauge("version_step", "The version's training step.", served.version.step)
            age = time.time() - served.written
            yield _gauge("version_age_seconds", "The time since the version was written.", age)
        if (stats := self._cache_stats) is not None:
            hits, misses = stats.unique_ids - stats.unique_misses, stats.unique_misses
            yield CounterMetricFamily(PREFIX + "cache_hits", "Rows found in the cache.", hits)
            yield CounterMetricFamily(PREFIX + "cache_misses", "Rows that were not.", misses)

    def _read_cache_stats(self) -> LookupStats:
        return self._state.serving().tables.cache_stats()


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, meaning, value)
