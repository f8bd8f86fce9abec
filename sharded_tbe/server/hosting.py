"""Where a server keeps its tables: on one device, on several, or on several ranks."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sharded_tbe.serving import Lookup
from sharded_tbe.serving.served import LocalTables, ServedTables
from sharded_tbe.sizing import DEFAULT_CACHE_FRACTION, Placement


@dataclass(frozen=True, kw_only=True)
class HostingOptions:
    """What the operator has said about the tables' memory."""

    devices: tuple[str, ...] = ()  # By default one GPU, if there is one.
    placement: Placement | None = None  # For all tables. By default the planner chooses.
    cache_fraction: float = DEFAULT_CACHE_FRACTION
    hbm: int | None = None  # The bytes that all open exports may use on each device.
    host: int | None = None  # The same for the memory of each host.


class TableHost(abc.ABC):
    """Loads exports. Several can be open at once, as while one replaces another."""

    @abc.abstractmethod
    def open(self, export: Path) -> ServedTables:
        """This may run on another thread beside lookups. `CapacityError` if there is no room."""

    @abc.abstractmethod
    def failure(self) -> str | None:
        """Why no lookup can succeed any more, such as a rank that has died. It never waits."""


class _OneDevice(TableHost):
    """Loads each export whole."""

    def __init__(self, options: HostingOptions) -> None:
        self._options = options

    def open(self, export: Path) -> ServedTables:
        options = self._options
        (device,) = options.devices or (None,)
        placement = options.placement or "hbm"
        return LocalTables(Lookup(export, device, placement, cache_fraction=options.cache_fraction))

    def failure(self) -> None:
        return None


@contextlib.contextmanager
def table_host(options: HostingOptions) -> Iterator[TableHost | None]:
    """The host of the process that listens. Any other rank serves it to the end, and gets None."""
    yield _OneDevice(options)
