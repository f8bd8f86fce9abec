"""Launches Triton kernels cheaply, and on request checks their every access.

Triton's own launcher inspects each argument's value, which costs tens of microseconds a call and
compiles again when a count or an address changes its divisibility. Here a kernel is compiled for
the argument types and constants alone.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Annotations of kernel parameters. `int` is 32 bits wide and `float` is fp32.
Ptr: TypeAlias = tl.tensor  # a tensor, or None
Aligned: TypeAlias = tl.tensor  # a tensor, or nested tuples of them, at multiples of 16 bytes
Long: TypeAlias = tl.tensor  # a 64-bit integer
Tile: TypeAlias = tl.tensor  # a value inside a kernel

NO_FAULT = tl.constexpr(2**62)

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
}


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Bound:
    """A tuple of long-lived arguments, with its addresses and types looked up once."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.value = value
        types: list[Any] = []
        self.raw = _lower(value, types)
        self.types = repr(types)


def _lower(values: tuple[Any, ...], types: list[Any]) -> tuple[Any, ...]:
    """Replace tensors with their addresses, and note in `types` what the code depends on."""
    raw: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is torch.Tensor:
            types.append(value.dtype)
            value = value.data_ptr()
        elif kind is int or kind is float or value is None:
            types.append(kind)
        elif kind is Bound:
            types.append(value.types)
            value = value.raw
        elif isinstance(value, tuple):
            types.append(len(value))
            value = _lower(value, types)
        else:  # a subclass of Tensor
            types.append(value.dtype)
            value = value.data_ptr()
        raw.append(value)
    return tuple(raw)


def _map(leaf: Callable[[Any, Any], Any], value: Any, path: tuple[Any, ...], by_name: bool) -> Any:
    """Apply `leaf(value, path)` through nested tuples; paths hold field names if `by_name`."""
    if isinstance(value, Bound):
        value = value.value
    if not isinstance(value, tuple):
        return leaf(value, path)
    fields = getattr(value, "_fields", None)
    steps = fields if fields and by_name else range(len(value))
    items = [_map(leaf, v, (*path, step), by_name) for step, v in zip(steps, value, strict=True)]
    return type(value)(*items) if fields else tuple(items)


class Kernel:
    """Decorates a Triton kernel whose `tl.constexpr` parameters come last."""

    def __init__(self, fn: Callable[..., None]) -> None:
        self.name = fn.__name__.lstrip("_")
        self.jit = triton.jit(fn)
        self.parameters = {k: v for k, v in fn.__annotations__.items() if k != "return"}
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, grid: int, *args: Any, warps: int = 4, checked: bool = False, **constants: Any
    ) -> None:
        """Run `grid` programs on the current stream. With none the kernel is still compiled, so
        that the first batch to need it does not wait for that."""
        if checked:
            return self._run_checked(grid, args, warps, constants)
        if INTERPRETED:
            self.jit[(grid,)](*_map(lambda value, _: value, args, (), False), **constants)
            return
        device = torch._C._cuda_getDevice()
        key = [device, warps, *constants.values()]
        raw = _lower(args, key)
        found = self.compiled.get(tuple(key))
        if found is None:
            kernel = self.compile(args, warps, constants)
            found = kernel.run, kernel.function, kernel.packed_metadata, kernel  # `run` loads it
            self.compiled[tuple(key)] = found
        if grid:  # The three Nones are for a profiler's metadata and hooks.
            stream = torch._C._cuda_getCurrentRawStream(device)
            found[0](grid, 1, 1, stream, *found[1:3], None, None, None, *raw, *constants.values())

    def compile(
        self, args: tuple[Any, ...], warps: int, constants: dict[str, Any], target: Any = None
    ) -> Any:
        annotations = list(self.parameters.values())
        fixed: dict[Any, Any] = dict(constants)
        hints = {}

        def describe(value: Any, path: tuple[int, ...]) -> str:
            if value is None:
                fixed[path] = None
                return "constexpr"
            if isinstance(value, torch.Tensor):
                if annotations[path[0]] == "Aligned":
                    hints[path] = [["tt.divisibility", 16]]
                return _POINTERS[value.dtype]
            if isinstance(value, float):
                return "fp32"
            return "i64" if annotations[path[0]] == "Long" else "i32"

        types = [*_map(describe, args, (), False), *["constexpr"] * len(constants)]
        source = ASTSource(self.jit, dict(zip(self.parameters, types, strict=True)), fixed, hints)
        # Left to itself, ptxas spills so that two programs of 32 warps could share an SM.
        options = {"num_warps": warps, "maxnreg": 64 if warps == 32 else None}
        return triton.compile(source, target, options)

    def _run_checked(
        self, grid: int, args: tuple[Any, ...], warps: int, constants: dict[str, Any]
    ) -> None:
        """Pair each tensor with a record of (size, faulty index) for `access.guard`."""
        records: dict[str, torch.Tensor] = {}
        device = "cpu" if INTERPRETED else "cuda"

        def pair(value: Any, path: tuple[Any, ...]) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            record = torch.tensor([value.numel(), NO_FAULT.value], device=device)
            records[".".join(map(str, path))] = record
            return value, record

        names: Iterator[str] = iter(self.parameters)
        self(grid, *[_map(pair, a, (next(names),), True) for a in args], warps=warps, **constants)
        for name, record in records.items():
            size, index = record.tolist()
            if index != NO_FAULT.value:
                raise IndexError(
                    f"kernel {self.name} reached for element {index:,} of {name}, "
                    f"which has {size:,}"
                )
