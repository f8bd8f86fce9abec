"""Each operation alone: its torch twin's calls are recorded, and then replayed through Triton.

A replay starts from the memory and the arguments that the twin had, so a fault in one kernel fails
only that kernel's test. `python -m tests.kernels.operations FILE` saves all replays on the CPU.
"""

import sys
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from sharded_tbe import Cache
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.kernels.batch import Ids, Segments, cut_into_segments
from sharded_tbe.kernels.buffers import Buffers, Workspace
from sharded_tbe.kernels.cache.policies import POLICIES
from sharded_tbe.kernels.cache.scan import DirtyCredit, Ranking
from sharded_tbe.kernels.cache.select import NEVER, Pairs
from sharded_tbe.kernels.cache.slots import Slots
from sharded_tbe.kernels.cache.touch import Misses, SweepPart
from sharded_tbe.kernels.cache.transfer import Transfer
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.kernels.lookup.backward import Gradients, RowSums
from sharded_tbe.kernels.lookup.bounds import FAULT_KINDS, Faults
from sharded_tbe.kernels.lookup.linearize import Linearized, allocate_linearized
from sharded_tbe.kernels.lookup.runs import Prepared, SortedKeys, allocate_prepared
from sharded_tbe.kernels.lookup.work import WorkLists
from sharded_tbe.kernels.ops import TORCH_OPS, TRITON_OPS, Ops
from sharded_tbe.storage.allocation import Storage
from sharded_tbe.storage.memory import plan_memory
from tests.support import ADAGRAD, ADAM, batch_of, make_tables, random_batch

ROWS = (23, 40, 3)


class Variant(NamedTuple):
    """The module whose steps are recorded."""

    pooling: str
    dims: tuple[int, ...]
    optimizer: Any
    policy: str

    def storage(self, device):
        tables = make_tables("mixed", ROWS, self.dims)
        layout = Layout(tables, range(3), self.pooling, 0, lambda table: table.placement != "hbm")
        slots = Cache(rows=6, staging_rows=3)
        plan = plan_memory(tables, layout, self.optimizer.state, torch.float32, slots)
        return Storage(plan, torch.device(device), host_dir=None, checked=False)


VARIANTS = {
    "pooled": Variant("mean", (16, 12, 12), ADAGRAD, "lfu"),
    "unpooled": Variant("none", (6, 6, 6), ADAM, "lru"),
}


class Call(NamedTuple):
    """One call of a twin, with copies of the memory and the arguments that it started from."""

    operation: str
    memory: list[torch.Tensor]
    arguments: tuple[Any, ...]
    outcome: Any


def memory_of(storage):
    buffers = storage.buffers
    structures = [buffers.weights, *buffers.states.values(), buffers.cache, storage.slots]
    return [field for each in structures for field in each if isinstance(field, torch.Tensor)]


