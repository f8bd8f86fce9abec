"""Reading and writing saved plans and profiles."""

import json
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


def read_document(path: str | Path, model: type[Model], what: str, is_json: bool = False) -> Model:
    """Load a JSON or YAML file as `model`, or raise one message that names the file."""
    try:
        with open(path, "rb") as file:
            if is_json:
                return model.model_validate(json.load(file))
            return model.model_validate(yaml.load(file, _Loader))
    except (yaml.YAMLError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a valid {what}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the whole file"
        raise ValueError(
            f"{path} is not a valid {what}: {key}: {first['msg'].removeprefix('Value error, ')}"
        ) from None


def write_text(path: str | Path, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
