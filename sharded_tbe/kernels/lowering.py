"""Turns a kernel's arguments into what the compiled code takes, with addresses for tensors.

Walking nested tuples at every launch would be a third of a step's time on the host. So the walk is
done once for each compiled variant, and writes a function without loops, such as:

    def lower(value):
        value_0, value_1, value_2 = value
        if value_0.dtype is expected[0] and type(value_1) is expected[1] and value_2 is None:
            return (value_0.data_ptr(), value_1, None)
"""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

# Given arguments of the types that it was made for, it returns them lowered. Otherwise None.
Lowering = Callable[[tuple[Any, ...]], tuple[Any, ...] | None]


class Bound:
    """A structure of long-lived arguments, whose addresses and types are looked up once."""

    _type_ids: dict[tuple[Any, ...], int] = {}

    def __init__(self, structure: tuple[Any, ...]) -> None:
        source = _Source(structure)
        self.structure = structure
        self.raw = source.compile()(structure)
        self.type_id = self._type_ids.setdefault(source.types(), len(self._type_ids))


def lowering_for(arguments: tuple[Any, ...]) -> Lowering:
    return _Source(arguments).compile()


class _Source:
    """The text of a `Lowering`, written from an example of its arguments."""

    def __init__(self, example: tuple[Any, ...]) -> None:
        self._unpackings: list[str] = []
        self._conditions: list[str] = []
        self._expected: list[Any] = []
        self._result = self._visit(example, "value")

    def types(self) -> tuple[Any, ...]:
        """Equal for all examples that one compiled variant serves."""
        return self._result, *self._expected

    def compile(self) -> Lowering:
        lines = [
            "def lower(value):",
            "    try:",
            *(f"        {line}" for line in self._unpackings),
            f"        if {' and '.join(self._conditions) or True}:",
            f"            return {self._result}",
            # The arguments have another structure, or None in another place.
            "    except (AttributeError, TypeError, ValueError):",
            "        pass",
        ]
        scope: dict[str, Any] = {"expected": tuple(self._expected)}
        exec("\n".join(lines), scope)
        return scope["lower"]

    def _visit(self, value: Any, name: str) -> str:
        """Note what the variable `name` must be like, and return the expression that lowers it."""
        if value is None:
            self._conditions.append(f"{name} is None")
            return "None"
        if isinstance(value, torch.Tensor):
            self._require(f"{name}.dtype is", value.dtype)
            return f"{name}.data_ptr()"
        if isinstance(value, Bound):
            self._require(f"{name}.type_id ==", value.type_id)
            return f"{name}.raw"
        if isinstance(value, tuple):
            names = [f"{name}_{position}" for position in range(len(value))]
            self._unpackings.append(f"[{', '.join(names)}] = {name}")
            items = [self._visit(*pair) for pair in zip(value, names, strict=True)]
            return f"({''.join(f'{item}, ' for item in items)})"
        if isinstance(value, tl.constexpr):
            self._require(f"{name}.value ==", value.value)
        else:
            self._require(f"type({name}) is", type(value))
        return name

    def _require(self, comparison: str, expected: Any) -> None:
        self._conditions.append(f"{comparison} expected[{len(self._expected)}]")
        self._expected.append(expected)
