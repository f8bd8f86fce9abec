"""From a YAML file and `key=value` overrides to a checked job."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from sharded_tbe.jobs.config.job import Job

PACKAGE = Path(__file__).parent.parent
MAX_PROBLEMS = 10


class _Loader(yaml.SafeLoader):
    """Reads every key as text, refuses a repeated key, and takes `1e-8` for a number."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def load_job(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Job:
    """Read a job. `configs/NAME.yaml` names a shipped config where no such file exists."""
    path = _locate(Path(path))
    try:
        with path.open("rb") as file:
            tree = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(tree, dict):
        raise ValueError(f"{path} must hold a mapping with the keys data and tables")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise ValueError(f"expected key=value, such as train.epochs=2, not {override!r}")
        tree = _with_value(tree, key.split("."), _parse(key, text), key)
    try:
        return Job.model_validate(tree)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        if len(problems) > MAX_PROBLEMS:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more"]
        separator = "\n  " if len(problems) > 1 else " "
        raise ValueError(separator.join([f"{path}:", *problems])) from error


def _locate(path: Path) -> Path:
    places = [path]
    if path.parent == Path("configs"):
        places += [PACKAGE / path, PACKAGE.parent / path]  # in a wheel, in a checkout
    for place in places:
        if place.exists():
            return place
    raise FileNotFoundError(f"there is no config file {path}")


def _parse(key: str, text: str) -> Any:
    """An override's value. A scalar stays text for the schema to convert, so a path is intact."""
    if text == "null" or ".options." in key or (text[:1], text[-1:]) in (("[", "]"), ("{", "}")):
        try:
            return yaml.load(text, _Loader)
        except yaml.YAMLError as error:
            raise ValueError(f"the value of {key} is not valid YAML: {error}") from error
    return text


def _with_value(tree: Any, keys: list[str], value: Any, name: str) -> Any:
    """A copy of `tree` with one value set; YAML aliases may share the original's mappings."""
    if not keys:
        return value
    if tree is None:
        tree = {}
    if not isinstance(tree, dict):
        raise ValueError(f"cannot set {name}: {tree!r} has no key {keys[0]!r}")
    return {**tree, keys[0]: _with_value(tree.get(keys[0]), keys[1:], value, name)}


def _describe(problem: Mapping[str, Any]) -> str:
    location = [str(part) for part in problem["loc"] if part != "[key]"]
    if problem["type"] == "extra_forbidden":
        known = _keys(location[:-1])
        close = difflib.get_close_matches(location[-1].lower(), known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(known)}"
        cause = f"unknown key; {hint}"
    elif problem["type"] == "missing":
        cause = "this key is required"
    elif problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif problem["type"] == "model_type":
        cause = f"expected a mapping of keys to values, not {problem['input']!r}"
    else:
        cause = f"{problem['msg']}, not {problem['input']!r}"
    return f"{'.'.join(location)}: {cause}" if location else cause


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The schema classes that a field's type mentions."""
    if inner := get_args(annotation):
        return [section for part in inner for section in sections_in(part)]
    return [annotation] if isinstance(annotation, type(BaseModel)) else []  # type: ignore[list-item]


def _keys(location: list[str]) -> list[str]:
    section: type[BaseModel] = Job
    for part in location:
        if part in section.model_fields:  # else a table's name
            section = next(iter(sections_in(section.model_fields[part].annotation)), section)
    return list(section.model_fields)
