"""`sharded-tbe bench serving`: lookups in an export, beside FBGEMM's bare inference module."""

import itertools
import json as jsonlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
import typer
from rich.console import Console
from rich.table import Table
from torch import Tensor

from sharded_tbe._util.extras import require_torchrec
from sharded_tbe.bench.harness.batches import Inputs, draw
from sharded_tbe.bench.harness.memory import Meter, release
from sharded_tbe.bench.harness.timing import alternate
from sharded_tbe.bench.harness.workloads import Workload, workload
from sharded_tbe.bench.tables.results import describe_machine
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.serving import Lookup, export_tables
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.quantize import BITS, Precision
from sharded_tbe.sizing import Placement
from sharded_tbe.tables import MAX_DIM

PLACEMENTS: tuple[Placement, ...] = ("hbm", "uvm", "cached")


def main(
    precision: Annotated[Precision, typer.Option(help="How rows are stored.")] = "int8",
    batch_size: Annotated[int, typer.Option(help="Samples in a request.", min=1)] = 8192,
    dim: Annotated[int, typer.Option(help="A multiple of 4.", min=4, max=MAX_DIM)] = 128,
    max_rows: Annotated[
        int | None, typer.Option(help="Cap each table: 2,000,000, or 200,000 on a CPU.", min=1)
    ] = None,
    device: Annotated[
        Literal["cuda", "cpu"] | None, typer.Option(help="The GPU, if there is one.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each side takes.", min=1)] = 5,
    json: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
) -> None:
    """Time quantized lookups in the `dcn` tables, in each placement."""
    require_torchrec("Timing lookups")
    where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    cuda = where.type == "cuda"
    if cuda and not torch.cuda.is_available():
        raise InvalidValueError("--device cuda needs a GPU, and torch finds none")
    if dim % 4:
        raise InvalidValueError(f"--dim must be a multiple of 4 for FBGEMM's side, not {dim}")
    max_rows = max_rows or (2_000_000 if cuda else 200_000)
    load = workload("dcn-cached").adjusted(max_rows=max_rows, dim=dim, batch_size=batch_size)
    load.validate()

    stream = draw(load, where)
    counts = (100, *[20] * rounds) if cuda else [2] * (1 + rounds)
    warmup, *turns = (list(itertools.islice(stream, count)) for count in counts)
    with tempfile.TemporaryDirectory() as scratch:
        export, exact = _export(Path(scratch, "export"), load, precision, turns[-1][-1])
        results = []
        for placement in PLACEMENTS if cuda else PLACEMENTS[:1]:
            results.append(_measure(export, load, placement, warmup, turns, exact))
            release()

    settings = {"precision": precision, "batch_size": batch_size, "dim": dim, "max_rows": max_rows}
    _show(results, settings, "RAM" if not cuda else None)
    if json:
        report = {"machine": describe_machine(where), **settings, "results": results}
        json.parent.mkdir(parents=True, exist_ok=True)
        json.write_text(jsonlib.dumps({"format_version": 1, **report}, indent=1) + "\n")


def _export(
    path: Path, load: Workload, precision: Precision, batch: Inputs
) -> tuple[Snapshot, Tensor]:
    """Export random tables, and pool `batch` in their unquantized rows."""
    device = batch.indices.device
    generator = torch.Generator(device).manual_seed(0)
    weights, pooled = {}, []
    for number, (feature, ids) in enumerate(zip(load.features, batch.split(load), strict=True)):
        rows = torch.empty(feature.rows, feature.dim, device=device)
        weights[f"table{number}"] = rows.uniform_(-1, 1, generator=generator)
        pooled.append(F.embedding_bag(ids.view(load.batch_size, -1), rows, mode="mean"))
    return Snapshot(export_tables(path, weights, precision)), torch.cat(pooled, 1)


def _bare(
    export: Snapshot, placements: dict[str, Placement], fraction: float, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    """FBGEMM's module on the same rows, with its own bounds check and no counters."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

    names = {"hbm": "DEVICE", "uvm": "MANAGED", "cached": "MANAGED_CACHING"}
    kind, specs = fbgemm.SparseType(export.manifest.precision), []
    for name, table in export.tables.items():
        location = names[placements[name]] if device.type == "cuda" else "HOST"
        specs.append((name, table.rows, table.dim, kind, fbgemm.EmbeddingLocation[location]))
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs,
        device=device,
        output_dtype=fbgemm.SparseType.FP32,
        cache_load_factor=fraction,
        uvm_host_mapped=True,
    )
    module.initialize_weights()
    for name, (rows, _) in zip(export.tables, module.split_embedding_weights(False), strict=True):
        for ids, packed in export.parts(name):
            rows[int(ids[0]) : int(ids[-1]) + 1, : packed.shape[1]] = packed.to(device)
    return module


def _measure(
    export: Snapshot,
    load: Workload,
    placement: Placement,
    warmup: Sequence[Inputs],
    turns: Sequence[Sequence[Inputs]],
    exact: Tensor,
) -> dict[str, Any]:
    device, last = exact.device, turns[-1][-1]
    chosen = load.adjusted(placement=placement).placements
    placements = dict(zip(export.tables, chosen, strict=True))
    ours = Lookup(export.path, device, placements, cache_fraction=load.cache_fraction)
    theirs = _bare(export, placements, load.cache_fraction, device)
    sides = [
        SimpleNamespace(name=name, module=module, device=device, meter=Meter(device))
        for name, module in (("ours", ours), ("fbgemm", theirs))
    ]

    def serve(side: Any, batches: Sequence[Inputs]) -> None:
        for batch in batches:
            side.module(batch.indices, batch.offsets)

    for side in sides:
        serve(side, warmup)
    ours.reset_cache_stats()
    times = alternate(sides, turns, serve)
    stats = ours.cache_stats()

    output = ours(last.indices, last.offsets)
    if not torch.equal(output, theirs(last.indices, last.offsets)):
        raise InvalidValueError(f"{placement}: our output differs from FBGEMM's on the same rows")
    lengths = torch.tensor([f.ids_per_bag for f in load.features], device=device)
    means = output / lengths.repeat_interleave(load.features[0].dim)
    error = float((means - exact).abs().max())
    limit = 1 / (2 ** BITS[export.manifest.precision] - 1) + 2e-3  # half a step, and fp16's
    if not error <= limit:
        raise InvalidValueError(
            f"{placement}: a value is {error:.1e} from the exact one, past {limit:.1e}"
        )
    seconds = times["ours"].median / 1e3
    return {
        "placement": placement,
        "ms": {name: asdict(time) for name, time in times.items()},
        "ratio": times["fbgemm"].median / times["ours"].median,
        "samples_per_second": load.batch_size / seconds,
        "ids_per_second": len(last.indices) / seconds,
        "cache": asdict(stats),
        "largest_error": error,
    }


def _show(results: list[dict[str, Any]], settings: dict[str, Any], place: str | None) -> None:
    columns = ("placement", "ms", "FBGEMM ms", "ratio", "samples/s", "M ids/s", "misses")
    table = Table(*columns, title=", ".join(f"{key} {value}" for key, value in settings.items()))
    for result in results:
        cache = result["cache"]
        table.add_row(
            place or result["placement"],
            *(f"{result['ms'][side]['median']:.3f}" for side in ("ours", "fbgemm")),
            f"{result['ratio']:.2f}",
            f"{result['samples_per_second']:,.0f}",
            f"{result['ids_per_second'] / 1e6:,.1f}",
            f"{cache['unique_misses'] / cache['unique_ids']:.1%}" if cache["calls"] else "",
        )
    Console().print(table)
