"""Writes docs/config.md from the schema: `python -m sharded_tbe.jobs.reference`."""

import json
import types
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.config.problems import sections_in

INTRODUCTION = """\
# YAML reference

Every key of a job's file; [jobs.md](jobs.md) shows them in use. `NAME` is a name of your own.
`python -m sharded_tbe.jobs.reference > docs/config.md` writes this page from the schema.
"""
TYPE_NAMES = {
    "int": "integer",
    "float": "number",
    "str": "text",
    "bool": "boolean",
    "Path": "path",
    "ByteSize": "size",
    "NoneType": "`null`",
    "dict": "mapping",
}


def _type(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (typing.Union, types.UnionType):
        return ", ".join(map(_type, parts))
    if origin is typing.Annotated:
        return _type(parts[0])
    if origin in (list, tuple):
        return f"list of {_type(parts[0])}"
    return TYPE_NAMES[(origin or annotation).__name__]


def _default(field: FieldInfo) -> str:
    if isinstance(field.json_schema_extra, dict):
        return str(field.json_schema_extra["default"])
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return f"`{json.dumps(value)}`"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _heading(section: type[BaseModel], path: str) -> str:
    level = "###" if "." in path.removesuffix(".NAME") else "##"
    title = f"`{path}`" if path else "Top level"
    summary, _, _ = (section.__doc__ or "").partition("\n\n")
    return f"{level} {title}\n\n{_one_line(summary)}\n"


def _section(section: type[BaseModel], path: str) -> Iterator[str]:
    """The heading and the table of the section at `path`, then those of the sections in it."""
    rows: list[str] = []
    inner: list[str] = []
    for key, field in section.model_fields.items():
        if sections := sections_in(field.annotation):
            named = ".NAME" if typing.get_origin(field.annotation) is dict else ""
            inner += _section(sections[0], f"{path}.{key}{named}".lstrip("."))
        else:
            meaning = _one_line(field.description or "").replace("|", "\\|")
            rows.append(f"| `{key}` | {_type(field.annotation)} | {_default(field)} | {meaning} |")
    yield _heading(section, path)
    if rows:
        yield "\n".join(["| key | type | default | meaning |", "|---|---|---|---|", *rows, ""])
    yield from inner


def reference() -> str:
    return "\n".join([INTRODUCTION, *_section(Job, "")])


if __name__ == "__main__":
    print(reference(), end="")
