"""`sharded-tbe serve` under load, beside a plain aiohttp handler around FBGEMM.

The two servers and the clients are processes of their own, and meet on loopback.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from sharded_tbe._util.extras import require_torchrec
from sharded_tbe._util.memory import core_limit
from sharded_tbe.bench.serving import load_clients
from sharded_tbe.bench.serving.load_clients import Encoding, Order, Tally
from sharded_tbe.errors import InvalidStateError, InvalidValueError
from sharded_tbe.features.recipe import DenseRecipe, Recipe, SparseRecipe
from sharded_tbe.models.building import build
from sharded_tbe.models.description import ModelDescription
from sharded_tbe.server.access import TOKEN_VARIABLE
from sharded_tbe.serving import files
from sharded_tbe.serving.manifest import Manifest, StoredTable, TrainingFiles, Version

TOLERANCE = 5e-4  # FBGEMM's CUDA kernels scale each value in fp16.
_SMALLEST_TABLE = 10
_MAX_CLIENT_PROCESSES = 8
_WARM_UP_SHARE = 0.3


@dataclass(frozen=True, kw_only=True)
class Load:
    """The clients, and a DLRM on Criteo's columns with int8 tables."""

    clients: int = 64
    rows: int = 100  # In a request.
    seconds: float = 1.0  # Of one turn.
    rounds: int = 3
    max_table_rows: int = 500_000
    dim: int = 64
    hidden: tuple[int, ...] = (512, 256)  # The layers of both MLPs.


def measure_load(device: torch.device, load: Load) -> dict[str, Any]:
    """Requests a second and latencies of both servers in each encoding, as plain data."""
    require_torchrec("Timing the server")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        export = str(_write_export(Path(scratch, "export"), load))

        def start(name: str, *arguments: str) -> _Process:
            return stack.enter_context(_started(Path(scratch, f"{name}.log"), arguments))

        serve = ["serve", export, "--port=0", f"--devices={device}", "--placement=hbm"]
        ours = start("server", "sharded_tbe", *serve)
        plain = start("plain", f"{__package__}.load_plain", export, str(device))
        count = min(load.clients, _MAX_CLIENT_PROCESSES, max(core_limit() // 2, 1))
        clients = [start(f"clients-{number}", load_clients.__name__) for number in range(count)]
        our_url, plain_url = (server.read_line().split()[-1] for server in (ours, plain))
        urls = {
            "ours": f"{our_url}/v2/models/predict/infer",
            "plain_on_loop": f"{plain_url}/loop",
            "plain_in_threads": f"{plain_url}/threads",
        }
        results = [_compare(clients, urls, encoding, load) for encoding in get_args(Encoding)]
    return {**asdict(load), "client_processes": count, "results": results}


def show_load(report: dict[str, Any]) -> None:
    """Print what `measure_load` has returned."""
    title = f"{report['clients']} clients, {report['rows']} rows a request"
    table = Table("encoding", "server", "requests/s", "p50 ms", "p99 ms", "ratio", title=title)
    for result in report["results"]:
        for name, side in result["sides"].items():
            table.add_row(
                result["encoding"],
                name.replace("_", " "),
                f"{side['requests_per_second']:,.0f}",
                f"{side['p50_ms']:.1f}",
                f"{side['p99_ms']:.1f}",
                f"{result['ratio']:.2f}" if name == "ours" else "",
            )
    Console().print(table)


class _Process:
    """A child that talks in lines, and whose errors go to a file."""

    def __init__(self, child: subprocess.Popen[str], log: Path) -> None:
        assert child.stdin is not None and child.stdout is not None
        self._input, self._output, self._log = child.stdin, child.stdout, log

    def write_line(self, line: str) -> None:
        print(line, file=self._input, flush=True)

    def read_line(self) -> str:
        if line := self._output.readline():
            return line
        raise InvalidStateError(f"the process {self._log.stem} ended:\n{self._log.read_text()}")


@contextlib.contextmanager
def _started(log: Path, arguments: tuple[str, ...]) -> Iterator[_Process]:
    """Run `python -m` with these arguments, for as long as the block lasts."""
    environment = {key: value for key, value in os.environ.items() if key != TOKEN_VARIABLE}
    pipe, command = subprocess.PIPE, [sys.executable, "-m", *arguments]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=environment
        ) as child,
    ):
        try:
            yield _Process(child, log)
        finally:
            child.kill()


