"""Interruptions, threads, forks and refilled buffers never corrupt a row or train the wrong one."""

import itertools
import multiprocessing
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sharded_tbe import Cache
from tests.support import (
    ADAM,
    assert_same,
    batch_of,
    interrupted_at,
    make_module,
    random_batch,
    snapshot,
    train,
)


def warm_pair(device):
    """A module with a small, dirty cache, and its twin in HBM."""
    cache = Cache(rows=25, staging_rows=5)
    pair = make_module(device, "mixed", ADAM, cache=cache), make_module(device, "hbm", ADAM)
    for module in pair:
        train(module, [random_batch(seed, device) for seed in range(100, 103)])
    return pair


@pytest.mark.parametrize("call", ["forward", "prefetch", "flush"])
def test_an_interruption_at_any_line_changes_no_result(device, call):
    tbe, hbm = warm_pair(device)
    for line in itertools.count(1, 7):
        queued, started, batch = (random_batch(3 * line + n, device) for n in range(3))
        queued.prefetch(tbe)
        outputs = [started.forward(module) for module in (tbe, hbm)]
        work = tbe.flush if call == "flush" else lambda: getattr(batch, call)(tbe)  # noqa: B023
        if not interrupted_at(line, work):
            break
        for output in outputs:
            output.backward(started.gradient(output))
        assert_same(queued.train(tbe), queued.train(hbm))
    assert line > 20
    assert_same(snapshot(tbe), snapshot(hbm))


def test_an_interrupted_update_touches_only_its_own_rows():
    tbe, _ = warm_pair("cpu")
    for line in range(1, 400, 9):
        before = tbe.read_rows("t0", torch.arange(97))
        output = batch_of([[line % 50], [], []]).forward(tbe)
        interrupted_at(line, output.sum().backward)
        changed = (tbe.read_rows("t0", torch.arange(97)) != before).any(1).nonzero().flatten()
        assert changed.tolist() in ([], [line % 50])


def test_a_signal_handler_in_the_middle_of_a_lookup_is_told_to_wait():
    (tbe, hbm), batch, errors = warm_pair("cpu"), random_batch(0), []

    def handler(frame, event, _):
        if frame.f_code.co_name == "assign_torch":
            with pytest.raises(RuntimeError, match="signal handler") as caught:
                tbe.state_dict()
            errors.append(caught)

    sys.settrace(handler)
    try:
        output = batch.train(tbe)
    finally:
        sys.settrace(None)
    assert len(errors) == 1
    assert_same((output, snapshot(tbe)), (batch.train(hbm), snapshot(hbm)))


def test_threads_that_train_their_own_rows_and_flush(device):
    tbe, hbm = (make_module(device, p, cache=Cache(rows=9)) for p in ("cached", "hbm"))

    def work(module, first):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            for step in range(30):
                ids = [first + (step * n) % 20 for n in range(1, 6)]
                batch = batch_of([ids, ids[:2], []], device, step)
                batch.prefetch(module)
                batch.train(module)
                if step % 7 == 0:
                    module.flush()
        if stream:
            stream.synchronize()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [tbe] * 4, range(0, 80, 20)))
    for first in range(0, 80, 20):
        work(hbm, first)
    assert_same(snapshot(tbe), snapshot(hbm))


def in_a_fork(work, meanwhile=lambda: None):
    """What `work` returns in a forked child, which starts on it after `meanwhile`."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        theirs.recv()
        with warnings.catch_warnings(record=True, action="always") as said:
            try:
                result = work()
            except RuntimeError as error:
                result = str(error)
        theirs.send((result, [str(each.message) for each in said]))

    process = context.Process(target=child)
    with warnings.catch_warnings(action="ignore"):  # Python advises against forks beside threads.
        process.start()
    try:
        meanwhile()
        ours.send("go")
        assert ours.poll(60)
        return ours.recv()
    finally:
        process.kill()
        process.join()


def test_a_forked_child_trains_a_copy():
    (tbe, hbm), batches = warm_pair("cpu"), [random_batch(seed) for seed in range(4)]
    before, old_view = snapshot(hbm), tbe.split_embedding_weights()[0]

    def work():
        torch.set_num_threads(1)
        train(tbe, batches)
        tbe.flush()
        return old_view.tolist()

    result, said = in_a_fork(work)
    assert_same(snapshot(tbe), before)
    train(hbm, batches)
    assert result == snapshot(hbm)["t0.weight"].tolist() and not said


def test_a_childs_write_through_an_old_view_stays_its_own():
    tbe, hbm = warm_pair("cpu")
    view = tbe.split_embedding_weights()[0]
    assert in_a_fork(lambda: view.zero_().count_nonzero().item()) == (0, [])
    assert_same(snapshot(tbe), snapshot(hbm))


def test_a_child_is_told_if_its_parent_has_gone_on():
    (tbe, hbm), batches = warm_pair("cpu"), [random_batch(seed) for seed in range(4)]
    _, (message,) = in_a_fork(tbe.flush, meanwhile=lambda: train(tbe, batches))
    assert "rows from later steps" in message
    train(hbm, batches)
    assert_same(snapshot(tbe), snapshot(hbm))


def test_a_fork_while_another_thread_has_its_turn_does_not_hang():
    tbe, _ = warm_pair("cpu")
    has_turn, may_end = threading.Event(), threading.Event()

    def hold():
        with tbe._runtime.guard.turn:
            has_turn.set()
            may_end.wait(60)

    threading.Thread(target=hold).start()
    has_turn.wait(60)
    assert in_a_fork(lambda: len(tbe.read_rows("t0", [1, 2])), meanwhile=may_end.set) == (2, [])


@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_cannot_use_the_gpu():
    tbe, _ = warm_pair("cuda")
    assert "start it with 'spawn'" in in_a_fork(tbe.flush)[0]


@pytest.mark.parametrize("changed", ["indices", "offsets"])
def test_a_buffer_that_is_refilled_behind_torchs_back(device, changed):
    tbe, hbm = warm_pair(device)
    batch = batch_of([[1, 2], [3], [4]], device)
    refills = {"indices": [[5, 6, 0, 1], [1, 2, 3, 4]], "offsets": [[0, 1, 3, 4], [0, 2, 3, 4]]}
    for step in range(12):
        batch.prefetch(tbe)
        getattr(batch, changed).data.copy_(torch.tensor(refills[changed][step % 2]))
        assert_same(batch.train(tbe), batch.train(hbm))
    assert_same(snapshot(tbe), snapshot(hbm))