def copied(value, storage):
    """`value`, with copies of its tensors on the device of `storage`, and that one's memory."""
    if isinstance(value, Buffers):
        return storage.buffers
    if isinstance(value, Slots):
        return storage.slots
    if isinstance(value, Workspace):
        return Workspace(storage.device)
    if isinstance(value, Segments):
        return replace(value, array=value.array.to(storage.device))
    if isinstance(value, torch.Tensor):
        return value.to(storage.device, copy=True)
    if isinstance(value, tuple):
        items = [copied(item, storage) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def tensors_in(value):
    """Copies of the tensors in nested tuples. Work lists have no twin, and are left out."""
    if isinstance(value, WorkLists):
        return []
    if isinstance(value, torch.Tensor):
        return [value.to("cpu", copy=True)]
    is_nested = isinstance(value, tuple | list)
    return [tensor for item in value for tensor in tensors_in(item)] if is_nested else []


def outcome_of(result, arguments, storage):
    if storage.device.type == "cuda":
        torch.cuda.synchronize()
    if isinstance(result, Pairs):  # The lists that were given may have been overwritten.
        arguments = [each for each in arguments if not isinstance(each, Pairs)]
    written = {"arguments": tensors_in(arguments), "memory": tensors_in(memory_of(storage))}
    return {"result": tensors_in(result)} | written


class Recorder:
    """Takes a variant through a few steps with the twins, and keeps every call."""

    def __init__(self, variant):
        self.storage = variant.storage("cpu")
        self.storage.initialize()
        self.buffers, self.slots = self.storage.buffers, self.storage.slots
        self.policy = POLICIES[variant.policy]
        self.updates = UpdateState(variant.optimizer, accumulate=1, stochastic=False)
        self.calls = []

    def call(self, operation, *arguments):
        memory, given = tensors_in(memory_of(self.storage)), copied(arguments, self.storage)
        result = getattr(TORCH_OPS, operation)(*arguments)
        outcome = outcome_of(result, arguments, self.storage)
        self.calls.append(Call(operation, memory, given, outcome))
        return result

    def step(self, number, batch):
        buffers, layout = self.buffers, self.storage.layout
        size = (len(batch.offsets) - 1) // len(ROWS)
        ids = Ids(batch.indices, batch.offsets, cut_into_segments(layout, size, buffers.device))
        linearized = allocate_linearized(buffers, len(batch.indices), torch.int32)
        keys = linearized.keys
        self.call("linearize", buffers, ids, linearized)
        prepared = allocate_prepared(buffers, linearized)
        self.call("find_runs", buffers, linearized, SortedKeys(*keys.sort(stable=True)), prepared)
        self.admit(number, prepared.keys)

        out = torch.zeros(ids.output_shape(layout))
        counts = torch.zeros(len(ROWS), FAULT_KINDS.value, dtype=torch.int64)
        self.call("forward", buffers, ids, None, out, Faults(counts, torch.zeros(1).int()))
        of_output, factors = batch.gradient(out), torch.linspace(0.5, 1.5, len(keys))
        self.call("weight_grad", buffers, prepared, of_output, torch.zeros(len(keys)))
        gradients = Gradients(of_output, prepared.grad_offsets, factors)
        distinct, lines = prepared.keys.unique_consecutive(return_inverse=True)
        sums = RowSums(torch.zeros(len(distinct), layout.max_dim), lines, layout.max_dim)
        for target in (sums, self.updates.next_update(buffers)):
            self.call("backward", buffers, prepared, gradients, target, Workspace(buffers.device))

    def admit(self, number, keys):
        buffers, slots, policy = self.buffers, self.slots, self.policy
        # Every second batch finds the one before it still in flight.
        own = 1 << number
        slots.batch_pins.copy_(torch.tensor([own, own | own >> number % 2]))
        # The sweep has two batches, of which the second repeats rows of the first.
        batches = keys[::2].clone(), keys
        size, clock = sum(map(len, batches)), slots.clock.clone()
        never = torch.full((size,), NEVER.value, dtype=torch.int8)
        misses = Misses(never, keys.new_zeros(size), torch.zeros_like(never), clock)
        for first, each in zip((0, len(batches[0])), batches, strict=True):
            self.call("touch", buffers, slots, policy, each, misses, SweepPart(number + 1, first))
        ranking = Ranking(clock, torch.zeros_like(slots.scores, dtype=torch.int8))
        queued = torch.arange(number, sum(ROWS), 3, dtype=keys.dtype)
        self.call("foresee", buffers, queued, ranking.priorities, NEVER.value - 1)
        self.call("scan_slots", buffers, slots, policy, DirtyCredit(uses=2, misses=20), ranking)
        most = 3 if number == 2 else len(slots.scores)
        pairs = self.call("pair", misses.priorities, ranking.priorities, most, False)
        pairs = self.call("order_pairs", buffers, misses.keys, pairs)
        moves = self.call("assign", buffers, slots, policy, misses, pairs)
        early = Transfer(moves.evicted, moves.early, moves.slots, moves.length)
        self.call("transfer", buffers, early)
        self.call("transfer", buffers, Transfer(None, moves.late, moves.slots, moves.length))


@cache
def recorded(variant):
    recorder = Recorder(VARIANTS[variant])
    long_run_and_bad_ids = batch_of([[1] * 140 + [2], [-1, 99], [0, 2]])
    batches = [random_batch(seed, rows=ROWS, size=3) for seed in range(4)]
    for number, batch in enumerate([*batches, long_run_and_bad_ids]):
        recorder.step(number, batch)
    buffers = recorder.buffers
    recorder.call("halve_history", buffers)
    recorder.call("transfer", buffers, Transfer(evicted=buffers.cache.slot_keys, loaded=None))
    buffers.weights.host.neg_()
    recorder.call("transfer", buffers, Transfer(evicted=None, loaded=buffers.cache.slot_keys))
    return recorder.calls


def with_work_lists(buffers, argument):
    """The twin of `find_runs` lists no work, so Triton's own lists it for the kernels after."""
    if not isinstance(argument, Prepared):
        return argument
    batch = Linearized(argument.keys, argument.grad_offsets)
    listed = allocate_prepared(buffers, batch)
    TRITON_OPS.find_runs(buffers, batch, SortedKeys(argument.keys, argument.order), listed)
    return argument._replace(work=listed.work)


def replay(variant, operation, device):
    """The outcome of each recorded call of `operation`, through Triton."""
    storage, outcomes = VARIANTS[variant].storage(device), []
    for call in recorded(variant):
        if call.operation == operation:
            for tensor, saved in zip(memory_of(storage), call.memory, strict=True):
                tensor.copy_(saved)
            arguments = copied(call.arguments, storage)
            if operation != "find_runs":
                arguments = [with_work_lists(storage.buffers, each) for each in arguments]
            result = getattr(TRITON_OPS, operation)(*arguments)
            outcomes.append(outcome_of(result, arguments, storage))
    return outcomes


CASES = [(variant, operation) for variant in VARIANTS for operation in Ops._fields]

if __name__ == "__main__":
    torch.save({case: replay(*case, "cpu") for case in CASES}, sys.argv[1])
