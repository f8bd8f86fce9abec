"""Reading the files that users hand to the planner."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import yaml

from planners.spec import validated
from sharded_tbe._util.documents import parse_yaml
from sharded_tbe.errors import FileError, InvalidValueError, MissingFileError

T = TypeVar("T")


def read_yaml(path: str | Path, kind: type[T], noun: str) -> T:
    """Load a YAML file as a `kind`. An error names the file, and calls it a `noun`."""
    return _read(path, parse_yaml, kind, noun)


def read_json(path: str | Path, kind: type[T], noun: str) -> T:
    """Load a JSON file as a `kind`. An error names the file, and calls it a `noun`."""
    return _read(path, json.load, kind, noun)


def _read(path: str | Path, parse: Callable[[IO[bytes]], Any], kind: type[T], noun: str) -> T:
    complaint = f"{path} is not a valid {noun}"
    try:
        with open(path, "rb") as file:
            data = parse(file)
    except FileNotFoundError:
        raise MissingFileError(f"the {noun} {path} does not exist") from None
    except OSError as error:
        raise FileError(f"cannot read the {noun} {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"{complaint}: {error}") from None
    if data is None:
        raise InvalidValueError(f"{complaint}: it is empty")
    return validated(kind, data, complaint)
