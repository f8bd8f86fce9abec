"""One process of clients for the load benchmark, each with a connection of its own.

It reads an `Order` from each line of its input, and writes a `Tally` for it. It imports no torch.
"""

import asyncio
import json
import sys
import time
from typing import Any, Literal, NamedTuple

import aiohttp
import numpy as np

Encoding = Literal["json", "binary"]

JSON_LENGTH = "Inference-Header-Content-Length"
NUMBER_COLUMNS = [f"I{number}" for number in range(1, 14)]
ID_COLUMNS = [f"C{number}" for number in range(1, 27)]
MISSING_SHARE = 0.05
BODIES_PER_CLIENT = 4
REQUEST_SECONDS = 60


class Order(NamedTuple):
    """Tells some clients to send one request after another, for a time."""

    url: str
    encoding: Encoding
    rows: int
    clients: list[int]  # Each client's seed.
    seconds: float


class Tally(NamedTuple):
    """What came of an order."""

    latencies: list[float]  # Of every request, in seconds.
    in_time: int  # The requests that ended before the time was up.
    predictions: dict[str, list[float]]  # The last reply to each body that was sent.


class Body(NamedTuple):
    """A request, ready to send."""

    data: bytes
    headers: dict[str, str]


def make_body(seed: tuple[int, int], rows: int, encoding: Encoding) -> Body:
    """Rows like Criteo's: counts, and skewed ids of 8 hexadecimal digits. Some are missing."""
    random = np.random.default_rng(seed)
    inputs, tensors = [], []
    for name in NUMBER_COLUMNS + ID_COLUMNS:
        is_missing = random.random(rows) < MISSING_SHARE
        if name in NUMBER_COLUMNS:
            counts = np.where(is_missing, np.nan, random.geometric(0.02, rows)).astype("<f4")
            values = [None if np.isnan(count) else count for count in counts.tolist()]
            datatype, tensor = "FP32", counts.tobytes()
        else:
            ids = random.zipf(1.1, rows).astype(np.uint32) * np.uint32(2_654_435_761)
            words = np.where(is_missing, "", np.char.mod("%08x", ids)).tolist()
            datatype, values = "BYTES", words
            tensor = b"".join(len(word).to_bytes(4, "little") + word.encode() for word in words)
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": [rows]}
        if encoding == "json":
            entry["data"] = values
        else:
            entry["parameters"] = {"binary_data_size": len(tensor)}
            tensors.append(tensor)
        inputs.append(entry)
    document = {"inputs": inputs, "parameters": {"binary_data_output": encoding == "binary"}}
    text = json.dumps(document, separators=(",", ":")).encode()
    headers = {JSON_LENGTH: str(len(text))} if tensors else {}
    return Body(b"".join([text, *tensors]), headers)


def _predictions(reply: bytes, json_length: str | None) -> list[float]:
    if json_length is None:
        return json.loads(reply)["outputs"][0]["data"]
    return np.frombuffer(reply, "<f4", offset=int(json_length)).tolist()


async def _carry_out(order: Order, bodies: dict[int, list[Body]]) -> Tally:
    latencies: list[float] = []
    ends: list[float] = []
    replies: dict[str, tuple[bytes, str | None]] = {}
    deadline = time.perf_counter() + order.seconds

    async def client(seed: int) -> None:
        timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            sent = 0
            while (start := time.perf_counter()) < deadline or not sent:
                number = sent % BODIES_PER_CLIENT
                data, headers = bodies[seed][number]
                async with session.post(order.url, data=data, headers=headers) as response:
                    reply = await response.read()
                if response.status != 200:
                    raise RuntimeError(f"{order.url} answered {response.status}: {reply!r:.300}")
                ends.append(time.perf_counter())
                latencies.append(ends[-1] - start)
                replies[f"{seed}.{number}"] = reply, response.headers.get(JSON_LENGTH)
                sent += 1

    await asyncio.gather(*map(client, order.clients))
    predictions = {key: _predictions(*reply) for key, reply in replies.items()}
    return Tally(latencies, sum(end <= deadline for end in ends), predictions)


def main() -> None:
    bodies: dict[Encoding, dict[int, list[Body]]] = {}
    for line in sys.stdin:
        order = Order(*json.loads(line))
        if order.encoding not in bodies:
            bodies[order.encoding] = {
                seed: [
                    make_body((seed, number), order.rows, order.encoding)
                    for number in range(BODIES_PER_CLIENT)
                ]
                for seed in order.clients
            }
        print(json.dumps(asyncio.run(_carry_out(order, bodies[order.encoding]))), flush=True)


if __name__ == "__main__":
    main()
