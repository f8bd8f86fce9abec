"""Load a checkpoint into a model and its optimizer."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sharded_tbe._util.checks import check_choice
from sharded_tbe._util.devices import on_device
from sharded_tbe._util.ranks import group_size, together
from sharded_tbe.checkpoint.archive import Archive
from sharded_tbe.checkpoint.contents import Contents, device_of
from sharded_tbe.checkpoint.dense import DenseState, saved_dense_keys
from sharded_tbe.checkpoint.format import MODEL, Only
from sharded_tbe.checkpoint.optimizers import OptimizerState, Restoration
from sharded_tbe.checkpoint.schedules import read_extra, restore_rates
from sharded_tbe.errors import InvalidValueError


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    only: Only = None,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Load a checkpoint in place, and return its `extra`. Call it on every rank.

    `only` loads just the `"weights"` or just the `"optimizer"` state. Nothing is changed unless
    the files are intact and hold all that is asked for. They must be trusted: see `Reader`.
    """
    with on_device(device_of(model)):
        return _load(Path(path), model, optimizer, only, process_group)


def _load(
    path: Path,
    model: nn.Module,
    optimizer: Any,
    only: Only,
    process_group: dist.ProcessGroup | None,
) -> Any:
    with together(process_group):
        check_choice("only", only, Only)
        archive, contents = Archive(path), Contents(model)
        dense, extra = DenseState(contents), read_extra(archive)
        known = dense
        if not archive.header.checksums:
            known = DenseState(contents, as_first_release=True)
        loads_weights, loads_optimizer = only != "optimizer", only != "weights"
        restoration = Restoration([], [])
        if loads_optimizer:
            restoration = OptimizerState(contents, known, optimizer).restoration(archive)
        weights = contents.weights() if loads_weights else ()
        reads = archive.plan([*weights, *restoration.blocks])
        dense_state = known.read(archive) if loads_weights else None
    if dense_state is not None:
        _load_dense(archive, contents, known, dense_state, process_group)
        _warn_of_leftovers(archive, contents, known, dense)
    with together(process_group):
        contents.prepare_writes()
        archive.fill(reads)
        for assign in restoration.assignments:
            assign()
        if loads_optimizer:
            restore_rates(archive, contents, optimizer)
        if loads_weights:
            dense.finish()
    return extra


def _warn_of_leftovers(
    archive: Archive, contents: Contents, loaded: DenseState, whole: DenseState
) -> None:
    """Say what the model has not taken from the checkpoint, and what it was not given."""
    saved = saved_dense_keys(archive)
    own_tables = {f"{key}.weight" for key in contents.table_keys()}
    unused = sorted(set(archive.weight_keys.values()) - own_tables)
    if loaded.entries.keys() <= saved.keys():  # Otherwise a hook has made use of other entries.
        unused += [key for name, key in saved.items() if name not in loaded.entries]
    if unused:
        warnings.warn(
            f"checkpoint {archive.path} has {len(unused)} tensors for which the model has no "
            f"place, such as {unused[0]}",
            stacklevel=4,
        )
    if len(whole.entries) > len(loaded.entries):
        taken = {id(value) for value in loaded.entries.values()}
        name = next(name for name, value in whole.entries.items() if id(value) not in taken)
        warnings.warn(f"checkpoint {archive.path} predates the saving of {name}", stacklevel=4)


def _load_dense(
    archive: Archive,
    contents: Contents,
    dense: DenseState,
    state: dict[str, Any],
    group: dist.ProcessGroup | None,
) -> None:
    """Only the modules know whether they can take `state`. If one cannot, put everything back."""
    before = dense.copy()
    try:
        with together(group):
            errors = dense.load(state, archive.header.module_versions)
            if errors.missing:
                raise archive.lacks(MODEL + errors.missing[0])
            if errors.messages:
                for name, value in dense.entries.items():
                    if MODEL + name in archive.tensors and isinstance(value, torch.Tensor):
                        archive.check_size(MODEL + name, value.size())
                raise InvalidValueError(
                    f"checkpoint {archive.path} does not fit the model: {errors.messages[0]}"
                )
            if archive.writers != group_size(group):
                contents.check_resharded()
    except Exception:
        dense.load(before, dense.versions)
        raise
