"""The public surface, as one line for each fact that a user's program may rely on.

`python -m tests.release.api` adds today's facts to `api.txt`. It never removes one.
"""

import dataclasses
import importlib
import inspect
import json
import re
import typing
from pathlib import Path

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

SNAPSHOT = Path(__file__).with_name("api.txt")
# The planner's costs describe the engine, so their defaults are fitted again when that changes.
MEASURED_DEFAULT = re.compile(
    r"^(planners\.Costs defaults \w+ to|yaml\.planner\.costs\.\w+ defaults to) .*"
)

# Every name in the `__all__` of these is public.
PUBLIC_MODULES = [
    "sharded_tbe",
    "sharded_tbe.errors",
    "sharded_tbe.optim",
    "sharded_tbe.checkpoint",
    "sharded_tbe.distributed",
    "sharded_tbe.serving",
    "sharded_tbe.jobs.data",
    "sharded_tbe.jobs.tasks",
    "sharded_tbe.models",
    "planners",
    "planners.torchrec",
]
# Names that the docs import from elsewhere, and other paths that a release exported a name under.
PUBLIC_NAMES = [
    "planners.report:write_report",
    "sharded_tbe.jobs.loading:load_job",
    "sharded_tbe.jobs.models:build_model",
    "sharded_tbe.jobs.plan:plan_command",
    "sharded_tbe.jobs.plan:plan_job",
    "sharded_tbe.jobs.plan:print_plan",
    "sharded_tbe.extras:require_torchrec",
    "sharded_tbe.module:TableBatchedEmbedding",
    "sharded_tbe.shards:TableShard",
    "sharded_tbe.tables:Cache",
    "sharded_tbe.tables:Table",
    "sharded_tbe.telemetry:CacheReport",
    "sharded_tbe.telemetry:CacheStats",
]
OWN_PACKAGES = ("sharded_tbe", "planners")


def public_objects():
    paths = [
        f"{module}:{name}"
        for module in PUBLIC_MODULES
        for name in importlib.import_module(module).__all__
    ]
    for path in [*paths, *PUBLIC_NAMES]:
        module, name = path.split(":")
        yield f"{module}.{name}", getattr(importlib.import_module(module), name)


def value_text(value):
    """A default, without the fields that a later release may add to it."""
    if dataclasses.is_dataclass(value) or isinstance(value, BaseModel):
        return f"a {type(value).__name__}"
    return repr(value)


def signature_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"{name} needs only ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind in variadic:
            yield f"{name} takes {parameter.kind.description} arguments"
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {value_text(parameter.default)}"


def class_facts(name, kind):
    for base in kind.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in ("Module", "TrainPipeline"):
            yield f"{name} is a {base.__name__}"
    if not issubclass(kind, BaseException):
        yield from signature_facts(name, kind)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for field in [*(f.name for f in fields), *getattr(kind, "model_fields", ())]:
        yield f"{name} has {field}"
    own = [base for base in kind.__mro__ if base.__module__.startswith(OWN_PACKAGES)]
    for member in {key for base in own for key in vars(base)}:
        if member.startswith(("_", "model_")):
            continue
        yield f"{name} has {member}"
        value = inspect.getattr_static(kind, member)
        if isinstance(value, property) and value.fset:
            yield f"{name} can set {member}"
        elif inspect.isroutine(getattr(kind, member)):
            yield from signature_facts(f"{name}.{member}", getattr(kind, member))


def python_facts():
    first_names = {}
    for name, value in public_objects():
        first = first_names.setdefault(id(value), name)
        if first != name:
            yield f"{name} is {first}"
        elif inspect.isclass(value):
            yield from class_facts(name, value)
        elif inspect.ismodule(value):
            yield f"{name} is a module"
        else:
            yield from signature_facts(name, value)


def command_facts(name, command):
    yield f"{name} needs only ({', '.join(p.name for p in command.params if p.required)})"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    annotations = typing.get_type_hints(command.callback) if command.params else {}
    for parameter in command.params:
        if parameter in arguments:
            yield f"{name} takes {parameter.name} at position {arguments.index(parameter)}"
            continue
        for flag in parameter.opts:
            kind = "flag" if parameter.is_flag else "list" if parameter.multiple else "value"
            yield f"{name} {flag} is a {kind}, by default {parameter.default!r}"
            for kind in types_in(annotations[parameter.name]):
                yield f"{name} {flag} takes {type_text(kind)}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", inner)


def types_in(annotation):
    """The classes and literal values that an annotation mentions, at any depth."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        yield from parts
    elif origin is typing.Annotated:
        yield from types_in(parts[0])
    elif origin is None:
        yield annotation
    else:
        for part in parts:
            yield from types_in(part)


def type_text(kind):
    return getattr(kind, "__name__", None) or repr(kind)


def yaml_facts(path, section):
    required = [key for key, field in section.model_fields.items() if field.is_required()]
    yield f"{path} needs only ({', '.join(required)})"
    for key, field in section.model_fields.items():
        name, is_section = f"{path}.{key}", False
        for kind in types_in(field.annotation):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                is_section = True
                yield from yaml_facts(name, kind)
            elif kind is not Ellipsis:
                yield f"{name} takes {type_text(kind)}"
        if not is_section and not field.is_required():
            default = to_jsonable_python(field.get_default(call_default_factory=True))
            yield f"{name} defaults to {json.dumps(default)}"


def facts():
    from sharded_tbe.cli import app
    from sharded_tbe.jobs.loading import load_job

    job = type(load_job("configs/quickstart.yaml"))
    commands = command_facts("sharded-tbe", typer.main.get_command(app))
    found = {*python_facts(), *commands, *yaml_facts("yaml", job)}
    return {MEASURED_DEFAULT.sub(r"\1 a measurement", fact) for fact in found}


def recorded():
    return set(SNAPSHOT.read_text().splitlines())


def documented_imports(root):
    """The dotted names that the README, the docs and the examples import from our packages."""
    files = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.py")]
    statement = re.compile(rf"^from ((?:{'|'.join(OWN_PACKAGES)})[\w.]*) import (.+)$", re.M)
    for file in files:
        for module, names in statement.findall(file.read_text()):
            yield from (f"{module}.{name.strip()}" for name in names.split(","))


if __name__ == "__main__":
    lines = facts() | (recorded() if SNAPSHOT.exists() else set())
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(lines)))
