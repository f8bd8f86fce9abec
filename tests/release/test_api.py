"""A program written against a release keeps working: no fact in `api.txt` may stop being true."""

from pathlib import Path

import pytest

import sharded_tbe
from sharded_tbe import checkpoint
from tests.release import api

pytest.importorskip("torchrec")


def test_nothing_that_was_public_has_changed():
    assert sorted(api.recorded() - api.facts()) == []


def test_all_that_is_public_is_recorded():
    new = sorted(api.facts() - api.recorded())
    assert new == [], "If these are meant to be public, run `python -m tests.release.api`."


def test_the_docs_import_only_public_names():
    imported = set(api.documented_imports(Path(__file__).parents[2]))
    public = {name for name, _ in api.public_objects()} | set(api.PUBLIC_MODULES)
    assert len(imported) > 15
    assert sorted(imported - public) == []


def renamed(folder, model, optimizer=None, *, only=None, process_group=None): ...
def reordered(model, path, optimizer=None, *, only=None, process_group=None): ...
def keyword_only(path, model, *, optimizer=None, only=None, process_group=None): ...
def other_default(path, model, optimizer=None, *, only="weights", process_group=None): ...
def more_required(path, model, optimizer=None, *, strict, only=None, process_group=None): ...


@pytest.mark.parametrize("load", [renamed, reordered, keyword_only, other_default, more_required])
def test_a_broken_signature_is_noticed(load, monkeypatch):
    monkeypatch.setattr(checkpoint, "load", load)
    lost = api.recorded() - api.facts()
    assert lost and all(line.startswith("sharded_tbe.checkpoint.load ") for line in lost)


def test_a_removed_method_is_noticed(monkeypatch):
    monkeypatch.delattr(sharded_tbe.TableBatchedEmbedding, "prefetch")
    assert "sharded_tbe.TableBatchedEmbedding has prefetch" in api.recorded() - api.facts()
