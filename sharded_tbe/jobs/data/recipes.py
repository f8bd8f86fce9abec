"""A job's `data` settings as a recipe."""

from collections.abc import Mapping
from typing import Literal

from sharded_tbe.features.recipe import DenseRecipe, Recipe, SparseRecipe
from sharded_tbe.jobs.config.data import MISSING_WORDS, DataConfig

FileKind = Literal["text", "parquet", "npy"]


def recipe_for(kind: FileKind, config: DataConfig, features: Mapping[str, int]) -> Recipe:
    """The recipe for one kind of file, on which the defaults depend."""
    is_prepared = kind == "npy"

    def missing(is_text: bool) -> tuple[str, ...]:
        # Other files have a null of their own, so `NA` in them is a value unless the user says not.
        return tuple(config.missing) if is_text or config.missing != MISSING_WORDS else ()

    dense = DenseRecipe(
        columns=tuple(config.dense_columns),
        transform=config.dense_transform or ("none" if is_prepared else "log"),
        missing=missing(kind == "text"),
        decimal=(config.decimal or ".") if kind == "text" else ".",
    )
    sparse = []
    for name, rows in features.items():
        feature = config.feature(name)
        is_text = kind == "text" or feature.separator is not None
        sparse.append(
            SparseRecipe(
                name=name,
                column=feature.column or name,
                rows=rows,
                ids=feature.ids or config.ids or ("modulo" if is_prepared else "hash"),
                missing=missing(is_text) if feature.missing is None else tuple(feature.missing),
                trim=kind == "text",
                separator=feature.separator,
                max_length=feature.max_length,
            )
        )
    return Recipe(dense=dense, sparse=tuple(sparse))
