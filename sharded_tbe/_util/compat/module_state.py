"""The steps of `nn.Module.state_dict` and `load_state_dict`, one module at a time.

Checkpoints take these steps themselves so as to pass tables by. Torch offers them only privately.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import _IncompatibleKeys


class LoadErrors(NamedTuple):
    """What the modules report as they load."""

    missing: list[str]
    unexpected: list[str]
    messages: list[str]


def new_state_dict() -> OrderedDict[str, Any]:
    state: Any = OrderedDict()
    state._metadata = {}
    return state


def merge_state_dict(state: Any, other: Mapping[str, Any]) -> None:
    state.update(other)
    state._metadata.update(getattr(other, "_metadata", {}))


def versions_of(state: Any) -> dict[str, int]:
    """The version of each module that has added to `state`, by its path."""
    return {path: each["version"] for path, each in state._metadata.items() if "version" in each}


@contextmanager
def saving(module: nn.Module, kind: type[nn.Module], state: Any, prefix: str) -> Iterator[None]:
    """Add a module's own entries as `kind` does, with its hooks. The block adds its children's."""
    metadata = state._metadata[prefix[:-1]] = {"version": module._version}
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, True)
    kind._save_to_state_dict(module, state, prefix, True)
    yield
    for hook in module._state_dict_hooks.values():
        replacement = hook(module, state, prefix, metadata)
        if replacement is not None and replacement is not state:
            state.clear()
            state.update(replacement)


def own_entries(module: nn.Module, kind: type[nn.Module], prefix: str) -> dict[str, Any]:
    """A module's own entries as `kind` gives them, without its hooks."""
    entries: dict[str, Any] = {}
    kind._save_to_state_dict(module, entries, prefix, True)
    return entries


def load_own(
    module: nn.Module,
    kind: type[nn.Module],
    state: dict[str, Any],
    prefix: str,
    versions: Mapping[str, int],
    errors: LoadErrors,
) -> None:
    """Run a module's pre-load hooks, and load its own entries as `kind` does."""
    metadata = {"version": versions.get(prefix[:-1])}
    kind._load_from_state_dict(module, state, prefix, metadata, True, *errors)


def load_below(
    module: nn.Module,
    state: Mapping[str, Any],
    prefix: str,
    versions: Mapping[str, int],
    errors: LoadErrors,
) -> None:
    """Give a module the entries under `prefix` through its own `load_state_dict`."""
    own: Any = new_state_dict()
    own.update({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})
    for path, version in versions.items():
        if f"{path}.".startswith(prefix):
            own._metadata[f"{path}.".removeprefix(prefix)[:-1]] = {"version": version}
    try:
        result = module.load_state_dict(own, strict=False)
    except (RuntimeError, AssertionError) as error:  # These are how modules refuse a state.
        errors.messages.append(f"{prefix[:-1] or type(module).__name__}: {error}")
    else:
        errors.missing.extend(prefix + key for key in getattr(result, "missing_keys", ()))


def run_load_post_hooks(module: nn.Module) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, _IncompatibleKeys([], []))


def is_sharded(value: Any) -> bool:
    return isinstance(value, ShardedTensor | DTensor)


def local_parts(tensor: torch.Tensor) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """The parts of a tensor that this rank holds, each after its offsets in the whole."""
    if isinstance(tensor, ShardedTensor):
        return [(tuple(part.metadata.shard_offsets), part.tensor) for part in tensor.local_shards()]
    if isinstance(tensor, DTensor):
        (chunk,) = tensor.__create_chunk_list__()
        return [(tuple(chunk.offsets), tensor.to_local().detach())]
    return [((0,) * tensor.dim(), tensor)]


def detached_copy(value: Any) -> Any:
    """A copy of a state dict's entry. That of a plain tensor takes no device memory."""
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    return value.detach().clone() if is_sharded(value) else value.detach().to("cpu", copy=True)
