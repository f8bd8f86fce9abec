"""What jobs' and planners' YAML and JSON files share: how they are parsed and validated."""

import fnmatch
import re
from collections.abc import Collection
from typing import IO, Annotated, Any

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    ValidatorFunctionWrapHandler,
    field_validator,
)

_INTEGER, _FLOAT, _NULL, _TEXT = (
    f"tag:yaml.org,2002:{name}" for name in ("int", "float", "null", "str")
)


def _whole_size(value: object) -> object:
    # pydantic reads a size from the start of the text and ignores the rest, so `80%` is 80 bytes.
    if isinstance(value, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", value):
        raise ValueError(f"expected a size such as 40GiB or 1.5GB, not {value!r:.80}")
    return value


# A number of bytes, or text such as `40GiB`.
Size = Annotated[ByteSize, BeforeValidator(_whole_size)]


def refuse_truth_as_number(given: object, parsed: object) -> None:
    """Raise if validation has taken `true` for 1 or `false` for 0, in a list too."""
    if isinstance(given, list | tuple) and isinstance(parsed, list | tuple):
        for pair in zip(given, parsed, strict=False):
            refuse_truth_as_number(*pair)
    elif isinstance(given, bool) and not isinstance(parsed, bool):
        raise ValueError(f"expected a number, not {str(given).lower()}")


class Section(BaseModel):
    """A frozen record that refuses unknown keys. The docstring under a field describes it."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _typed_strictly(cls, given: object, validate: ValidatorFunctionWrapHandler) -> object:
        parsed = validate(given)
        refuse_truth_as_number(given, parsed)
        return parsed


class _Loader(yaml.SafeLoader):
    """Reads every key as text, refuses a repeated key, and reads numbers as YAML 1.2 does."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = _TEXT
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        # YAML 1.1 takes 1:30 for 90.
        return _TEXT if tag in (_INTEGER, _FLOAT) and ":" in value else tag

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        # YAML 1.1 takes 0512 for octal.
        is_decimal = re.fullmatch(r"[-+]?[\d_]+", node.value)
        return int(node.value.replace("_", "")) if is_decimal else self.construct_yaml_int(node)


_Loader.add_constructor(_INTEGER, _Loader.construct_integer)
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(source: str | IO[bytes], text_keys: Collection[str] = (), key: str = "") -> Any:
    """Plain data from YAML text or an open file. Raises `yaml.YAMLError`.

    `text_keys` are patterns of dotted keys that hold symbols and words. The items of such a list
    stay as they were typed, even `007`. Such a key is null only if it says so, since YAML swallows
    `#` and `~`. `source` is the value of `key`, or by default a whole file.
    """
    loader = _Loader(source)
    try:
        root = loader.get_single_node()
        if root is None:
            return None
        _keep_text(root, key, text_keys, seen=set())
        return loader.construct_document(root)
    finally:
        loader.dispose()


def _keep_text(node: yaml.Node, key: str, text_keys: Collection[str], seen: set[int]) -> None:
    if isinstance(node, yaml.MappingNode):
        # Aliases can lead to one mapping a vast number of times.
        if id(node) not in seen:
            seen.add(id(node))
            for name, value in node.value:
                inner = key if name.value == "<<" else f"{key}.{name.value}".lstrip(".")
                _keep_text(value, inner, text_keys, seen)
    elif any(fnmatch.fnmatchcase(key, pattern) for pattern in text_keys):
        if node.tag == _NULL and node.value.lower() != "null":
            problem = f"{key} has no value: put a symbol such as # or ~ in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                if isinstance(item, yaml.ScalarNode):
                    item.tag = _TEXT
