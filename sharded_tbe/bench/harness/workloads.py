"""The workloads that `bench` times, as plain data."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sharded_tbe._util.checks import check_count
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.optim import BY_CONFIG_NAME, Optimizer
from sharded_tbe.sizing import DEEP_PREFETCH, Placement, Policy
from sharded_tbe.tables import MAX_DIM, Pooling

Dtype = Literal["fp32", "fp16", "bf16"]
IdType = Literal["int32", "int64"]
# The optimizers that FBGEMM has too. Their defaults are the same on both sides.
_COMPARABLE = [name for name, kind in BY_CONFIG_NAME.items() if kind.fbgemm_name]
OptimizerName = Literal[*_COMPARABLE]  # type: ignore[valid-type]

MAX_IDS = 2**31 - 1


@dataclass(frozen=True)
class Feature:
    """One table and the one feature that reads it. A `large` table may leave HBM."""

    rows: int
    dim: int
    ids_per_bag: int
    large: bool = False


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Tables, how they are trained, and how their ids are drawn."""

    name: str = ""
    features: tuple[Feature, ...]
    batch_size: int = 8192
    skew: float = 1.05  # the Zipf exponent; 0 is uniform
    pooling: Pooling = "sum"
    dtype: Dtype = "fp32"
    id_type: IdType = "int32"
    optimizer: OptimizerName = "rowwise_adagrad"
    weighted: bool = False
    ragged: bool = False  # bags hold from none to twice `ids_per_bag`
    variable_batch: bool = False  # features have 1, 1/2, 1/4 and 1/8 of the batch in turn
    placement: Placement = "hbm"  # of the large tables
    cache_fraction: float = 0.1
    policy: Policy = "lfu"
    staging_rows: int | None = None
    prefetch: int = DEEP_PREFETCH  # batches that our side queues, if it has tables in host memory
    lifetime: int | None = None  # batches after which a popularity rank moves to another row
    misses: int | None = None  # of every 256 distinct rows of large tables, how many are new
    warmup: int = 5
    model: bool = False  # a whole DLRM-DCNv2 step under TorchRec, not the tables alone
    compiled: bool = False  # a whole compiled step on our module, beside the same in HBM
    capacity_fraction: float | None = None  # of the large tables, which are then dynamic

    @property
    def is_dynamic(self) -> bool:
        return self.capacity_fraction is not None

    def capacity(self, feature: Feature) -> int | None:
        """That of a feature's table, or None if it is static."""
        if not (self.is_dynamic and feature.large):
            return None
        return max(1, int((self.capacity_fraction or 1) * feature.rows))

    @property
    def placements(self) -> list[Placement]:
        return [self.placement if f.large else "hbm" for f in self.features]

    @property
    def batch_sizes(self) -> list[int]:
        shifts = (f % 4 if self.variable_batch else 0 for f in range(len(self.features)))
        return [max(1, self.batch_size >> shift) for shift in shifts]

    @property
    def optimizer_class(self) -> type[Optimizer]:
        return BY_CONFIG_NAME[self.optimizer]

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    def adjusted(
        self,
        *,
        max_rows: int | None = None,
        dim: int | None = None,
        ids_per_bag: int | None = None,
        **fields: Any,
    ) -> "Workload":
        """A copy with the given settings; those that are None stay as they were."""
        features = tuple(
            Feature(
                min(f.rows, max_rows or f.rows), dim or f.dim, ids_per_bag or f.ids_per_bag, f.large
            )
            for f in self.features
        )
        return replace(
            self, features=features, **{k: v for k, v in fields.items() if v is not None}
        )

    def validate(self) -> None:
        """Refuse, before anything is built, a combination that cannot be timed."""
        dims = {check_count(f"{self.name}: dim", f.dim, 1, MAX_DIM) for f in self.features}
        ids = self.batch_size * sum(f.ids_per_bag for f in self.features) * (1 + self.ragged)
        check_count(f"{self.name}: the number of ids in a batch", ids, 1, MAX_IDS)
        if not 0 <= self.skew <= 10:
            raise InvalidValueError(f"{self.name}: skew must be from 0 to 10, not {self.skew}")
        pooled_only = (
            len(dims) > 1 or self.weighted or self.variable_batch or self.model or self.compiled
        )
        if self.pooling == "none" and pooled_only:
            raise InvalidValueError(f"{self.name} needs pooling 'sum' or 'mean'")
        if self.pooling == "mean" and self.weighted:
            raise InvalidValueError(f"{self.name} has per-sample weights, which need pooling 'sum'")
        if self.model and self.dtype == "bf16":
            raise InvalidValueError(f"{self.name} runs under TorchRec, which has no bf16 tables")


