"""Placement, cache size, policy and prefetching never change a single bit of any result."""

import random

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from sharded_tbe import Cache, Table, TableBatchedEmbedding, optim
from sharded_tbe.embedding.shards import set_trained
from tests.support import (
    ADAGRAD,
    ADAM,
    Batch,
    assert_same,
    interrupted_at,
    make_module,
    random_batch,
    snapshot,
    train,
)


@pytest.mark.parametrize("placement", ["uvm", "cached", "mixed"])
@pytest.mark.parametrize(
    "optimizer, dtype",
    [(ADAGRAD, torch.float32), (ADAM, torch.float32), (ADAGRAD, torch.bfloat16)],
    ids=["adagrad", "adam", "bf16"],
)
def test_any_cache_and_prefetch_depth_equals_hbm(device, placement, optimizer, dtype):
    batches = [random_batch(seed, device) for seed in range(10)]
    hbm = make_module(device, "hbm", optimizer, weights_dtype=dtype)
    expected = train(hbm, batches), snapshot(hbm)
    for cache, ahead in [
        (Cache(rows=1, staging_rows=1), 1),
        (Cache(rows=20, staging_rows=0), 0),
        (Cache(rows=50, staging_rows=50, policy="lru"), 1),
        (Cache(rows=70, staging_rows=70), 3),
        (Cache(rows=1000, staging_rows=1000), 2),
    ]:
        tbe = make_module(device, placement, optimizer, weights_dtype=dtype, cache=cache)
        assert_same((train(tbe, batches, ahead), snapshot(tbe)), expected)


def test_long_runs_are_summed_in_an_order_that_placement_does_not_change(device):
    batches = [random_batch(seed, device, size=300, longest=9, weighted=True) for seed in range(3)]
    hbm, mixed = make_module(device, "hbm"), make_module(device, "mixed")
    assert_same(train(mixed, batches, ahead=1), train(hbm, batches))
    assert_same(snapshot(mixed), snapshot(hbm))


def test_a_table_trains_to_the_same_bits_beside_tables_of_other_widths(device):
    """One kernel serves all widths, and must sum each as a kernel of its own would."""
    rows, results = (40, 9, 9), []
    batches = [random_batch(seed, device, rows=rows, size=600, longest=9) for seed in range(4)]
    for dims in [(16, 12, 12), (16, 4, 64)]:
        tbe = make_module(device, rows=rows, dims=dims)
        for batch in batches:
            batch.forward(tbe)[:, :16].square().sum().backward()
        results.append(tbe.split_embedding_weights()[0])
    assert_same(*results)


ROWS, DIMS = (12, 20, 5), (4, 3, 4)
seeds = st.integers(0, 1000)


class AgainstHbm(RuleBasedStateMachine):
    """Treats a module like its twin in HBM, but for prefetches, warming and interruptions."""

    @initialize(
        placements=st.tuples(
            st.just("cached"), *[st.sampled_from(["cached", "uvm", "hbm"])] * 2
        ).flatmap(st.permutations),
        optimizer=st.sampled_from([optim.SGD(0.1), ADAGRAD, ADAM]),
        dtype=st.sampled_from([torch.float32, torch.float16]),
        accumulate=st.sampled_from([1, 1, 2]),
        cache=st.builds(
            Cache,
            policy=st.sampled_from(["lfu", "lru"]),
            rows=st.sampled_from([8, 1, 3, 14, 40]),
            staging_rows=st.integers(0, 6),
        ),
    )
    def build(self, placements, optimizer, dtype, accumulate, cache):
        options = {"weights_dtype": dtype, "accumulate": accumulate, "seed": 1}
        tables = [
            Table(f"t{i}", *shape)
            for i, shape in enumerate(zip(ROWS, DIMS, placements, strict=True))
        ]
        self.tbe = TableBatchedEmbedding(tables, optimizer, device="cpu", cache=cache, **options)
        self.hbm = make_module("cpu", "hbm", optimizer, rows=ROWS, dims=DIMS, **options)
        self.both = self.tbe, self.hbm
        self.saved = snapshot(self.hbm)
        self.queued, self.awaiting_backward = [], []

    def batch(self, seed):
        """One of the prefetched batches, in any order, or else a new one."""
        if self.queued and seed % 4:
            return self.queued.pop(seed % len(self.queued))
        return random_batch(seed, rows=ROWS, size=2, longest=3)

    def outputs(self, batch):
        outputs = [batch.forward(module) for module in self.both]
        assert_same(*outputs)
        return outputs

    @rule(seed=seeds)
    def prefetch(self, seed):
        self.queued.append(random_batch(seed, rows=ROWS, size=2, longest=3))
        self.queued[-1].prefetch(self.tbe)

    @precondition(lambda self: self.queued)
    @rule()
    def prefetch_again(self):
        self.queued[0].prefetch(self.tbe)

    @rule(seed=seeds)
    def forward(self, seed):
        batch = self.batch(seed)
        self.awaiting_backward.append((batch, self.outputs(batch)))

    @precondition(lambda self: self.awaiting_backward)
    @rule(seed=seeds)
    def backward(self, seed):
        batch, outputs = self.awaiting_backward.pop(seed % len(self.awaiting_backward))
        for output in outputs:
            if output.requires_grad:
                output.backward(batch.gradient(output))

    @rule(seed=seeds, count=st.integers(1, 6))
    def steps(self, seed, count):
        for i in range(count):
            self.forward(seed + i)
            self.backward(-1)

    @precondition(lambda self: self.awaiting_backward)
    @rule()
    def drop_output(self):
        self.awaiting_backward.pop(0)

    @rule(seed=seeds)
    def evaluate(self, seed):
        self.tbe.eval()
        with torch.no_grad():
            self.outputs(self.batch(seed))
        self.tbe.train()

    @rule()
    def flush(self):
        self.tbe.flush()

    @rule()
    def state_dict(self):
        for module in self.both:
            module.apply_gradients()
        self.saved = snapshot(self.tbe)
        assert_same(self.saved, snapshot(self.hbm))

    @rule(seed=seeds, whole=st.booleans())
    def load_state_dict(self, seed, whole):
        keys = list(self.saved) if whole else random.Random(seed).sample(list(self.saved), 2)
        for module in self.both:
            module.load_state_dict({key: self.saved[key] for key in keys}, strict=whole)

    @rule(table=st.integers(0, 2))
    def write_through_view(self, table):
        for module in self.both:
            module.split_embedding_weights()[table][::2] *= -0.5

    @rule(seed=seeds)
    def warm_cache(self, seed):
        table = next(t for t in self.tbe.tables if t.placement == "cached")
        counts = torch.randint(9, (table.rows,), generator=torch.Generator().manual_seed(seed))
        self.tbe.warm_cache({table.name: counts})

    @rule(trained=st.booleans(), table=st.none() | st.integers(0, 2))
    def freeze_or_thaw(self, trained, table):
        for module in self.both:
            if table is None:
                torch.nn.Sequential(module).requires_grad_(trained)
            else:
                set_trained(module, [table], trained)
        frozen = self.tbe._updates.frozen
        before = [self.tbe.read_rows(f"t{n}", torch.arange(ROWS[n])) for n in frozen]
        if not self.tbe.pending_gradients:
            self.steps(seed=0, count=2)
            assert_same(
                [self.tbe.read_rows(f"t{n}", torch.arange(ROWS[n])) for n in frozen], before
            )

    @rule(
        seed=seeds, line=st.integers(1, 700), call=st.sampled_from(["look up", "prefetch", "flush"])
    )
    def interrupt(self, seed, line, call):
        batch = self.batch(seed)
        calls = {
            "look up": lambda: batch.forward(self.tbe),
            "prefetch": lambda: batch.prefetch(self.tbe),
            "flush": self.tbe.flush,
        }
        interrupted_at(line, calls[call])

    @precondition(lambda self: self.queued)
    @rule(seed=seeds)
    def refill_a_prefetched_buffer(self, seed):
        ids = self.queued[seed % len(self.queued)].indices.numpy()
        ids[:] = (ids + seed) % min(ROWS)

    def teardown(self):
        if hasattr(self, "both"):
            self.state_dict()


