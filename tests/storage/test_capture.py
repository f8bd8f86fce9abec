"""Graphs are captured only when that can break no other thread."""

import logging
import queue
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from sharded_tbe._util.collector import collector_paused
from sharded_tbe.storage.capture import (
    capture,
    graph_setting,
    outside_inference_mode,
    thread_that_may_use_cuda,
)
from tests.support import assert_same, make_module, random_batch, snapshot, train


@contextmanager
def running(work):
    """Repeat `work` on a thread. Whatever it raises is raised here in the end."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0002):
            work()

    with ThreadPoolExecutor(1, "beside") as pool:
        task = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        task.result()


def test_only_threads_that_know_torch_or_have_a_task_count():
    waiting = queue.Queue()

    def name_beside(target):
        thread = threading.Thread(target=target, name="beside")
        thread.start()
        try:
            # A new thread is in `threading` until it reaches its target, and then waits there.
            for _ in range(1000):
                if sys._current_frames()[thread.ident].f_code.co_name == "wait":
                    break
                time.sleep(0.01)
            return thread_that_may_use_cuda()
        finally:
            waiting.put(None)
            thread.join()

    assert name_beside(waiting.get) is None
    assert name_beside(lambda: waiting.get()) == "beside"  # This module imports torch.
    with ThreadPoolExecutor(1, "pool") as pool:
        pool.submit(waiting.get)
        busy = thread_that_may_use_cuda()
        waiting.put(None)
        assert busy == "pool_0"
        assert any(time.sleep(0.01) or not thread_that_may_use_cuda() for _ in range(1000))


def test_a_look_at_the_threads_keeps_none_of_its_callers_variables():
    """They would be a step's output and its tray, which would stay until the next collection."""

    def step():
        output = torch.ones(1)
        thread_that_may_use_cuda()
        return weakref.ref(output)

    with collector_paused():
        assert step()() is None


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("SHARDED_TBE_GRAPHS", "yes")
    with pytest.raises(ValueError, match=r"SHARDED_TBE_GRAPHS.*'always'"):
        graph_setting()


@pytest.mark.gpu
@pytest.mark.parametrize("work", [lambda: torch.rand(8, device="cuda"), torch.cuda.synchronize])
def test_capture_waits_for_a_thread_that_uses_the_device(work, caplog):
    batches = [random_batch(seed % 3, "cuda", size=400) for seed in range(12)]
    tbe, hbm = make_module("cuda", "mixed"), make_module("cuda", "hbm")
    sizes = tbe._runtime.batches.preparer.sizes
    with caplog.at_level(logging.WARNING, "sharded_tbe"), running(work):
        train(tbe, batches, ahead=1)
    assert not sizes.graphed and caplog.text.count("SHARDED_TBE_GRAPHS=always") == 1
    train(tbe, batches * 25, ahead=1)
    assert sizes.graphed
    train(hbm, batches * 26)
    assert_same(snapshot(tbe), snapshot(hbm))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_capture_has_gradients_only_if_its_caller_does(mode):
    weights = torch.ones(1, requires_grad=True)
    with mode(), outside_inference_mode():
        result = 2 * weights
    assert result.requires_grad == (mode is torch.enable_grad) and not result.is_inference()


@pytest.mark.gpu
def test_a_capture_leaves_the_random_numbers_of_a_running_replay_alone():
    def sleep_and_draw():
        torch.cuda._sleep(1_000_000_000)
        return torch.rand(8, device="cuda")

    sleep_and_draw()
    graph, batch = capture(sleep_and_draw), random_batch(0, "cuda", size=400)

    def drawn(prefetches):
        tbe, side = make_module("cuda"), torch.cuda.Stream()
        batch.train(tbe)
        copies = [batch.to("cuda") for _ in range(prefetches)]
        torch.cuda.synchronize()
        torch.manual_seed(1)
        numbers = graph.replay()
        torch.manual_seed(2)
        with torch.cuda.stream(side):
            for copy in copies:
                copy.prefetch(tbe)
        assert bool(tbe._runtime.batches.preparer.sizes.graphed) == bool(prefetches)
        return numbers.cpu()

    assert_same(drawn(prefetches=6), drawn(prefetches=0))


@pytest.mark.gpu
def test_a_host_that_maps_memory_elsewhere_is_told(monkeypatch):
    monkeypatch.setattr("sharded_tbe.storage.host.device_address", lambda address: address + 4096)
    with pytest.raises(ValueError, match="WSL2"):
        make_module("cuda", "cached")
