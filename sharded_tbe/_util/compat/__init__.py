"""The names that we use of torch and Triton and that they do not promise to keep.

Those of autograd's engine are in `autograd.py`, and those of state dicts in `module_state.py`.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import triton

# Under TRITON_INTERPRET=1 kernels run on the CPU, through NumPy.
INTERPRETED = bool(triton.knobs.runtime.interpret)

# The releases of Triton whose own launch makes the call that `load_kernel` makes.
_DIRECT_LAUNCH_RELEASES = ("3.6", "3.7", "3.8", "3.9")
DIRECT_LAUNCH = (
    ".".join(triton.__version__.split(".")[:2]) in _DIRECT_LAUNCH_RELEASES
    and os.environ.get("SHARDED_TBE_DIRECT_LAUNCH") != "0"
)

# An argument's position among a kernel's parameters, then its position in each enclosing tuple.
ArgumentPath = tuple[int, ...]


# `torch.cuda.current_device()` and `current_stream(index).cuda_stream`, at a tenth of their cost.
# A build of torch without CUDA has neither. There `int` stands in, and is never called.
_native: Any = torch._C
current_device_index: Callable[[], int] = getattr(_native, "_cuda_getDevice", int)
current_stream_handle: Callable[[int], int] = getattr(_native, "_cuda_getCurrentRawStream", int)
# Whether the current stream is being captured in a CUDA graph.
is_capturing: Callable[[], bool] = getattr(_native, "_cuda_isCurrentStreamCapturing", bool)


def stop_allocating_to_pool(pool: tuple[int, int]) -> None:
    """After a capture that could not end. Some releases of torch have done this by then."""
    with contextlib.suppress(RuntimeError):
        _native._cuda_endAllocateToPool(current_device_index(), pool)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def compile_kernel(
    function: Any,
    signature: Mapping[str, Any],
    constants: Mapping[str | ArgumentPath, Any],
    aligned: Collection[ArgumentPath],
    options: Mapping[str, Any],
    architecture: int | None = None,
) -> Any:
    """Compile a `triton.jit` function for these argument types, whatever their values.

    `aligned` pointers are multiples of 16 bytes. With an `architecture`, such as 90 for sm_90, no
    GPU is needed.
    """
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    hints = {path: [["tt.divisibility", 16]] for path in aligned}
    target = None if architecture is None else GPUTarget("cuda", architecture, warp_size=32)
    return triton.compile(ASTSource(function, signature, constants, hints), target, options)


def load_kernel(compiled: Any) -> Callable[[int, int, tuple[Any, ...]], None]:
    """Load a kernel on the current device, and return `launch(programs, stream, arguments)`."""
    run = compiled.run  # Reading this attribute is what loads the kernel.
    metadata = compiled.packed_metadata

    def launch(programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
        # The three Nones stand for a profiler's metadata and its two hooks.
        run(programs, 1, 1, stream, compiled.function, metadata, None, None, None, *arguments)

    return launch
