"""Every kernel compiles for the GPUs that we support. This needs no GPU."""

import gc
from unittest import mock

import pytest
import torch

from sharded_tbe import DynamicTable, TableBatchedEmbedding
from sharded_tbe.kernels.batch import Ids, cut_into_segments
from sharded_tbe.kernels.launch import Launcher
from sharded_tbe.kernels.ops import Ops
from sharded_tbe.optim import BY_CONFIG_NAME
from sharded_tbe.serving import Lookup, export_tables
from tests.kernels.operations import VARIANTS, replay
from tests.support import ADAM, make_module, random_batch


def launch_every_kernel_of_the_key_map():
    table = DynamicTable("a", 9, 8, "cached", admit_after=2)
    keymap = TableBatchedEmbedding([table], ADAM, device="cpu")._runtime.keymap
    layout = keymap._storage.layout
    ids = Ids(torch.arange(3), torch.arange(4), cut_into_segments(layout, 3, torch.device("cpu")))
    keymap.find(ids)
    keymap.place(ids)
    keymap.place(ids)
    keymap.commit()
    keymap.rewind()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_kernel_compiles(tmp_path, architecture):
    binaries = {}

    def compile_once(
        launcher, programs, *args, warps=4, registers=None, checked=False, **constants
    ):
        if launcher.name not in binaries:
            compiled = launcher.compile(args, warps, constants, architecture, registers)
            assert f".target sm_{architecture}" in compiled.asm["ptx"]
            binaries[launcher.name] = compiled.asm["cubin"]

    with mock.patch.object(Launcher, "__call__", compile_once):
        for variant in VARIANTS:
            for operation in Ops._fields:
                replay(variant, operation, "cpu")
        with mock.patch("sharded_tbe.kernels.ops.INTERPRETED", True):
            launch_every_kernel_of_the_key_map()
        export = export_tables(tmp_path / "export", {"a": torch.ones(9, 8)})
        with mock.patch("sharded_tbe.serving.rows.INTERPRETED", True):
            for pooling in ("sum", "none"):
                Lookup(export, "cpu", "cached", pooling=pooling)(torch.arange(3), torch.arange(4))
    ours = [each for each in gc.get_objects() if type(each) is Launcher]
    assert binaries.keys() == {each.name for each in ours if "sharded_tbe" in each.jit.__module__}
    assert all(binaries.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_CONFIG_NAME)
def test_every_optimizer_compiles(name):
    """The interpreter accepts more of Python than the compiler does."""
    binaries = []

    def compile_update(
        launcher, programs, *args, warps=4, registers=None, checked=False, **constants
    ):
        if launcher.name == "sum_chunks":
            binaries.append(launcher.compile(args, warps, constants, 90).asm["cubin"])

    with (
        mock.patch.object(Launcher, "__call__", compile_update),
        mock.patch("sharded_tbe.kernels.ops.INTERPRETED", True),
    ):
        random_batch(0).train(make_module("cpu", optimizer=BY_CONFIG_NAME[name]()))
    assert binaries and all(binaries)
