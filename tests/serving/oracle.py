"""What a lookup should give, from an export's bytes and torch's EmbeddingBag."""

import numpy as np
import torch
import torch.nn.functional as F

from sharded_tbe.serving.files import Snapshot


def decode(packed, dim, precision):
    data = packed.numpy()
    if precision == "fp16":
        return torch.from_numpy(data.copy().view(np.float16).astype(np.float32))
    bits = int(precision[3:])
    header = data[:, :4].copy().view(np.float16).astype(np.float32)
    digits = np.unpackbits(data[:, 4:], axis=1, bitorder="little")[:, : dim * bits]
    codes = digits.reshape(len(data), dim, bits) @ 2.0 ** np.arange(bits)
    return torch.from_numpy(codes * header[:, :1] + header[:, 1:]).float()


def stored(path):
    """Each table of an export in fp32, with zeros for its pruned rows."""
    export, tables = Snapshot(path), {}
    for name, table in export.tables.items():
        tables[name] = torch.zeros(table.rows, table.dim)
        for ids, packed in export.parts(name):
            tables[name][ids] = decode(packed, table.dim, export.manifest.precision)
    return tables


def random_weights(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def random_request(rows, batch, seed=0, longest=4):
    """Ids from -1 up, for features whose tables have `rows`."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (len(rows), batch), generator=generator)
    ids = [
        torch.randint(-1, count, (int(total),), generator=generator)
        for count, total in zip(rows, lengths.sum(1), strict=True)
    ]
    return torch.cat(ids), F.pad(lengths.flatten().cumsum(0), (1, 0))


def pooled(tables, modes, indices, offsets, weights=None):
    """`tables` and `modes` have an entry for each feature."""
    batch, outputs = (len(offsets) - 1) // len(tables), []
    for feature, (table, mode) in enumerate(zip(tables, modes, strict=True)):
        bags = offsets[feature * batch : (feature + 1) * batch + 1].long()
        ids, table = indices[bags[0] : bags[-1]].long() + 1, F.pad(table, (0, 0, 1, 0))
        if mode == "none":
            outputs.append(table[ids])
            continue
        scale = None if weights is None else weights[bags[0] : bags[-1]]
        sums = F.embedding_bag(
            ids, table, bags[:-1] - bags[0], mode="sum", per_sample_weights=scale
        )
        outputs.append(sums / bags.diff().clamp(min=1)[:, None] if mode == "mean" else sums)
    return torch.cat(outputs, 0 if modes[0] == "none" else 1)
