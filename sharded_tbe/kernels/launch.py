"""Launches Triton kernels cheaply, and on request checks their every access.

Triton's own launch inspects each argument's value, which costs tens of microseconds per call and
compiles again when a count or an address changes its divisibility. Here a kernel is compiled for
the types of its arguments and for its constants alone.

An argument is a tensor, an int, a float, None, a `tl.constexpr`, or a tuple of those. Related
arguments travel as a NamedTuple, whose fields a kernel reads by name.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from sharded_tbe._util import compat
from sharded_tbe._util.collector import collector_paused
from sharded_tbe.kernels.lowering import Bound, Lowering, lowering_for

# These annotate kernels' parameters and the fields of their structures. An `int` is 32 bits wide,
# and a `float` is fp32. Triton accepts no marker classes, so the launcher goes by their names.
# One that may be None must say `int | None`, or Triton's own launch takes it for a number.
Ptr: TypeAlias = tl.tensor  # A tensor in memory, or None.
Aligned: TypeAlias = tl.tensor  # A tensor whose address is a multiple of 16 bytes.
Long: TypeAlias = tl.tensor  # A 64-bit integer.
Tile: TypeAlias = tl.tensor  # A value inside a kernel: a scalar or a block.
Several: TypeAlias = tl.tuple  # A tuple of like structures, for `tl.static_range`.

ALIGNMENT_BYTES = 16
_NO_FAULT = 2**62
_MOST_WARPS = 32
_POINTER_TYPES = {
    torch.float64: "*fp64",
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


class CheckedTensor(NamedTuple):
    """What a kernel gets in place of each tensor under `check_accesses`."""

    pointer: Ptr
    size: Long
    fault: Ptr  # One element, which receives an index that was out of range.


@cache
def _annotations(definition: Any) -> dict[str, str]:
    """The annotations of a function's parameters or of a class's fields, as they are written."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(definition))).body
    if isinstance(node, ast.FunctionDef):
        return {
            arg.arg: ast.unparse(arg.annotation or ast.Constant(None)) for arg in node.args.args
        }
    fields = [line for line in ast.walk(node) if isinstance(line, ast.AnnAssign)]
    return {ast.unparse(field.target): ast.unparse(field.annotation) for field in fields}


class _Leaf(NamedTuple):
    """Where a value stands among a kernel's arguments."""

    path: compat.ArgumentPath
    name: str  # As the kernel spells it, such as `batch.offsets`.
    annotations: tuple[str, ...]  # Those of its parameter, and of each field on the way.


def _map_leaves(convert: Callable[[Any, _Leaf], Any], value: Any, place: _Leaf) -> Any:
    """Rebuild the nested tuples of `value`, with everything else passed through `convert`."""
    if isinstance(value, Bound):
        value = value.structure
    if not isinstance(value, tuple):
        return convert(value, place)
    named = hasattr(value, "_fields")
    fields = _annotations(type(value)) if named else {str(i): "" for i in range(len(value))}
    items = []
    for position, (name, annotation) in enumerate(fields.items()):
        inner = _Leaf(
            (*place.path, position), f"{place.name}.{name}", (*place.annotations, annotation)
        )
        items.append(_map_leaves(convert, value[position], inner))
    return type(value)(*items) if named else tuple(items)


class _Variant(NamedTuple):
    """A kernel that is compiled for arguments of certain types."""

    lower: Lowering
    launch: Callable[[int, int, tuple[Any, ...]], None]


