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


def refuse_url(value: object) -> object:
    """`value`, unless it is a URL, which `Path` would take for the local folder s3:/bucket."""
    if isinstance(value, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", value):
        raise ValueError(
            f"{quoted(value)} is a URL, and only local paths can be used. Mount it, or copy it"
        )
    return value


def _expanded(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path cannot hold a null character")
    return Path(os.path.expanduser(path))


# A path in which `~` stands for the home folder.
UserPath = Annotated[Path, BeforeValidator(refuse_url), AfterValidator(_expanded)]
