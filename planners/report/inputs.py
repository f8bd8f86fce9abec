"""What a plan was made from, and which of it nobody has measured."""

from collections.abc import Iterator
from typing import NamedTuple

from planners.hardware import Hardware
from planners.model.profile import Profile
from planners.plan import Plan
from sharded_tbe._util.memory import format_bytes
from sharded_tbe.sizing import DEEP_PREFETCH

_NAMES_SHOWN = 3


class InputLine(NamedTuple):
    """One line of a report's inputs."""

    name: str
    value: str
    source: str
    is_assumed: bool = False


def inputs_of(plan: Plan, profile: Profile | None) -> list[InputLine]:
    return [
        *_machines(plan),
        *_links(plan.hardware),
        *_table_costs(plan),
        *_dense_model(plan),
        *_ids(plan, profile),
    ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rank_noun(hardware: Hardware) -> str:
    return "GPU" if hardware.device == "cuda" else "rank"


def _machines(plan: Plan) -> Iterator[InputLine]:
    hardware, training = plan.hardware, plan.training
    batch = f"{plan.examples_per_step:,} examples"
    if hardware.ranks > 1:
        batch += f", {training.batch_size:,} on each rank"
    is_chosen = training.deep_prefetch and training.prefetch == DEEP_PREFETCH
    source = "stated, but the plan chose the prefetch" if is_chosen else "stated"
    yield InputLine("batch", f"{batch}; {training.prefetch} prefetched", source)
    ranks = counted(hardware.ranks, rank_noun(hardware))
    yield InputLine("hosts", f"{ranks} on {counted(hardware.hosts, 'host')}", "stated")
    fast, slow = ("HBM", "host RAM") if hardware.device == "cuda" else ("RAM", "disk")
    for name, budget, owner in (fast, "hbm", "rank"), (slow, "host", "host"):
        value = f"{format_bytes(getattr(hardware, budget))} on each {owner}"
        source = "a share of this machine's" if budget in hardware.detected else "stated"
        yield InputLine(name, value, source)


def _is_default(hardware: Hardware, *constants: str) -> bool:
    costs, defaults = hardware.costs, hardware.default_costs
    return all(getattr(costs, name) == getattr(defaults, name) for name in constants)


def _from_costs(hardware: Hardware, name: str, value: str, *constants: str) -> InputLine:
    """An input that is an assumption unless the user has stated its constants."""
    if _is_default(hardware, *constants):
        return InputLine(name, value, "not measured: run `bench calibrate`", is_assumed=True)
    return InputLine(name, value, "stated costs")


def _links(hardware: Hardware) -> Iterator[InputLine]:
    links = (
        ("link in a host", "intra_host_gb_s", hardware.local > 1),
        ("link between hosts", "inter_host_gb_s", hardware.hosts > 1),
    )
    for name, constant, is_used in links:
        if is_used:
            value = f"{getattr(hardware.costs, constant):g} GB/s from each rank"
            line = _from_costs(hardware, name, value, constant)
            yield line._replace(source=line.source + " under torchrun" * line.is_assumed)


def _table_costs(plan: Plan) -> Iterator[InputLine]:
    hardware, costs = plan.hardware, plan.hardware.costs
    lookups = f"{costs.module_ms:g} ms to issue, {costs.id_ns:g} ns for each id"
    lines = [_from_costs(hardware, "lookups", lookups, "module_ms", "id_ns", "hbm_gb_s")]
    if any(rank.host_bytes for rank in plan.ranks):
        value = f"{costs.host_gb_s:g} GB/s for each rank, both ways together"
        lines.append(_from_costs(hardware, "link to host memory", value, "host_gb_s"))
    if any(rank.keymap_bytes for rank in plan.ranks):
        value = f"{costs.keymap_ms:g} ms to issue, {costs.keymap_id_ns:g} ns for each id"
        lines.append(_from_costs(hardware, "key maps", value, "keymap_ms", "keymap_id_ns"))
    for line in lines:
        if line.is_assumed and hardware.device == "cuda":
            line = line._replace(source="as measured on one H100, alone on its host")
        yield line


def _dense_model(plan: Plan) -> Iterator[InputLine]:
    dense, hardware = plan.training.dense, plan.hardware
    if dense is None:
        yield InputLine("dense model", "takes no time", "its speed is not known", is_assumed=True)
    elif dense.examples_per_s:
        value = f"{dense.examples_per_s:,.0f} examples a second on each rank"
        yield InputLine("dense model", value, "stated")
    else:
        speed = f"{hardware.costs.tflop_s(dense.precision):g} TFLOP/s in {dense.precision}"
        value = f"{dense.flops / 1e6:,.3g} MFLOP an example, at {speed}"
        yield InputLine("dense model", value, "as fast as a large DLRM-DCNv2", is_assumed=True)
    yield InputLine("data", "arrives as fast as it is trained on", "not measured", is_assumed=True)


def _ids(plan: Plan, profile: Profile | None) -> Iterator[InputLine]:
    specs = [planned.table for planned in plan.tables.values()]
    profiled = profile.tables if profile else {}
    stated = [table.name for table in specs if table.skew is not None]
    sampled = [table.name for table in specs if table.skew is None and table.name in profiled]
    unknown = [table.name for table in specs if table.skew is None and table.name not in profiled]

    def some(names: list[str]) -> str:
        if len(names) == len(specs):
            return "every table"
        return ", ".join(names) if len(names) <= _NAMES_SHOWN else counted(len(names), "table")

    if profile and sampled:
        source = f"a sample of {counted(profile.examples, 'example')}"
        yield InputLine("ids", f"as profiled for {some(sampled)}", source)
    if stated:
        yield InputLine("ids", f"Zipf's law for {some(stated)}", "stated")
    if unknown:
        yield InputLine("ids", f"uniform for {some(unknown)}", "no sample", is_assumed=True)
