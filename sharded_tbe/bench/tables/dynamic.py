"""Time dynamic tables beside static ones that get the same batches as row numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded_tbe import DynamicTable, TableBatchedEmbedding
from sharded_tbe.bench.harness.batches import Inputs, draw, output_gradient
from sharded_tbe.bench.harness.timing import DrawnBatches, Timing
from sharded_tbe.bench.harness.workloads import Workload
from sharded_tbe.bench.tables.results import Result, per_step
from sharded_tbe.bench.tables.sides import DTYPES, Ours, Side, rounding_tolerance, time_sides
from sharded_tbe.tables import AnyTable

# Multiplying by an odd number spreads row numbers over 62 bits, and keeps them distinct.
_SPREAD, _ID_MASK = 0x1E3779B97F4A7C15, 2**62 - 1


def raw_ids(rows: Tensor) -> Tensor:
    return rows.long() * _SPREAD & _ID_MASK


class Dynamic(Ours):
    """Our module, with the large tables dynamic."""

    def tables(self) -> list[AnyTable]:
        capacities = map(self.workload.capacity, self.workload.features)
        return [
            DynamicTable(each.name, capacity, each.dim, each.placement) if capacity else each
            for each, capacity in zip(super().tables(), capacities, strict=True)
        ]

    def rows(self, ids: Sequence[Tensor]) -> list[Tensor]:
        """The rows of the ids that stand for these row numbers."""
        return [
            self.module.read_rows(table.name, raw_ids(each) if feature.large else each)
            for table, feature, each in zip(
                self.module.tables, self.workload.features, ids, strict=True
            )
        ]

    def first_rows(self, ids: Sequence[Tensor]) -> list[Tensor]:
        """Before any step, what `rows` will start as. A second module inserts the ids."""
        rows = self.rows(ids)
        for number, table in enumerate(self.module.tables):
            if isinstance(table, DynamicTable) and (count := len(ids[number])):
                fresh = TableBatchedEmbedding(
                    [DynamicTable(table.name, count, table.dim)],
                    pooling="none",
                    device=self.device,
                    weights_dtype=DTYPES[self.workload.dtype],
                    seed=0,
                )
                offsets = torch.tensor([0, count], device=self.device)
                rows[number] = fresh(raw_ids(ids[number]), offsets).detach()
        return rows


class Static(Ours):
    """Our module with static tables, as the peer of `Dynamic`."""

    name = "static"

    def restart(self, ids: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        for table, each, values in zip(self.module.tables, ids, rows, strict=True):
            self.module.write_rows(table.name, each, values)


class _Batch(NamedTuple):
    """One batch in the forms that the sides need."""

    as_rows: Inputs
    as_ids: Inputs
    large_ids: Tensor  # Those of the large tables alone.


def measure_dynamic(workload: Workload, timing: Timing) -> Result:
    """In HBM on a GPU the peer is FBGEMM, with its hash op. Elsewhere it is our static module."""
    device, steps = timing.device, timing.steps
    example = next(draw(workload, device))
    counts = torch.tensor([len(ids) for ids in example.split(workload)])
    features = torch.repeat_interleave(counts).to(device)
    is_large = torch.tensor([each.large for each in workload.features], device=device)[features]

    def in_all_forms(batch: Inputs) -> _Batch:
        ids = raw_ids(batch.indices).where(is_large, batch.indices)
        return _Batch(batch, batch._replace(indices=ids), ids[is_large])

    drawn = DrawnBatches(map(in_all_forms, draw(workload, device)), workload.warmup, timing)
    last = drawn.last
    gradient = output_gradient(workload, example)
    every_batch = [batch.as_rows for batch in drawn.in_order()]
    compared = _never_evicted(workload, every_batch)
    distinct = sum(len(ids.unique()) for ids in last.as_rows.split(workload))
    result = Result(workload=workload, ids=len(example.indices), distinct_rows=distinct)

    ours = Dynamic(workload, device)
    sides: list[Side] = [ours]
    settings: dict[str, str] = {}
    hash_ids: Callable[[Tensor], object] | None = None
    if not timing.alone and workload.placement == "hbm" and device.type == "cuda":
        from sharded_tbe.bench.tables.fbgemm import Fbgemm, ZeroCollisionHash

        fbgemm = Fbgemm(workload, device)
        settings["step"] = fbgemm.tune(partial(fbgemm.train, [example] * 4, gradient))
        hash_ids = ZeroCollisionHash(workload, features[is_large])
        sides.append(fbgemm)
    elif not timing.alone:
        sides.append(Static(workload, device))
    for peer in sides[1:]:
        peer.restart(compared, ours.first_rows(compared))

    def work(side: Side, batches: Sequence[_Batch]) -> Tensor:
        if side is ours:
            return side.train([batch.as_ids for batch in batches], gradient)
        if hash_ids is None:
            return side.train([batch.as_rows for batch in batches], gradient)
        for batch in batches:
            hash_ids(batch.large_ids)
            output = side.train([batch.as_rows], gradient)
        return output

    result.sides, stats = time_sides(sides, drawn, work, timing)
    for peer in sides[1:]:
        result.sides[peer.name].settings = settings
    timed_steps = steps * timing.rounds
    result.sides["ours"].keymap_per_step = per_step(list(stats.dynamic.values()), timed_steps)
    if workload.placement != "hbm":
        result.sides["ours"].cache_per_step = per_step([stats], timed_steps)

    tolerance = rounding_tolerance(workload, len(every_batch))
    output = ours.forward(last.as_ids)
    result.check("outputs", output.detach(), _expected_output(ours, last.as_rows), tolerance)
    output.backward(gradient)
    for peer in sides[1:]:
        work(peer, [last])
        for mine, theirs in zip(ours.rows(compared), peer.rows(compared), strict=True):
            result.check("rows", mine, theirs, tolerance)
    if rejected := sum(each.rejections for each in ours.module.cache_stats().dynamic.values()):
        result.error = f"{rejected:,} ids found no room, and so were not trained"
    result.compare()
    return result


def _never_evicted(workload: Workload, batches: Sequence[Inputs]) -> list[Tensor]:
    """Each table's row numbers in the last batch. Where some are evicted, those in every batch."""
    kept = [ids.unique().long() for ids in batches[-1].split(workload)]
    if workload.capacity_fraction != 1:
        for batch in batches:
            for number, ids in enumerate(batch.split(workload)):
                if workload.features[number].large:
                    kept[number] = kept[number][torch.isin(kept[number], ids.long())]
    return kept


def _expected_output(ours: Dynamic, batch: Inputs) -> Tensor:
    """The batch's output by plain torch, from the rows that its ids have now."""
    workload = ours.workload
    rows = [each.float() for each in ours.rows(batch.split(workload))]
    if workload.pooling == "none":
        return torch.cat(rows)
    lengths = batch.offsets.diff().split(workload.batch_sizes)
    pooled = [
        F.embedding_bag(
            torch.arange(len(own), device=own.device),
            own,
            (of_bags.cumsum(0) - of_bags).long(),
            mode=workload.pooling,
        )
        for own, of_bags in zip(rows, lengths, strict=True)
    ]
    return torch.cat(pooled, dim=1)
