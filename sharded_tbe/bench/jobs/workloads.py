"""The jobs that `bench jobs` times, as plain data: their files' schemas, and their settings."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sharded_tbe.bench.harness.workloads import MLPERF_TABLES, WORKLOADS

# How a file writes an id: in 8 hex digits, as a 64-bit integer, as a UUID, or as its table row.
Spelling = Literal["hex", "integer", "uuid", "row"]
FileType = Literal["tsv", "csv", "parquet", "npz"]


@dataclass(frozen=True)
class IdColumn:
    """A column of ids, or of lists of `ids_per_bag` of them."""

    name: str
    distinct: int
    spelling: Spelling
    ids_per_bag: int = 1


@dataclass(frozen=True, kw_only=True)
class JobWorkload:
    """Generated files, and a shipped config with the overrides that fit it to them."""

    config: str
    file_type: FileType
    columns: tuple[IdColumn, ...]
    dense: int = 13
    batch_size: int
    rows: int  # On a GPU, this many take a few seconds.
    # Unless it is empty, this replaces the config's tables.
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    overrides: tuple[str, ...] = ()

    @property
    def dense_columns(self) -> list[str]:
        return [f"I{number + 1}" for number in range(self.dense)]

    @property
    def data(self) -> dict[str, Any]:
        """The job's `data` section, but for its path."""
        formats = {"tsv": "criteo", "csv": "csv", "parquet": "parquet", "npz": "npy"}
        return {
            "format": formats[self.file_type],
            "dense": self.dense_columns,
            "batch_size": self.batch_size,
            "eval_fraction": 0,
        }


# The distinct ids in the 26 columns of Criteo's Kaggle log, to one digit.
_CRITEO_IDS = (
    *(1e3, 6e2, 1e7, 2e6, 3e2, 20, 1e4, 6e2, 3, 9e4, 6e3, 8e6, 3e3),
    *(30, 1e4, 5e6, 10, 6e3, 2e3, 4, 7e6, 20, 20, 3e5, 1e2, 1e5),
)
CRITEO = JobWorkload(
    config="configs/criteo.yaml",
    file_type="tsv",
    columns=tuple(IdColumn(f"C{i + 1}", int(ids), "hex") for i, ids in enumerate(_CRITEO_IDS)),
    batch_size=16_384,
    rows=2**24,
)


def _other_schema(file_type: FileType, *columns: IdColumn) -> JobWorkload:
    tables = {column.name: {"rows": min(4 * column.distinct, 10**6)} for column in columns}
    return replace(CRITEO, file_type=file_type, columns=columns, dense=4, tables=tables)


def _dcn(table_rows: list[int], large: dict[str, Any]) -> JobWorkload:
    """DLRM-DCNv2 on MLPerf's multi-hot files. Tables of over a million rows get `large`."""
    columns = tuple(
        IdColumn(f"C{i + 1}", rows, "row", ids_per_bag)
        for i, (rows, (_, ids_per_bag)) in enumerate(zip(table_rows, MLPERF_TABLES, strict=True))
    )
    return JobWorkload(
        config="configs/mlperf_dcnv2.yaml",
        file_type="npz",
        columns=columns,
        batch_size=8192,
        rows=2**23,
        tables={
            c.name: {"rows": c.distinct} | (large if c.distinct > 10**6 else {}) for c in columns
        },
        overrides=("train.precision=bfloat16",),
    )


_CACHED = WORKLOADS["dcn-cached"]
JOBS = {
    "criteo-tsv": CRITEO,
    "criteo-parquet": replace(CRITEO, file_type="parquet"),
    "uuids-csv": _other_schema(
        "csv", *(IdColumn(f"id{i}", 10 ** (2 + i), "uuid") for i in range(6))
    ),
    "integers-parquet": _other_schema(
        "parquet", *(IdColumn(f"id{i}", 10 ** (2 + i % 6), "integer") for i in range(18))
    ),
    "lists-parquet": _other_schema(
        "parquet",
        IdColumn("user", 10**7, "integer"),
        IdColumn("history", 10**6, "integer", ids_per_bag=20),
        IdColumn("tags", 1000, "hex", ids_per_bag=5),
    ),
    "dcn-cached": _dcn(
        [feature.rows for feature in _CACHED.features],
        {"placement": "cached", "cache_fraction": _CACHED.cache_fraction},
    ),
    "dcn-full": _dcn([rows for rows, _ in MLPERF_TABLES], {}),
}
