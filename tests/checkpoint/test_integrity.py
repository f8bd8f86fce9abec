"""A checkpoint that has changed on the disk is refused, and the model is left as it was."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_tbe import checkpoint
from tests.checkpoint.test_checkpoint import Trainer, assert_equal, saved  # noqa: F401

FILES = ["checkpoint.json", ".metadata", "__0_0.distcp"]
RELEASED = Path(__file__).parents[1] / "release/fixtures/a3505eb"


def flip(file, position, bit=6):
    data = bytearray(file.read_bytes())
    data[position % len(data)] ^= 1 << bit
    file.write_bytes(data)


@pytest.mark.parametrize("name", FILES)
def test_any_flipped_bit_is_refused_or_changes_no_value(saved, name):  # noqa: F811
    expected, untouched = Trainer().run(range(2)).snapshot(), Trainer(seed=1).snapshot()
    refusals = []

    @settings(max_examples=40)
    @given(st.integers(0, 10**6), st.integers(0, 7))
    def check(position, bit):
        trainer = Trainer(seed=1)
        flip(saved / name, position, bit)
        try:
            checkpoint.load(saved, trainer, trainer.optimizer)
        except ValueError as error:
            refusals.append(str(error))
            assert_equal(trainer.snapshot(), untouched)
        else:
            assert_equal(trainer.snapshot(), expected)
        finally:
            flip(saved / name, position, bit)

    check()
    assert len(refusals) >= 10 and all(name in message for message in refusals)


def test_a_file_of_another_checkpoint_is_refused(saved, tmp_path):  # noqa: F811
    later = Trainer().run(range(3))
    checkpoint.save(tmp_path / "later", later, later.optimizer)
    shutil.copy(tmp_path / "later/__0_0.distcp", saved)
    with pytest.raises(ValueError, match="another checksum"):
        checkpoint.load(saved, Trainer())


def test_a_reader_checks_the_rows_that_it_reads(tmp_path):
    folder = shutil.copytree(next(RELEASED.glob("**/checkpoints/step-*")), tmp_path / "old")
    reader = checkpoint.Reader(folder)
    table = next(iter(reader.tables))
    row = reader.rows(table)[0].numpy().tobytes()
    file = next(file for file in folder.glob("*.distcp") if row in file.read_bytes())
    flip(file, file.read_bytes().index(row))
    with pytest.raises(ValueError, match=f"{file.name} has another checksum"):
        checkpoint.Reader(folder).rows(table)


def test_checksums_do_not_depend_on_torchs_setting(tmp_path):
    trainer = Trainer()
    torch.serialization.set_crc32_options(False)
    try:
        checkpoint.save(tmp_path / "x", trainer)
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    file = tmp_path / "x/__0_0.distcp"
    flip(file, file.read_bytes().index(trainer.snapshot()["tables.c.weight"].numpy().tobytes()))
    with pytest.raises(ValueError, match="another checksum"):
        checkpoint.load(tmp_path / "x", trainer)


def test_an_edited_header_loads_once_its_checksum_is_deleted(saved):  # noqa: F811
    header = json.loads((saved / "checkpoint.json").read_text()) | {"extra": "edited"}
    (saved / "checkpoint.json").write_text(json.dumps(header))
    with pytest.raises(ValueError, match='delete its "crc32"'):
        checkpoint.Reader(saved)
    del header["crc32"]
    (saved / "checkpoint.json").write_text(json.dumps(header))
    assert checkpoint.Reader(saved).extra == "edited"
