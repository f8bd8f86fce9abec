"""A step in the caller's own CUDA graph trains as an eager one does, or is refused."""

import copy
import gc
import math
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from sharded_tbe import optim
from sharded_tbe.errors import InvalidStateError
from tests.support import ADAM, OPTIMIZERS, assert_same, make_module, random_batch, snapshot, train

CAPTURABLE = {name: each for name, each in OPTIMIZERS.items() if not each._needs_summary}
STEPS = 8


def go_live(tbe):
    """What a capture does to a module, which a CPU can do too."""
    tbe._runtime.capturing.begin_training()


def rate(step):
    return 0.1 / (1 + step // 2)


@pytest.mark.parametrize("name", CAPTURABLE)
def test_numbers_on_the_device_equal_those_on_the_host(name):
    def run(live_from):
        tbe = make_module("cpu", "hbm", CAPTURABLE[name], weights_dtype=torch.float16)
        for step in range(STEPS):
            if step == live_from:
                go_live(tbe)
            tbe.set_learning_rate(rate(step))
            random_batch(step).train(tbe)
        return snapshot(tbe)

    assert_same(run(live_from=3), run(live_from=None))


def test_a_live_step_is_loaded_copied_and_moved():
    tbe, batch = make_module("cpu", "hbm", ADAM), random_batch(0)
    batch.train(tbe)
    saved = snapshot(tbe)
    go_live(tbe)
    batch.train(tbe)
    expected = snapshot(tbe)
    assert copy.deepcopy(tbe).step == tbe.step == 2
    tbe.load_state_dict(saved)
    batch.train(tbe)
    assert_same(snapshot(tbe), expected)
    assert tbe.to("meta").step == 2


def test_only_the_rate_can_change_after_a_capture():
    tbe = make_module("cpu", "hbm", ADAM)
    go_live(tbe)
    tbe.optimizer = replace(ADAM, lr=0.5)
    with pytest.raises(InvalidStateError, match="only its learning rate"):
        tbe.optimizer = replace(ADAM, beta1=0.5)
    assert tbe.optimizer == replace(ADAM, lr=0.5)


@dataclass(frozen=True)
class Decaying(optim.SGD):
    def numbers(self, step):
        return {"lr": self.lr / math.sqrt(step)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": None}, "optimizer=None"),
        ({"accumulate": 2}, "accumulate=2"),
        ({"grad_scaler": torch.amp.GradScaler("cpu")}, "grad_scaler"),
        ({"optimizer": OPTIMIZERS["counter sgd"]}, "all of its state"),
        ({"optimizer": Decaying()}, "Decaying.*keep to arithmetic"),
    ],
)
def test_training_that_needs_the_host_is_refused(options, message):
    with pytest.raises(InvalidStateError, match=message):
        go_live(make_module("cpu", **options))


@contextmanager
def capturing():
    gc.collect()  # Other tests may have left graphs of their own, whose end would break this one.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(1, device="cuda")  # An empty graph would draw a warning.
        yield graph


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("adam", {}, 8),
        ("adam", {"weights_dtype": torch.bfloat16, "pooling": "mean"}, 1000),
        ("rowwise decoupled", {}, 8),
        ("counter", {}, 8),
    ],
)
def test_replays_equal_eager_steps_under_a_changing_rate(name, options, size):
    """Eager steps of another size, and a prefetch that is never used, come between the replays."""
    batches = [random_batch(seed, "cuda", size=size) for seed in range(STEPS)]
    larger = random_batch(99, "cuda", size=3 * size)
    room = max(len(batch.indices) for batch in batches) + 1

    def run(is_graphed):
        tbe = make_module("cuda", "hbm", OPTIMIZERS[name], **options)
        ids, offsets = batches[0].indices.new_empty(room), torch.empty_like(batches[0].offsets)

        def step():
            tbe(ids, offsets).square().sum().backward()

        for number, batch in enumerate(batches):
            ids.copy_(F.pad(batch.indices, (0, room - len(batch.indices)), value=-1))
            offsets.copy_(batch.offsets)
            if is_graphed and number == 2:
                batch.prefetch(tbe)
                with capturing() as graph:
                    step()
            tbe.set_learning_rate(rate(number) / size)
            graph.replay() if is_graphed and number >= 2 else step()
            if number == 4:
                larger.train(tbe)
        assert tbe.step == STEPS + 1 and not tbe.bounds_errors()
        return snapshot(tbe)

    assert_same(run(is_graphed=True), run(is_graphed=False))


@pytest.mark.gpu
def test_a_replay_counts_bad_ids():
    tbe, batch = make_module("cuda"), random_batch(0, "cuda")
    with torch.no_grad():
        batch.forward(tbe)
        with capturing() as graph:
            batch.forward(tbe)
    batch.indices[0] = 10**6
    graph.replay()
    assert tbe.bounds_errors() == {"t0": 1}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"placement": "mixed"}, lambda tbe, batch: batch.forward(tbe), "t0.*'cached'"),
        ({"bounds_check": "fatal"}, lambda tbe, batch: batch.forward(tbe), "fatal"),
        ({"accumulate": 2}, lambda tbe, batch: batch.forward(tbe), "accumulate"),
        ({}, lambda tbe, batch: batch.prefetch(tbe), "prefetch"),
        ({}, lambda tbe, batch: tbe(batch.indices, batch.offsets[:4]), "warm up"),
        ({}, lambda tbe, batch: (batch.forward(tbe), tbe.set_learning_rate(1)), "between replays"),
    ],
)
def test_a_refusal_leaves_the_module_as_it_was(options, call, message):
    tbe, other = (make_module("cuda", **options) for _ in range(2))
    batch = random_batch(0, "cuda")
    for each in (tbe, other):
        batch.train(each)
    with capturing(), pytest.raises(InvalidStateError, match=message):
        call(tbe, batch)
    for each in (tbe, other):
        batch.train(each)
    assert_same(snapshot(tbe), snapshot(other))


@pytest.mark.gpu
def test_a_module_that_is_collected_during_a_capture_leaves_it_whole():
    tbe, dropped, batch = make_module("cuda"), make_module("cuda", "mixed"), random_batch(0, "cuda")
    for each in (dropped, tbe):
        batch.train(each)
    train(dropped, [random_batch(1, "cuda", size=1000)] * 5)
    assert dropped._runtime.batches.preparer.sizes.graphed
    with capturing() as graph:
        del dropped
        gc.collect()
        batch.forward(tbe).sum().backward()
    graph.replay()
    assert tbe.step == 2


@pytest.mark.gpu
def test_half_of_a_lookup_is_refused():
    tbe, batch = make_module("cuda"), random_batch(0, "cuda")
    batch.train(tbe)
    with capturing():
        output = batch.forward(tbe)
    with pytest.raises(InvalidStateError, match="half of a lookup"):
        output.sum().backward()


@pytest.mark.gpu
def test_make_graphed_callables_is_refused():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.top = make_module("cuda"), torch.nn.Linear(40, 1, device="cuda")

        def forward(self, ids, offsets):
            return self.top(self.tables(ids, offsets + 0))

    batch = random_batch(0, "cuda")
    with pytest.raises(InvalidStateError, match="never train the tables"):
        torch.cuda.make_graphed_callables(Model(), (batch.indices, batch.offsets))
