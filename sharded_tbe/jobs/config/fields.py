"""Types of field that several sections use, and how a message quotes a value."""

import os
import re
import reprlib
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

_QUOTER = reprlib.Repr()
_QUOTER.maxlevel, _QUOTER.maxstring, _QUOTER.maxother = 2, 80, 80


def quoted(value: object) -> str:
    """The `repr` of a user's value, cut short if it is long."""
    return _QUOTER.repr(value)


def matching(pattern: str, expected: str) -> BeforeValidator:
    """A check whose message speaks of `expected`, not of a pattern."""

    def check(value: object) -> object:
        if not isinstance(value, str | int) or not re.fullmatch(pattern, str(value)):
            raise ValueError(f"expected {expected}, not {quoted(value)}")
        return value

    return BeforeValidator(check)


def _expanded(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a null character")
    return Path(os.path.expanduser(path))


# A path in which `~` stands for the home folder.
UserPath = Annotated[Path, AfterValidator(_expanded)]