# MLPerf DLRM-DCNv2's tables, as (rows, ids per bag).
MLPERF_TABLES = (
    (40_000_000, 3), (39_060, 2), (17_295, 1), (7_424, 2), (20_265, 6), (3, 1), (7_122, 1),
    (1_543, 1), (63, 1), (40_000_000, 7), (3_067_956, 3), (405_282, 8), (10, 1), (2_209, 6),
    (11_938, 9), (155, 5), (4, 1), (976, 1), (14, 1), (40_000_000, 12), (40_000_000, 100),
    (40_000_000, 27), (590_152, 10), (12_973, 3), (108, 1), (36, 1),
)  # fmt: skip
_DCN = Workload(
    features=tuple(Feature(min(rows, 10**7), 128, ids, rows > 10**6) for rows, ids in MLPERF_TABLES)
)
_SEQUENCES = Workload(features=(Feature(10**7, 32, 50),) * 8, batch_size=4096, pooling="none")
_MIXED = Workload(
    features=tuple(
        Feature(10 ** (2 + t % 5), (8, 16, 32, 48, 64, 128, 256)[t % 7], (1, 4, 16)[t % 3])
        for t in range(200)
    ),
    batch_size=2048,
    ragged=True,
)
_UVM = replace(_DCN, placement="uvm", warmup=20)
_CACHED = replace(_DCN, placement="cached", warmup=400)
# With ids in proportion to rows, no table runs out of new rows long before the others.
_EVEN = replace(
    _CACHED,
    features=tuple(
        replace(f, ids_per_bag=f.rows // 340_000) if f.large else f for f in _DCN.features
    ),
    warmup=48,
)

_HBM_SUITE = {
    "dcn": _DCN,
    "dcn-uniform": replace(_DCN, skew=0),
    "dcn-d32": _DCN.adjusted(dim=32),
    "dcn-fp16": replace(_DCN, dtype="fp16"),
    "onehot-8k": _DCN.adjusted(ids_per_bag=1),
    "onehot-64k": _DCN.adjusted(ids_per_bag=1, batch_size=65536),
    "seq-d32": _SEQUENCES,
    "seq-d8": _SEQUENCES.adjusted(dim=8),
    "mixed-200": _MIXED,
    "dcn-vbe": replace(_DCN, variable_batch=True),
    "dcn-weighted": replace(_DCN, weighted=True),
    # Adam triples the memory, and both sides must fit one GPU together.
    "dcn-adam": _DCN.adjusted(optimizer="adam", max_rows=2_000_000),
}
_HOST_SUITE = {
    "dcn-uvm": _UVM,
    "dcn-uvm-direct": replace(_UVM, staging_rows=0),
    "dcn-cached": _CACHED,
    "dcn-cached-1.2": replace(_CACHED, skew=1.2),
    "dcn-drift": replace(_CACHED, lifetime=200),
}
_MODELS = {
    "dlrm": replace(_DCN, model=True, warmup=10),
    "dlrm-cached": replace(_CACHED, model=True),
}
_DYNAMIC = {
    # The warm-up fills the tables.
    "dcn-dynamic": replace(_DCN, capacity_fraction=0.1, warmup=250),
    "dcn-dynamic-cached": replace(_CACHED, capacity_fraction=1),
}
_COMPILED = {"dlrm-compiled": replace(_CACHED, compiled=True)}
WORKLOADS = _HBM_SUITE | _HOST_SUITE | _MODELS | _COMPILED | _DYNAMIC
GROUPS = {
    "hbm": list(_HBM_SUITE),
    "host": list(_HOST_SUITE),
    "miss-rates": [f"dcn-miss-{n}" for n in (0, 4, 16, 64, 256)],
    "cache-sizes": [f"dcn-cache-{percent}%" for percent in (2, 5, 10, 20, 40)],
    "models": list(_MODELS),
    "compiled": list(_COMPILED),
    "dynamic": list(_DYNAMIC),
}
SUITE = ("hbm", "host")


def workload(name: str) -> Workload:
    """The workload of that name: one of `WORKLOADS`, `dcn-miss-N` or `dcn-cache-P%`."""
    if name in WORKLOADS:
        return replace(WORKLOADS[name], name=name)
    if match := re.fullmatch(r"dcn-miss-(\d+)", name):
        misses = check_count(f"{name}: the misses in 256", int(match[1]), 0, 256)
        return replace(_EVEN, name=name, misses=misses)
    if match := re.fullmatch(r"dcn-cache-(\d+(?:\.\d+)?)%", name):
        if not 0 < float(match[1]) <= 100:
            raise InvalidValueError(
                f"{name}: the cache must be above 0% and at most 100% of the rows"
            )
        return replace(_CACHED, name=name, cache_fraction=float(match[1]) / 100)
    known = [*WORKLOADS, "dcn-miss-N", "dcn-cache-P%", *GROUPS]
    hint = "".join(f" (did you mean {n!r}?)" for n in difflib.get_close_matches(name, known, 1))
    raise InvalidValueError(f"no workload is named {name!r}{hint}. Choose from: {', '.join(known)}")


def select(names: Iterable[str]) -> Sequence[Workload]:
    """The workloads that `names` give, once each. A name may be a group, or a list with commas."""
    parts = (part.strip() for name in names for part in name.split(","))
    return [workload(n) for n in dict.fromkeys(n for p in parts for n in GROUPS.get(p, [p]))]