TestAgainstHbm = pytest.mark.slow(AgainstHbm.TestCase)
TestAgainstHbm.settings = settings(max_examples=50, stateful_step_count=45)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "optimizer, cache",
    [
        (ADAGRAD, Cache(rows=900, staging_rows=300)),
        (ADAM, Cache(rows=200, policy="lru")),
        (ADAGRAD, Cache(rows=5000, staging_rows=300)),
    ],
    ids=["lfu", "small lru", "shared sweeps"],
)
def test_2000_steps_with_random_delays_on_every_stream(optimizer, cache):
    rows, rng = (5000, 3000, 50), random.Random(0)
    # The longer batches are sorted and matched with slots by CUDA graphs.
    batches = [
        random_batch(seed, "cuda", rows=rows, size=64, longest=(4, 12)[seed % 2])
        for seed in range(100)
    ]
    gradient = batches[0].gradient(torch.empty(64, 40, device="cuda"))
    tbe = make_module("cuda", "mixed", optimizer, rows=rows, cache=cache)
    hbm = make_module("cuda", "hbm", optimizer, rows=rows)
    caller = torch.cuda.Stream()
    own = tbe._runtime.batches.streams
    streams = [torch.cuda.current_stream(), caller, own.prepare, own.copy]
    torch.cuda.synchronize()

    def delay():
        """Stall a stream for up to 2 ms, which is long enough for the host to run ahead of it."""
        if rng.random() < 0.3:
            with torch.cuda.stream(rng.choice(streams)):
                torch.cuda._sleep(rng.randrange(4_000_000))

    order = rng.choices(batches, k=2000)
    queue, outputs = {}, []
    for step, batch in enumerate(order):
        for ahead in range(step + 1, min(step + rng.randrange(9), 1999) + 1):
            if ahead not in queue:
                delay()
                # Fresh tensors, made on the stream that prefetches and freed once used. The ids
                # are strided, so the module makes a copy of its own there too.
                with torch.cuda.stream(rng.choice(streams[:2])):
                    ids = order[ahead].indices[:, None].expand(-1, 2).contiguous()[:, 0]
                    fresh = Batch(ids, order[ahead].offsets.clone())
                    queue[ahead] = fresh, torch.cuda.current_stream().record_event()
                    fresh.prefetch(tbe)
        if step in queue:
            batch, copied = queue.pop(step)
            copied.wait()
            for tensor in (batch.indices, batch.offsets):
                tensor.record_stream(streams[0])
        delay()
        output = batch.forward(tbe)
        delay()
        output.backward(gradient)
        outputs.append(output.detach())
        if step % 400 == 399:
            tbe.flush()
    expected = []
    for batch in order:
        output = batch.forward(hbm)
        output.backward(gradient)
        expected.append(output.detach())
    assert_same(torch.stack(outputs), torch.stack(expected))
    assert_same(snapshot(tbe), snapshot(hbm))
    assert tbe.cache_stats().write_backs > 2000
