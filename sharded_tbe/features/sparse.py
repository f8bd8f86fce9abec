"""Columns of ids, and of lists of ids: what each value stands for, and then its table rows."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sharded_tbe.features import ids, lists
from sharded_tbe.features.arrays import BadValueError, decoded, reading_items, refuse, to_numpy
from sharded_tbe.features.bags import Bags, even_offsets, offsets_of
from sharded_tbe.features.ids import TableRows, TableSize
from sharded_tbe.features.numbers import numbers_among
from sharded_tbe.features.recipe import SparseRecipe
from sharded_tbe.features.text import NO_TEXT, Text, is_text

# How pandas and spreadsheets write the booleans that Arrow and Spark write in lower case.
CAPITALIZED_BOOLEANS = ("True", "False", "TRUE", "FALSE")
USUAL_PADDING = -1
LARGEST_EXACT_FLOAT = 2**53


class JoinedColumnsError(Exception):
    """Joined columns call for a warning, which must name a feature. Convert them one by one."""


def to_bags(column: pa.Array, recipe: SparseRecipe) -> Bags:
    """The table rows that each value of a column names."""
    return _to_bags(column, recipe, recipe.rows)


def joined_to_bags(joined: pa.Array, features: Sequence[SparseRecipe]) -> list[Bags]:
    """`to_bags` for features that differ only in column and table, whose columns are joined."""
    sizes = np.array([feature.rows for feature in features]).repeat(len(joined) // len(features))
    return _to_bags(joined, features[0], sizes).split(len(features))


def count_ids(column: pa.Array, recipe: SparseRecipe) -> int:
    """The values that `to_bags` would convert, found without splitting any text.

    Missing ids count, and so do those beyond `max_length`, since they cost as much as others.
    """
    if pa.types.is_nested(column.type):
        return len(column.flatten())
    if recipe.separator and is_text(column):
        return len(column) + (pc.sum(pc.count_substring(column, recipe.separator)).as_py() or 0)
    return len(column)


def _to_bags(column: pa.Array, recipe: SparseRecipe, size: TableSize) -> Bags:
    is_nested = pa.types.is_nested(column.type)
    if recipe.separator:
        if not is_nested:
            text = Text.of(decoded(column))
            text = text.trimmed() if recipe.trim else text
            column = lists.split(text.without(recipe.missing), recipe.separator)
        return _bags_of_lists(column, recipe, size)
    if recipe.list_column is False:
        return _bags_of_ids(_only_items(column, recipe) if is_nested else column, recipe, size)
    if recipe.list_column and not is_nested:
        return _bags_of_lists(_lists_of_one(column, recipe), recipe, size)
    return (_bags_of_lists if is_nested else _bags_of_ids)(column, recipe, size)


def _only_items(column: pa.Array, recipe: SparseRecipe) -> pa.Array:
    """Lists as the single ids that a feature was trained on. An empty list is a missing id."""
    lengths = to_numpy(pc.list_value_length(column).fill_null(0))
    cause = f"has several ids, but feature {recipe.name!r} was trained on one id in each row"
    refuse(column, lengths > 1, cause)
    return column.flatten().take(pa.array(offsets_of(lengths)[:-1], mask=lengths == 0))


def _lists_of_one(column: pa.Array, recipe: SparseRecipe) -> pa.Array:
    """Single values as the lists that a feature was trained on.

    Text is refused unless it is missing, since nothing tells one id from a list such as `5|6`.
    """
    column = decoded(column)
    if is_text(column) or column.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        text = Text.of(column)
        text = text.trimmed() if recipe.trim or recipe.ids != "verbatim" else text
        refuse(
            column,
            text.without(recipe.missing).nonempty().is_valid(),
            f"is text, but feature {recipe.name!r} was trained on lists and has no `separator`. "
            "Give each row a list: in a list column of Parquet, as a list in Python, or over HTTP "
            f"as the inputs '{recipe.column}.values' and '{recipe.column}.lengths'",
        )
    return pa.FixedSizeListArray.from_arrays(column, 1)


def _bags_of_ids(column: pa.Array, recipe: SparseRecipe, size: TableSize) -> Bags:
    """A missing id reads row 0, unless `modulo` gives that row to real ids."""
    rows, present = _to_rows(column, recipe, size, in_list=False)
    if recipe.ids == "modulo" and not present.all():
        return Bags(rows[present], offsets_of(present))
    return Bags.even(rows)


def _bags_of_lists(column: pa.Array, recipe: SparseRecipe, size: TableSize) -> Bags:
    """A missing id is dropped from its bag, and a missing list is an empty bag."""
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        offsets = even_offsets(len(column), column.type.list_size)
    else:
        offsets = offsets_of(to_numpy(pc.list_value_length(column).fill_null(0)))
    if isinstance(size, np.ndarray):
        size = size.repeat(np.diff(offsets))
    with reading_items(offsets):
        rows, present = _to_rows(column.flatten(), recipe, size, in_list=True)
    if not present.all():
        rows, offsets = rows[present], offsets_of(present)[offsets]
    bags = Bags(rows, offsets)
    return bags.last(recipe.max_length) if recipe.max_length else bags


def _to_rows(
    column: pa.Array, recipe: SparseRecipe, size: TableSize, *, in_list: bool
) -> TableRows:
    is_joined = isinstance(size, np.ndarray)
    if (
        not is_joined
        and pa.types.is_dictionary(column.type)
        and 0 < len(column.dictionary) < len(column)
    ):
        with suppress(BadValueError):  # It is found again below if a row has it.
            rows, present = _to_rows(column.dictionary, recipe, size, in_list=in_list)
            codes = to_numpy(column.indices.cast(pa.int64()).fill_null(len(rows)))
            return TableRows(np.append(rows, 0).take(codes), np.append(present, False).take(codes))
    column = decoded(column)
    if recipe.ids == "modulo" and pa.types.is_integer(column.type):
        column = without_numbers(column, recipe.missing)
        if in_list and (pc.min(column).as_py() or 0) < 0:
            _warn_of_padding(pc.equal(column, USUAL_PADDING), recipe, is_joined)
        return ids.rows_of_integers(column, size)
    text = _to_text(column, recipe)
    if in_list and text.may_start_with("-"):
        _warn_of_padding(pc.equal(text.array, str(USUAL_PADDING)), recipe, is_joined)
    return ids.rows_of_text(text, size, recipe.ids)


def _to_text(column: pa.Array, recipe: SparseRecipe) -> Text:
    """The ids in the one spelling that is hashed, with null for missing ones."""
    text = Text.of(column)
    if recipe.ids == "verbatim":
        return (text.trimmed() if recipe.trim else text).without(recipe.missing)
    if pa.types.is_integer(column.type):
        return _without_numerals(text, recipe.missing)
    text = text.trimmed().without(recipe.missing)
    if is_text(column):
        lists.refuse_printed_lists(text)
        _refuse_printed_floats(text)
    text = tidied_without(text, recipe.missing)
    if (is_boolean := text.find(CAPITALIZED_BOOLEANS)) is not None:
        text = Text(pc.if_else(is_boolean, pc.ascii_lower(text.array), text.array))
    return text


def tidied_without(text: Text, missing: tuple[str, ...]) -> Text:
    """Tidies ids that hold no `missing` word as they are, and drops those that then spell one."""
    if (tidy := ids.tidied(text)) is not text:
        text = tidy.without(missing)
    return _without_numerals(text, missing)


def _refuse_printed_floats(text: Text) -> None:
    """Raise for ids that went through a float, and may have lost digits there."""
    if not text.has_any(".") or not text.may_start_with("0123456789-"):
        return
    cause = (
        "looks like an id that was stored as a float, which keeps 15 digits. Export the ids as "
        "integers or text, or set data.ids=verbatim to use them as they are"
    )
    # This is how Spark and Java print a float from ten million on.
    refuse(text.array, pc.match_substring_regex(text.array, r"^-?\d\.\d+E\d+$"), cause)
    is_long = pc.match_substring_regex(text.array, r"^-?\d{16,}\.0+$")
    if is_long.true_count:
        values = pc.if_else(is_long, text.array, "0").cast(pa.float64())
        refuse(text.array, pc.greater(pc.abs(values), float(LARGEST_EXACT_FLOAT)), cause)


def without_numbers(column: pa.Array, words: tuple[str, ...]) -> pa.Array:
    """A column of integers, with null in place of those that `words` name."""
    limits = np.iinfo(str(column.type))
    numbers = [number for number in _integers_among(words) if limits.min <= number <= limits.max]
    if not numbers:
        return column
    found = pc.is_in(column, pa.array(numbers, column.type))
    return pc.if_else(found, pa.scalar(None, column.type), column)


def _without_numerals(text: Text, words: tuple[str, ...]) -> Text:
    """Tidied ids, with null in place of every spelling of the integers that `words` name."""
    numbers = _integers_among(words)
    text = text.without([str(number) for number in numbers])
    if not numbers or not text.may_start_with("0"):
        return text
    is_padded = pc.match_substring_regex(text.array, f"^0+({'|'.join(map(str, numbers))})$")
    return Text(pc.if_else(is_padded, NO_TEXT, text.array))


def _integers_among(words: tuple[str, ...]) -> list[int]:
    return [int(number) for number in numbers_among(words) if number == int(number)]


def _warn_of_padding(is_padding: pa.Array, recipe: SparseRecipe, is_joined: bool) -> None:
    if is_padding.true_count:
        if is_joined:
            raise JoinedColumnsError
        warnings.warn(
            f"the lists of feature {recipe.name!r} hold {USUAL_PADDING}, which is read as an id. "
            f"If it is padding, set data.features.{recipe.name}.missing to [{USUAL_PADDING}]",
            stacklevel=1,
        )
