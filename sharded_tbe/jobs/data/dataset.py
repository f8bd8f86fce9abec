"""A job's data: its training and held-out rows, as batches for any rank."""

import math
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from typing import Literal

import torch

from sharded_tbe._util.checks import check_choice, check_count
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data import stream
from sharded_tbe.jobs.data.batch import Batch
from sharded_tbe.jobs.data.files import Files, find_files
from sharded_tbe.jobs.data.rows import Chunk, Rows, Source
from sharded_tbe.jobs.data.synthetic import Synthetic
from sharded_tbe.tables import MAX_ROWS

Split = Literal["train", "eval"]


class Dataset:
    """The rows that `config` describes.

    `features` maps each sparse feature's name to the rows of its table, in the order that
    batches have. Construction finds the files and checks their columns.
    """

    def __init__(self, config: DataConfig, features: Mapping[str, int]) -> None:
        if not features:
            raise InvalidValueError("the data needs at least one sparse feature")
        for name, rows in features.items():
            check_count(f"the rows of the table of feature {name!r}", rows, 1, MAX_ROWS)
        for name in config.features:
            if name not in features:
                raise InvalidValueError(
                    f"data.features.{name}: no table has this feature; "
                    f"they have {', '.join(features)}"
                )
        self.config = config
        self.features = dict(features)
        self._source: Source
        self._held_out: Source | None = None
        if config.format == "synthetic":
            self._source = Synthetic(config, features)
            return
        paths = find_files("data.path", config.path, config.format)
        if config.eval_path:
            held_out = find_files("data.eval_path", config.eval_path, config.format)
            self._held_out = Files(held_out, config, features)
            taken = {path.resolve() for path in held_out}
            paths = [path for path in paths if path.resolve() not in taken]
            if not paths:
                raise InvalidValueError("data.eval_path holds out every file of data.path")
        self._source = Files(paths, config, features)

    def rows(self, split: Split) -> int:
        """The number of rows in a split. Text files are read once to count them."""
        check_choice("split", split, Split)
        if self._held_out:
            return (self._source if split == "train" else self._held_out).count()
        total = self._source.count()
        held_out = math.ceil(round(total * self.config.eval_fraction, 6))
        if held_out == total:
            raise InvalidValueError(
                f"data.eval_fraction leaves none of the data's {total:,} rows for training"
            )
        return total - held_out if split == "train" else held_out

    def batches(
        self,
        split: Split,
        batch_size: int | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        epoch: int = 0,
        pin_for: torch.device | None = None,
    ) -> Generator[Batch, None, None]:
        """One pass over a split from row `start`, read ahead on other threads.

        `batch_size` counts the rows of all ranks together. A global batch has the same rows on
        any number of ranks, and every rank gets the same number of batches; the last may be
        short. `epoch` seeds the shuffle. If `pin_for` is a CUDA device, batches are pinned.
        Close the generator to stop early.
        """
        check_choice("split", split, Split)
        batch_size = self.config.batch_size if batch_size is None else batch_size
        check_count("the batch size", batch_size, 1, 2**30)
        check_count("rank", rank, 0, world_size - 1)
        share = stream.Share(check_count("start", start, 0, 2**62), batch_size, rank, world_size)
        window = self.config.shuffle_rows if split == "train" else 0
        first = start - start % window if window else start
        chunks = self._chunks(split, first)
        groups = stream.windows(chunks, window) if window else ([chunk] for chunk in chunks)
        seed = [self.config.seed, epoch] if window else None
        loaded = stream.own_rows(groups, first, share, seed, self.config.workers)
        blank = partial(Rows.blank, dense=self.config.num_dense, features=len(self.features))
        batches = stream.batches(loaded, share, blank)
        if pin_for is not None and pin_for.type == "cuda":
            index = torch.cuda.current_device() if pin_for.index is None else pin_for.index
            batches = _pinned(batches, index)
        return stream.run_ahead(batches)

    def _chunks(self, split: Split, start: int) -> Iterator[Chunk]:
        if self._held_out:
            return (self._source if split == "train" else self._held_out).chunks(start)
        if split == "eval":
            return self._source.chunks(self.rows("train") + start)
        if not self.config.eval_fraction:
            return self._source.chunks(start)
        return stream.head(self._source.chunks(start), self.rows("train") - start)


def _pinned(batches: Iterator[Batch], device: int) -> Generator[Batch, None, None]:
    # A new thread starts on device 0, where pinning would give every rank a context.
    torch.cuda.set_device(device)
    for batch in batches:
        yield batch.pin_memory()