class Launcher:
    """A Triton kernel, with the code compiled for it so far. Made by `@kernel`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name = function.__name__.lstrip("_")
        self.jit = triton.jit(function)
        self.parameters = _annotations(function)
        # By device, options and constants. Those in one list differ in their arguments' types.
        self.variants: dict[tuple[Any, ...], list[_Variant]] = {}

    def __call__(
        self,
        programs: int,
        *args: Any,
        warps: int = 4,
        registers: int | None = None,
        checked: bool = False,
        **constants: Any,
    ) -> None:
        """Run `programs` programs on the current stream.

        With none the kernel is still compiled, so that the first batch to need it does not wait.
        `registers` is the most that a thread may have, so that more programs fit beside each other.
        """
        if checked:
            self._launch_checked(programs, args, warps, constants)
        elif compat.INTERPRETED or not compat.DIRECT_LAUNCH:
            plain = self._map(lambda value, _: value, args)
            options = {} if compat.INTERPRETED else _options(warps, registers)
            self.jit[(programs,)](*plain, **constants, **options)
        else:
            device = compat.current_device_index()
            values = tuple(constants.values())
            key = device, warps, registers, values
            for variant in self.variants.get(key, ()):
                if (raw := variant.lower(args)) is not None:
                    break
            else:
                # This may run inside a user's capture, which the collection of an old CUDA graph
                # would break. Compiling makes enough garbage to set off a full collection.
                with collector_paused():
                    compiled = self.compile(args, warps, constants, registers=registers)
                    variant = _Variant(lowering_for(args), compat.load_kernel(compiled))
                self.variants.setdefault(key, []).append(variant)
                raw = variant.lower(args)
                assert raw is not None
            if programs:
                variant.launch(programs, compat.current_stream_handle(device), raw + values)

    def compile(
        self,
        args: tuple[Any, ...],
        warps: int,
        constants: dict[str, Any],
        architecture: int | None = None,
        registers: int | None = None,
    ) -> Any:
        """Compile for arguments of these types: for the current GPU, or for `architecture`."""
        fixed: dict[Any, Any] = dict(constants)
        aligned = []

        def type_of(value: Any, leaf: _Leaf) -> str:
            if value is None or isinstance(value, tl.constexpr):
                fixed[leaf.path] = None if value is None else value.value
                return "constexpr"
            if isinstance(value, torch.Tensor):
                if "Aligned" in leaf.annotations:
                    aligned.append(leaf.path)
                return _POINTER_TYPES[value.dtype]
            if isinstance(value, float):
                return "fp32"
            return "i64" if "Long" in leaf.annotations else "i32"

        types = [*self._map(type_of, args), *["constexpr"] * len(constants)]
        signature = dict(zip(self.parameters, types, strict=True))
        options = _options(warps, registers)
        return compat.compile_kernel(self.jit, signature, fixed, aligned, options, architecture)

    def _map(self, convert: Callable[[Any, _Leaf], Any], args: tuple[Any, ...]) -> list[Any]:
        places = [
            _Leaf((position,), name, (annotation,))
            for position, (name, annotation) in enumerate(self.parameters.items())
        ]
        return [_map_leaves(convert, *pair) for pair in zip(args, places, strict=False)]

    def _launch_checked(
        self, programs: int, args: tuple[Any, ...], warps: int, constants: dict[str, Any]
    ) -> None:
        """Launch with every tensor as a `CheckedTensor`, and raise for an index out of range."""
        tensors: dict[str, CheckedTensor] = {}
        device = "cpu" if compat.INTERPRETED else "cuda"

        def with_check(value: Any, leaf: _Leaf) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            fault = torch.tensor([_NO_FAULT], device=device)
            tensors[leaf.name] = CheckedTensor(value, value.numel(), fault)
            return tensors[leaf.name]

        self(programs, *self._map(with_check, args), warps=warps, **constants)
        for name, tensor in tensors.items():
            if (index := int(tensor.fault)) != _NO_FAULT:
                raise IndexError(
                    f"kernel {self.name} reached for element {index:,} of {name}, "
                    f"which has {tensor.size:,}"
                )


def kernel(function: Callable[..., None]) -> Launcher:
    """Decorate a Triton kernel. Its `tl.constexpr` parameters come last, and are given by name."""
    return Launcher(function)


def _options(warps: int, registers: int | None) -> dict[str, Any]:
    return {
        "num_warps": warps,
        # Left to itself, ptxas spills so that two programs of the largest size could share an SM.
        "maxnreg": 64 if warps == _MOST_WARPS else registers,
        # Fused multiply-adds round differently, and Triton's default is not the same in every
        # release.
        "enable_fp_fusion": True,
    }
