"""Lets a torch scheduler, whose state dict is somewhere in `extra`, resume exactly.

JSON would change that state: the milestones of `MultiStepLR` would become text. And most schedulers
work out a rate from the last one, which they expect to find in the optimizer.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sharded_tbe.checkpoint.archive import Archive
from sharded_tbe.checkpoint.contents import Contents
from sharded_tbe.checkpoint.format import OBJECTS, RATES, TensorBlock, pack_object

_SCHEDULES = "schedules"
# `OneCycleLR` and `CyclicLR` can also set these.
_MOMENTA = ("momentum", "betas")


def schedule_blocks(extra: Any, optimizer: Any) -> Iterator[TensorBlock]:
    """The schedulers' exact states, and what they have set in `optimizer`, if there are any."""
    states = _states_in(extra)
    if states:
        names = ("lr", *_MOMENTA) if any(map(_cycles_momentum, states)) else ("lr",)
        groups = [
            {name: group[name] for name in names if name in group}
            for group in _groups_of(optimizer)
        ]
        yield pack_object(_SCHEDULES, {"states": states, "groups": groups})


def rate_blocks(contents: Contents) -> Iterator[TensorBlock]:
    """The rate of each table's next update. TorchRec's optimizers pass one on only as they step."""
    for keys, module in contents.fused_modules():
        rate = torch.tensor(float(module.get_learning_rate()), dtype=torch.float64)
        yield from (TensorBlock.whole(RATES + key, rate) for key in keys)


def read_extra(archive: Archive) -> Any:
    """The checkpoint's `extra`, with each scheduler's state as it was given."""
    if OBJECTS + _SCHEDULES not in archive.tensors:
        return _map_states(archive.header.extra, _with_numbered_milestones)
    states = iter(_read_schedules(archive)["states"])
    return _map_states(archive.header.extra, lambda _: next(states))


def restore_rates(archive: Archive, contents: Contents, optimizer: Any) -> None:
    """If `extra` holds a scheduler's state, give the optimizers the rates that go with it."""
    states = _states_in(archive.header.extra)
    if not states or optimizer is None:
        return
    if OBJECTS + _SCHEDULES in archive.tensors:
        groups = _read_schedules(archive)["groups"]
    else:
        groups = [{"lr": rate} for rate in states[0].get("_last_lr", ())]
    current = _groups_of(optimizer)
    # TorchRec gives a rank as many groups as it has kernels, but most often all at one rate.
    if groups and all(group == groups[0] for group in groups):
        groups = groups[:1] * len(current)
    if len(groups) != len(current):
        warnings.warn(
            f"checkpoint {archive.path} has the scheduled rates of {len(groups)} parameter groups, "
            f"and the optimizer has {len(current)}: set its rates yourself",
            stacklevel=3,
        )
        return
    for group, saved in zip(current, groups, strict=True):
        for name, value in saved.items():
            if isinstance(group.get(name), torch.Tensor):
                group[name].fill_(value)
            else:
                group[name] = value
    for keys, module in contents.fused_modules():
        saved_keys = [RATES + key for key in keys if RATES + key in archive.tensors]
        for rate in archive.read_whole(saved_keys[:1]).values():
            module.set_learning_rate(float(rate))


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    if isinstance(optimizer, list | tuple):
        return [group for each in optimizer for group in _groups_of(each)]
    return list(getattr(optimizer, "param_groups", ()))


def _read_schedules(archive: Archive) -> dict[str, Any]:
    return archive.read_whole([OBJECTS + _SCHEDULES])[_SCHEDULES]


def _is_state(value: Any) -> bool:
    """Whether `value` is the state dict of one of torch's schedulers."""
    names = value.keys() if isinstance(value, dict) else ()
    return "_schedulers" in names or ("last_epoch" in names and "_last_lr" in names)


def _map_states(value: Any, convert: Callable[[dict[str, Any]], Any]) -> Any:
    if _is_state(value):
        return convert(value)
    if isinstance(value, dict):
        return {key: _map_states(each, convert) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_states(each, convert) for each in value]
    return value


def _states_in(extra: Any) -> list[dict[str, Any]]:
    states: list[dict[str, Any]] = []
    _map_states(extra, states.append)
    return states


def _cycles_momentum(state: dict[str, Any]) -> bool:
    inner = state.get("_schedulers", ())
    return bool(state.get("cycle_momentum")) or any(map(_cycles_momentum, inner))


def _with_numbered_milestones(state: dict[str, Any]) -> dict[str, Any]:
    """The state that the first release has left as JSON, repaired."""
    if isinstance(milestones := state.get("milestones"), dict):
        state = state | {"milestones": Counter({int(at): n for at, n in milestones.items()})}
    if "_schedulers" in state:
        state = state | {"_schedulers": list(map(_with_numbered_milestones, state["_schedulers"]))}
    return state
