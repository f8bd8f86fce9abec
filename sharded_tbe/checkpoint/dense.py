"""A model's state dict without its tables. It is saved and loaded through the modules' hooks."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sharded_tbe._util.compat import module_state
from sharded_tbe._util.compat.module_state import LoadErrors
from sharded_tbe.checkpoint.archive import Archive
from sharded_tbe.checkpoint.contents import Contents, Node
from sharded_tbe.checkpoint.format import MODEL, OBJECTS, OPTIMIZER, TensorBlock, pack_object
from sharded_tbe.embedding.module import TableBatchedEmbedding
from sharded_tbe.errors import InvalidValueError


def tensor_blocks(key: str, tensor: torch.Tensor) -> Iterator[TensorBlock]:
    """This rank's parts of a tensor that may be sharded, as by FSDP or TorchRec."""
    for offsets, part in module_state.local_parts(tensor):
        yield TensorBlock(key, tuple(tensor.size()), offsets, part.detach())


def saved_dense_keys(archive: Archive) -> dict[str, str]:
    """The saved entries of the state dict: the name of each, and its key in the checkpoint."""
    return {
        key.removeprefix(OBJECTS).removeprefix(MODEL): key
        for key in archive.tensors
        if key.startswith((MODEL, OBJECTS + MODEL))
    }


class DenseState:
    """What a model's `state_dict` holds now, apart from its tables."""

    def __init__(self, contents: Contents) -> None:
        self._root = contents.root
        whole: OrderedDict[str, Any] = module_state.new_state_dict()
        if self._root:
            _gather(self._root, whole)
        self.versions = module_state.versions_of(whole)
        self._tables = {name for name in whole if id(whole[name]) in contents.parameter_keys}
        self.entries = {name: value for name, value in whole.items() if name not in self._tables}

    def parameter_keys(self) -> dict[int, str]:
        """The key of each parameter's optimizer state, by the parameter's `id`."""
        return {id(value): OPTIMIZER + name for name, value in self.entries.items()}

    def blocks(self, with_objects: bool) -> Iterator[TensorBlock]:
        for name, value in self.entries.items():
            if isinstance(value, torch.Tensor):
                yield from tensor_blocks(MODEL + name, value)
            elif with_objects:
                yield pack_object(MODEL + name, value)

    def copy(self) -> dict[str, Any]:
        """The entries as they are now, for `load` to put back."""
        return {name: module_state.detached_copy(value) for name, value in self.entries.items()}

    def read(self, archive: Archive) -> dict[str, Any]:
        """The checkpoint's entries, each sharded as it is here. The model is left as it is."""
        saved, state = saved_dense_keys(archive), {}
        blocks: list[TensorBlock] = []
        for name, value in self.entries.items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise InvalidValueError(f"cannot load {MODEL}{name}: it is on the meta device")
            if name in saved and module_state.is_sharded(value):
                state[name] = module_state.detached_copy(value)
                blocks += tensor_blocks(saved[name], state[name])
        archive.fill(archive.plan(blocks))
        # A hook may make the entries that the checkpoint lacks out of others that it has.
        wanted = saved.keys() if self.entries.keys() - saved.keys() else self.entries.keys()
        whole = archive.read_whole(saved[name] for name in wanted if name not in state)
        return state | {key.removeprefix(MODEL): value for key, value in whole.items()}

    def load(self, state: dict[str, Any], versions: dict[str, int]) -> LoadErrors:
        """Load as `nn.Module.load_state_dict` does, up to the hooks that `finish` runs."""
        errors = LoadErrors([], [], [])
        if self._root:
            _scatter(self._root, dict(state), self.versions | versions, errors)
        errors.missing[:] = [name for name in errors.missing if name not in self._tables]
        return errors

    def finish(self) -> None:
        """Run the post-load hooks of the modules that have tables in them, once those are in."""
        for node in _inner_nodes(self._root):
            module_state.run_load_post_hooks(node.module)


def _inner_nodes(node: Node | None) -> Iterator[Node]:
    if node and not node.is_leaf:
        for child in node.children:
            yield from _inner_nodes(child)
        yield node


def _class_that_saves(module: nn.Module) -> type[nn.Module]:
    """Of our module only the part that `nn.Module` knows is wanted, such as a subclass's layers."""
    return nn.Module if isinstance(module, TableBatchedEmbedding) else type(module)


def _gather(node: Node, state: OrderedDict[str, Any]) -> None:
    if node.is_leaf:
        own = node.module.state_dict(prefix=node.path, keep_vars=True)
        module_state.merge_state_dict(state, own)
        return
    with module_state.saving(node.module, _class_that_saves(node.module), state, node.path):
        for child in node.children:
            _gather(child, state)


def _scatter(
    node: Node, state: dict[str, Any], versions: dict[str, int], errors: LoadErrors
) -> None:
    if node.is_leaf:
        module_state.load_below(node.module, state, node.path, versions, errors)
        return
    kind = _class_that_saves(node.module)
    module_state.load_own(node.module, kind, state, node.path, versions, errors)
    for child in node.children:
        _scatter(child, state, versions, errors)
