"""Host tables: a memory-mapped file on CPU, pinned memory on CUDA, and freed with the module."""

import gc
import weakref
from pathlib import Path

import pytest
import torch

from tests.support import ADAM, assert_same, make_module, random_batch, train


def mapping_of(address):
    """The line of /proc/self/maps that covers `address`, if any."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < stop:
            return line
    return None


@pytest.mark.parametrize("placement", ["uvm", "cached"])
def test_on_cpu_weights_and_state_are_a_file_that_goes_with_the_module(placement, tmp_path):
    tbe = make_module("cpu", placement, ADAM, host_dir=tmp_path)
    train(tbe, [random_batch(seed) for seed in range(3)], ahead=1)
    views = [tbe.split_embedding_weights()[0], *tbe.split_optimizer_states()[0]]
    assert all(str(tmp_path) in mapping_of(view.data_ptr()) for view in views)
    del tbe, views
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="nowhere"):
        make_module("cpu", "uvm", host_dir=tmp_path / "file" / "nowhere")


def test_a_module_with_batches_in_flight_is_freed_at_once(device):
    tbe = make_module(device, "mixed")
    train(tbe, [random_batch(seed, device) for seed in range(3)], ahead=1)
    random_batch(9, device).prefetch(tbe)
    storages = [
        weakref.ref(each.untyped_storage()) for each in tbe._runtime.storage.buffers.weights[:3]
    ]
    assert all(storage() is not None for storage in storages)
    gc.disable()
    try:
        del tbe
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()


def test_a_view_outlives_its_module(device):
    view = make_module(device, "cached").split_embedding_weights()[0]
    gc.collect()
    assert_same(view, make_module(device, "hbm").split_embedding_weights()[0])


@pytest.mark.gpu
def test_on_cuda_host_tables_are_pinned_and_take_no_device_memory():
    before = torch.cuda.memory_allocated()
    tbe = make_module("cuda", "cached", ADAM, rows=[1_000_000], dims=[16])
    views = [tbe.split_embedding_weights()[0], *tbe.split_optimizer_states()[0]]
    assert all(view.is_cpu and view.is_pinned() for view in views)
    assert all(view.data_ptr() % 65536 == 0 for view in views)
    assert torch.cuda.memory_allocated() - before < 0.3 * sum(view.nbytes for view in views)
