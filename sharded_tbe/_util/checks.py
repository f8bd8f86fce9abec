"""Checks of users' arguments. Each raises a message that starts with `what` was wrong."""

import difflib
import operator
from collections.abc import Collection, Iterable
from typing import Any, get_args

from sharded_tbe.errors import InvalidValueError


def check_choice(what: str, value: object, choices: Any) -> None:
    """Raise unless `value` is a member of the Literal type `choices`."""
    if value not in get_args(choices):
        names = ", ".join(map(repr, get_args(choices)))
        raise InvalidValueError(f"{what} must be one of {names}, not {value!r}")


def check_count(what: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or raise unless it is a whole number in [low, high]."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        raise InvalidValueError(
            f"{what} must be a whole number from {low:,} to {high:,}, not {value!r}"
        )
    return operator.index(value)


def check_fraction(what: str, value: float) -> None:
    """Raise unless `value` is in (0, 1]."""
    if not 0 < value <= 1:
        raise InvalidValueError(f"{what} must be above 0 and at most 1, not {value}")


def check_names(what: str, names: Iterable[str], known: Collection[str], noun: str) -> None:
    """Raise for the first of `names` that is not a `known` one. `noun` says what they name."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise InvalidValueError(f"{what} names {noun} {name!r}, which does not exist; {hint}")
