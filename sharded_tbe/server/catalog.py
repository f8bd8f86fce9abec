"""The exports and deltas on disk that a server may load."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from sharded_tbe._util.files import readable_folder
from sharded_tbe.errors import MissingFileError, UserError
from sharded_tbe.serving import files
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.manifest import MANIFEST, Version

DELTAS = "deltas"  # What a job calls its folder of deltas.


class Route(NamedTuple):
    """A way to a version: an export, and then some deltas in order."""

    export: Snapshot
    chain: list[Path]  # All the deltas that follow the export. Its routes share this list.
    length: int

    @property
    def deltas(self) -> list[Path]:
        return self.chain[: self.length]


class Catalog:
    """`path` is an export, or a folder of exports of which the last by name is the newest."""

    def __init__(self, path: Path, deltas: Path | None) -> None:
        # Links stay unresolved, so that pointing one elsewhere counts as a new export.
        self.path = Path(os.path.abspath(path.expanduser()))
        if deltas is None:
            inside = self.path / DELTAS
            deltas = inside if inside.is_dir() else self.path.parent / DELTAS
        elif not deltas.expanduser().is_dir():
            raise MissingFileError(f"--deltas: there is no folder at {deltas}")
        self.deltas = deltas.expanduser()

    def newest_export(self) -> Snapshot:
        return Snapshot.of_export(self._export_folders()[-1])

    def deltas_after(self, version: Version) -> list[Path]:
        """Raises if the folder shows that training has gone on without this model."""
        return files.deltas_to_apply(self.deltas, version) if self.deltas.is_dir() else []

    def routes(self) -> dict[str, Route]:
        """Each version that the files lead to, by name, from the newest export that does."""
        routes: dict[str, Route] = {}
        for folder in self._export_folders():
            try:
                export = Snapshot.of_export(folder)
            except UserError:  # A damaged export must not stop an operator from leaving it.
                continue
            version = export.manifest.version
            chain = self.chain(version)
            names = [files.delta_name(version), *(delta.name for delta in chain)]
            routes |= {name: Route(export, chain, length) for length, name in enumerate(names)}
        return routes

    def chain(self, version: Version) -> list[Path]:
        """The deltas that follow `version`, as far as none is missing."""
        later = files.deltas_after(self.deltas, version) if self.deltas.is_dir() else []
        chain = []
        for path in later:
            version = version.model_copy(update={"number": version.number + 1})
            if path.name != files.delta_name(version):
                break
            chain.append(path)
        return chain

    def _export_folders(self) -> list[Path]:
        """At least one, with the newest last."""
        if self.path.is_dir() and not _has_manifest(self.path):
            inside = [
                folder
                for folder in self.path.iterdir()
                if not folder.name.startswith(".") and _has_manifest(folder)
            ]
            if inside:
                return sorted(inside, key=_natural_order)
        return [self.path]


def _has_manifest(folder: Path) -> bool:
    return (readable_folder(folder) / MANIFEST).is_file()


def _natural_order(folder: Path) -> list[str | int]:
    """A key that puts `v9` before `v10`."""
    pieces = re.split(r"([0-9]+)", folder.name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
