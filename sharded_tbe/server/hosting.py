"""Where a server keeps its tables: on one device, on several, or on several ranks."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from sharded_tbe._util.checks import check_choice, check_count, check_fraction
from sharded_tbe._util.devices import resolve_device
from sharded_tbe._util.launchers import TORCHRUN, Launch, find_launch, launched_ranks_per_host
from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.server.sharding.follower import follow
from sharded_tbe.server.sharding.group import Group
from sharded_tbe.server.sharding.holder import Holder
from sharded_tbe.server.sharding.loading import Loader
from sharded_tbe.server.sharding.network import connect
from sharded_tbe.server.sharding.planning import Choices, Sharding
from sharded_tbe.serving.served import ServedTables
from sharded_tbe.sizing import DEFAULT_CACHE_FRACTION, Placement

DEFAULT_RANK_TIMEOUT = 10.0
MIN_RANK_TIMEOUT, MAX_RANK_TIMEOUT = 0.1, 86_400.0
MAX_BUDGET = 2**60


@dataclass(frozen=True, kw_only=True)
class HostingOptions:
    """What the operator has said about the tables' memory."""

    devices: tuple[str, ...] = ()  # By default one GPU, if there is one.
    placement: Placement | None = None  # For all tables. By default the planner chooses.
    cache_fraction: float = DEFAULT_CACHE_FRACTION
    hbm: int | None = None  # The bytes that all open exports may use on each device.
    host: int | None = None  # The same for the memory of each host.
    sharding: Sharding | None = None  # For all tables. By default the planner chooses.
    rank_timeout: float = DEFAULT_RANK_TIMEOUT  # The seconds of silence after which a rank is dead.

    def __post_init__(self) -> None:
        if self.placement is not None:
            check_choice("placement", self.placement, Placement)
        if self.sharding is not None:
            check_choice("sharding", self.sharding, Sharding)
        check_fraction("cache_fraction", self.cache_fraction)
        for name, budget in (("hbm", self.hbm), ("host", self.host)):
            if budget is not None:
                check_count(name, budget, 0, MAX_BUDGET)
        if not MIN_RANK_TIMEOUT <= self.rank_timeout <= MAX_RANK_TIMEOUT:
            raise InvalidValueError(
                f"rank_timeout must be from {MIN_RANK_TIMEOUT} to {MAX_RANK_TIMEOUT:,.0f} seconds, "
                f"not {self.rank_timeout}"
            )


class TableHost(abc.ABC):
    """Loads exports. Several can be open at once, as while one replaces another."""

    logger: InstanceLogger  # The rest of the server logs through it too, under the same uuid.

    @abc.abstractmethod
    def open(self, export: Path) -> ServedTables:
        """This may run on another thread beside lookups. `CapacityError` if there is no room."""

    @abc.abstractmethod
    def failure(self) -> str | None:
        """Why no lookup can succeed any more, such as a rank that has died. It never waits."""


class _PlannedHost(TableHost):
    """Puts each export on a group's devices as the planner says."""

    def __init__(self, group: Group, options: HostingOptions) -> None:
        self._group, self.logger = group, InstanceLogger()
        choices = Choices(options.sharding, options.placement, options.cache_fraction)
        self._loader = Loader(group, choices, options.hbm, options.host, self.logger)

    def open(self, export: Path) -> ServedTables:
        return self._loader.open(export)

    def failure(self) -> str | None:
        return self._group.failure


@contextlib.contextmanager
def table_host(options: HostingOptions) -> Iterator[TableHost | None]:
    """The host of the process that listens. Any other rank serves it to the end, and gets None.

    Enter it on the main thread. If a rank has failed, every rank leaves it with an error, so that
    torchrun starts the group again.
    """
    launch = find_launch()
    if launch is None or launch.launcher != TORCHRUN or launch.size == 1:
        holders = [Holder(_device(name)) for name in options.devices or (None,)]
        yield _PlannedHost(Group(holders, None, options.rank_timeout), options)
        return
    holder = Holder(_device_of_rank(options.devices, launch))
    with connect(launch) as network:
        if launch.rank == 0:
            group = Group([holder], network, options.rank_timeout)
            with group.leading():
                yield _PlannedHost(group, options)
            return
        follow(holder, network, options.rank_timeout)
    yield None


def _device(name: str | None) -> torch.device:
    device = resolve_device(name)
    if device.type == "meta":
        raise InvalidValueError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    return device


def _device_of_rank(devices: tuple[str, ...], launch: Launch) -> torch.device:
    """One name is for all ranks, and several are one for each rank of a host."""
    if len(devices) > 1:
        per_host = launched_ranks_per_host(launch.size)
        if len(devices) != per_host:
            raise InvalidValueError(
                f"{len(devices)} devices were named for the {per_host} ranks of this host: name "
                "one for each rank, or one for all"
            )
        return _device(devices[launch.local_rank])
    (name,) = devices or ("cuda" if torch.cuda.is_available() else "cpu",)
    return _device(f"cuda:{launch.local_rank}" if name == "cuda" else name)
