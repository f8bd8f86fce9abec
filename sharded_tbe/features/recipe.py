"""The plain data that says how raw columns become a model's inputs."""

from dataclasses import dataclass
from typing import Literal

IdMode = Literal["hash", "verbatim", "modulo"]
DenseTransform = Literal["log", "none"]
DecimalMark = Literal[".", ","]
# What a job's rows come from. The defaults of its recipe depend on that.
FileKind = Literal["text", "parquet", "npy"]
SourceKind = FileKind | Literal["synthetic"]


@dataclass(frozen=True, kw_only=True)
class SparseRecipe:
    """How one column becomes rows of a table."""

    name: str
    column: str
    rows: int  # The size of the table.
    ids: IdMode = "hash"
    missing: tuple[str, ...] = ()  # What stands for no id, besides null and empty text.
    trim: bool = False  # Whether white space around a value is no part of it, even if verbatim.
    separator: str | None = None  # What splits a text value into a list.
    max_length: int | None = None  # How many ids stay, from the end of a list.
    # Whether training's column had a list in each row, and not an id or text. With None, as in
    # training itself, the type of each column decides.
    list_column: bool | None = None

    def __post_init__(self) -> None:
        if self.separator == "" or (self.max_length is not None and self.max_length < 1):
            raise ValueError(f"feature {self.name!r} has an empty separator or max_length")


@dataclass(frozen=True, kw_only=True)
class DenseRecipe:
    """How the numeric columns become the model's dense input."""

    columns: tuple[str, ...] = ()
    transform: DenseTransform = "log"
    missing: tuple[str, ...] = ()  # What stands for no number, besides null and empty text.
    decimal: DecimalMark = "."


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that training and serving must agree on, to give a raw row the same inputs."""

    dense: DenseRecipe
    sparse: tuple[SparseRecipe, ...]

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, each once."""
        sparse = (feature.column for feature in self.sparse)
        return list(dict.fromkeys([*self.dense.columns, *sparse]))
