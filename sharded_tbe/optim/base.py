"""What every fused optimizer has, and how to write one."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from typing import Any, ClassVar, Literal, TypeAlias

import torch
import triton.language as tl

from sharded_tbe.errors import InvalidValueError

Tile: TypeAlias = tl.tensor
State: TypeAlias = Mapping[str, Literal["row", "element"]]

_INPUTS = 3  # The parameters of `update` before its state: w, g and dim.


@dataclass(frozen=True)
class Optimizer:
    """The base of every optimizer. `max_gradient` clips each element of the output's gradient.

    A subclass is a frozen dataclass that names its `state` and defines a static method

        update(w, g, dim, *state, *numbers) -> (w, *state)

    It gets a tile of rows `w` and their summed gradients `g`, both `[rows, width]` in fp32 with
    zeros in the columns past `dim`. "element" state has that shape and "row" state is
    `[rows, 1]`; all of it starts at zero. Each further parameter is filled, as a float, from
    the entry of its name in `numbers(step)` or else from the attribute of its name.

    The one function is compiled by Triton for the GPU and run on torch tensors on the CPU, so
    it keeps to arithmetic and `tl.sum`, `sqrt`, `exp`, `log`, `abs`, `floor`, `where`, `minimum`
    and `maximum`. It may call other functions of its module that do the same.
    """

    lr: float = 0.01
    _: KW_ONLY
    max_gradient: float | None = None

    config_name: ClassVar[str | None] = None  # Its name in a job's YAML file, and in `bench`.
    fbgemm_name: ClassVar[str | None] = None  # Its member of FBGEMM's `EmbOptimType`.
    state: ClassVar[State] = {}
    update: ClassVar[Callable[..., Any]]

    def __post_init__(self) -> None:
        self._require("lr", 0 <= self.lr < math.inf, "a finite number, at least 0")
        self._require("max_gradient", self.max_gradient is None or self.max_gradient > 0, "above 0")
        for name in {"eps", "weight_decay", "max_norm", "eta"} & {f.name for f in fields(self)}:
            self._require(name, getattr(self, name) >= 0, "at least 0")

    def numbers(self, step: int) -> dict[str, float]:
        """Arguments of `update` that are worked out once for each step. The first step is 1.

        In a module that a CUDA graph has captured, `step` and `self.lr` are tensors here.
        """
        return {"step": step}

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InvalidValueError(
                f"{type(self).__name__}: {name} must be {expected}, not {getattr(self, name)!r}"
            )

    def _arguments(self, step: int) -> tuple[float, ...]:
        return tuple(map(float, self._values(step)))

    def _values(self, step: int) -> list[Any]:
        numbers = self.numbers(step)
        names = _parameters(type(self).update)[_INPUTS + len(self.state) :]
        return [numbers[name] if name in numbers else getattr(self, name) for name in names]

    @property
    def _needs_summary(self) -> bool:
        """Whether the result of `_summary` can change an update, so that it has to be saved."""
        return False

    def _summary(
        self, step: int, state: Mapping[str, torch.Tensor], last: torch.Tensor | None
    ) -> torch.Tensor | None:
        """A device scalar drawn from all per-row state: `update`'s last argument, `summary`."""
        return None


@cache
def _parameters(update: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(update).parameters if name != "summary")
