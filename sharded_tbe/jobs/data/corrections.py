"""Data that the first release misread, and that a job now reads in another way."""

import itertools
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from sharded_tbe.features.arrays import decoded
from sharded_tbe.features.numbers import numbers_among
from sharded_tbe.features.recipe import SparseRecipe
from sharded_tbe.features.sparse import CAPITALIZED_BOOLEANS
from sharded_tbe.features.text import Text, is_text
from sharded_tbe.jobs.config.data import MISSING_WORDS, DataConfig
from sharded_tbe.jobs.data.files import Files

# The version of the rules by which files become rows. A job's checkpoints record it.
READING = 2


def differences(source: Files, config: DataConfig) -> Iterator[str]:
    """Why version 1 of the rules may have given other rows."""
    paths = [file.loader.path for file in source.files]
    suffixes = {path.suffix == ".parquet" for path in paths}
    if config.format == "parquet" and len(suffixes) > 1:
        yield "Parquet files whose names do not end in .parquet are now read"
    if any(name.startswith("_") for file in source.files for name in file.loader.partitions):
        yield "partition folders whose names start with _ are now read"
    has_binary_files = len(source.text_files) < len(paths)
    is_own_list = config.missing and config.missing != MISSING_WORDS
    if is_own_list and (has_binary_files or numbers_among(tuple(config.missing))):
        yield "data.missing now applies to every format, and to any spelling of a number"
    if config.decimal == "," and config.dense_columns:
        yield "a point that cannot separate thousands, as in 0.125, is now a decimal point"
    features = source.files[0].loader.recipe.sparse
    for feature in features:
        if feature.separator:
            yield f"missing words are now dropped from the lists of {feature.name!r}, and `7.` is 7"
    sample = _first_rows(source)
    for feature in features:
        if feature.column in sample.schema.names and _has_booleans(sample[feature.column], feature):
            yield f"True and False in {feature.name!r} are now the ids true and false"


def _first_rows(source: Files) -> pa.RecordBatch:
    streams = source.streams(range(source.count()))
    with source.workers, closing(next(streams)) as chunks:
        (chunk,) = itertools.islice((chunk for chunk in chunks if chunk.span), 1)
    return chunk.select(np.arange(chunk.span.start, chunk.span.stop)).read()


def _has_booleans(column: pa.Array, feature: SparseRecipe) -> bool:
    values = decoded(column.flatten() if pa.types.is_nested(column.type) else column)
    if feature.ids != "hash" or not is_text(values):
        return False
    return Text.of(values).trimmed().find(CAPITALIZED_BOOLEANS) is not None
