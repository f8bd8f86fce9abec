"""Write a checkpoint of dynamic tables, and what they held as it was saved.

    torchrun --nproc-per-node 2 -m tests.release.write_checkpoint_fixture \
        tests/release/checkpoints/format-N

Run it once for each new format of checkpoints. Never edit or rewrite its output.
"""

import sys
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

from sharded_tbe import checkpoint, optim
from sharded_tbe._util.ranks import start_process_group
from tests.release.support import SAVED_STEP, write_checksums

IDS = torch.tensor([0, 2**63 - 1, -(2**63), *(number << 40 for number in range(1, 22))])


def contents_by_id(shards, gather=lambda own: [own]):
    """Each table's tensors in the order of its ids. Of `item`, also its rows' positions."""
    own = []
    for shard in shards:
        fields = {"weight": shard.weight, **shard.state, "ids": torch.arange(len(shard.weight))}
        whole = {"step": torch.tensor(shard.step)}
        if shard.dynamic:
            keymap = shard.dynamic.keymap
            fields |= {"ids": keymap.ids, "last_used": keymap.last_used, "uses": keymap.uses}
            whole["clock"] = keymap.clock
            if shard.name == "item":
                whole |= {"positions": keymap.ids, "sightings": keymap.sightings}
        lines = {name: values[fields["ids"] != -1] for name, values in fields.items()}
        own.append((shard.name, lines, {name: value.clone() for name, value in whole.items()}))
    contents, parts = {}, defaultdict(list)
    for table, lines, whole in (each for of_rank in gather(own) for each in of_rank):
        contents |= {f"{table}.{name}": value for name, value in whole.items()}
        parts[table].append(lines)
    for table, of_shards in parts.items():
        joined = {name: torch.cat([lines[name] for lines in of_shards]) for name in of_shards[0]}
        contents |= {f"{table}.{n}": v[joined["ids"].argsort()] for n, v in joined.items()}
    return contents


def write(out):
    from tests.distributed.cases.dynamic import gathered
    from tests.distributed.support import Run, Spec, World, batches_of

    start_process_group("gloo")
    world = World(dist.get_rank(), [torch.device("cpu")] * 2, out)
    specs = [
        Spec("user", "row_wise", "cached", rows=40, dim=4),
        Spec("item", home=1, rows=12, dim=4),
        Spec("static", rows=5, dim=4),
    ]
    dynamic = {name: {"admit_after": 2, "admission_counters": 64} for name in ("user", "item")}
    fused = {"optimizer": optim.PartialRowwiseAdam(0.1)}
    run = Run(world, specs, fused, load=False, seed=0, dynamic_tables=dynamic)
    batches = batches_of(
        world, [Spec("user", rows=24), Spec("item", rows=24), specs[2]], SAVED_STEP
    )
    for batch in batches:
        ids = batch.features.values()[: batch.features.offset_per_key()[2]]
        ids.copy_(IDS[ids])
    run.train(batches)
    contents = contents_by_id(checkpoint.table_shards(run.model), gathered)
    checkpoint.save(out / "checkpoint", run.model.module.sparse, extra={"step": SAVED_STEP})
    if world.rank == 0:
        safetensors.torch.save_file(contents, out / "expected.safetensors")
        write_checksums(out)
    dist.destroy_process_group()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
