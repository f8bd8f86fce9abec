"""Pydantic's findings about a job's settings, as messages that name the key."""

import difflib
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.fields import quoted

MAX_PROBLEMS = 10
MAX_KEY_CHARS = 80


def explain(source: str, error: ValidationError, schema: type[BaseModel]) -> InvalidValueError:
    """The error to raise when the settings from `source` do not fit `schema`."""
    found = error.errors()
    problems = [_describe(problem, schema) for problem in found[:MAX_PROBLEMS]]
    if len(found) > MAX_PROBLEMS:
        problems.append(f"and {len(found) - MAX_PROBLEMS} more")
    separator = "\n  " if len(problems) > 1 else " "
    return InvalidValueError(separator.join([f"{source}:", *problems]))


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The schema classes that a field's type mentions."""
    if inner := get_args(annotation):
        return [section for part in inner for section in sections_in(part)]
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return []


def _describe(problem: Mapping[str, Any], schema: type[BaseModel]) -> str:
    location = [str(part)[:MAX_KEY_CHARS] for part in problem["loc"] if part != "[key]"]
    if problem["type"] == "extra_forbidden":
        *parents, key = location
        known = _keys_at(parents, schema)
        close = difflib.get_close_matches(key.lower(), known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(known)}"
        cause = f"unknown key; {hint}"
    elif problem["type"] == "missing":
        cause = "this key is required"
    elif problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif problem["type"] == "model_type":
        cause = f"expected a mapping of keys to values, not {quoted(problem['input'])}"
    else:
        cause = f"{problem['msg']}, not {quoted(problem['input'])}"
    return f"{'.'.join(location)}: {cause}" if location else cause


def _keys_at(location: list[str], section: type[BaseModel]) -> list[str]:
    """The keys of the section that `location` leads to from `section`."""
    for part in location:
        # A part that is no field is the name of a table or of a feature.
        field = section.model_fields.get(part)
        if field and (inner := sections_in(field.annotation)):
            section = inner[0]
    return list(section.model_fields)