def _write_export(path: Path, load: Load) -> Path:
    """Random weights. The tables' sizes rise evenly on a logarithmic scale, as Criteo's do."""
    names, numbers = load_clients.ID_COLUMNS, load_clients.NUMBER_COLUMNS
    sizes = np.geomspace(_SMALLEST_TABLE, load.max_table_rows, len(names)).astype(int).tolist()
    tables = [
        StoredTable(name=name, rows=rows, dim=load.dim)
        for name, rows in zip(names, sizes, strict=True)
    ]
    hidden = list(load.hidden)
    model = ModelDescription(
        type="dlrm", bottom=hidden, top=hidden, cross_layers=1, cross_rank=1, options={}
    )
    sparse = tuple(SparseRecipe(name=t.name, column=t.name, rows=t.rows) for t in tables)
    manifest = Manifest(
        version=Version.start(),
        precision="int8",
        features=[(name, name) for name in names],
        tables=tables,
        recipe=Recipe(dense=DenseRecipe(columns=tuple(numbers)), sparse=sparse),
        dense_model=model,
        training_files=TrainingFiles(
            kind="text", format="criteo", label="label", encoding="utf-8", quotes=None, decimal=None
        ),
    )
    generator = torch.Generator().manual_seed(0)

    def chunks(table: StoredTable) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for ids in torch.arange(table.rows).split(table.part_rows):
            yield ids, torch.empty(len(ids), table.dim).uniform_(-1, 1, generator=generator)

    dense = build(model, len(numbers), dict.fromkeys(names, load.dim)).state_dict()
    return files.write(path, manifest, map(chunks, tables), dense).path


def _compare(
    clients: list[_Process], urls: dict[str, str], encoding: Encoding, load: Load
) -> dict[str, Any]:
    """Let the sides take turns. The ratio is to the better of the plain handler's two ways."""

    def turn(url: str, seconds: float) -> list[Tally]:
        for number, process in enumerate(clients):
            seeds = list(range(number, load.clients, len(clients)))
            process.write_line(json.dumps(Order(url, encoding, load.rows, seeds, seconds)))
        return [Tally(*json.loads(process.read_line())) for process in clients]

    for url in urls.values():
        turn(url, load.seconds * _WARM_UP_SHARE)
    turns: dict[str, list[list[Tally]]] = {name: [] for name in urls}
    for _ in range(load.rounds):
        for name, url in urls.items():
            turns[name].append(turn(url, load.seconds))
    sides = {name: _summarize(tallies, load.seconds) for name, tallies in turns.items()}
    ours, *plain = (side["requests_per_second"] for side in sides.values())
    if not max(plain):
        raise InvalidValueError(f"the plain handler answered nothing in {load.seconds} s")
    difference = max(_difference(turns["ours"], turns[name]) for name in urls if name != "ours")
    if not difference <= TOLERANCE:
        raise InvalidValueError(f"{encoding}: the servers' predictions differ by {difference:.1e}")
    return {
        "encoding": encoding,
        "sides": sides,
        "ratio": ours / max(plain),
        "largest_difference": difference,
    }


def _summarize(turns: list[list[Tally]], seconds: float) -> dict[str, Any]:
    rates = [sum(tally.in_time for tally in turn) / seconds for turn in turns]
    latencies = [each for turn in turns for tally in turn for each in tally.latencies]
    p50, p99 = (1e3 * np.percentile(latencies, [50, 99])).tolist()
    return {
        "requests_per_second": statistics.median(rates),
        "each_round": rates,
        "p50_ms": p50,
        "p99_ms": p99,
    }


def _difference(ours: list[list[Tally]], theirs: list[list[Tally]]) -> float:
    """The largest between the replies that two sides gave under load to the same bodies."""
    first, second = (
        {key: row for turn in side for tally in turn for key, row in tally.predictions.items()}
        for side in (ours, theirs)
    )
    shared = first.keys() & second.keys()
    return float(np.abs([np.subtract(first[key], second[key]) for key in shared]).max())
