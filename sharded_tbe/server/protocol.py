"""The bodies of the Open Inference Protocol's requests and replies, in JSON and in binary.

Decoding runs for each request, so it reads only what describes the tensors. `tensors.py` reads
their values, for a whole batch at once.
"""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, NotRequired

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from sharded_tbe.server.refusals import RequestError

# If a body has binary tensors, this HTTP header has the length of the JSON that precedes them.
JSON_LENGTH = "Inference-Header-Content-Length"
BYTES = "BYTES"
NUMBER_TYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
LENGTH_BYTES = 4  # In binary, each string follows its length.
JSON_GROWTH = 8  # As Python's objects, JSON takes about this many times its own size.
MAX_TENSORS = 16_384
# What a value of an output takes at most, as float32 and as text.
_BINARY_VALUE_BYTES, _JSON_VALUE_BYTES = 4, 24
_UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")

_Name = Annotated[str, Field(max_length=1024)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]


class _InputParameters(TypedDict, total=False):
    """Those of an input's parameters that have a meaning here."""

    binary_data_size: _Count


class _InputJson(TypedDict):
    """An entry of `inputs`."""

    name: _Name
    datatype: _Name
    shape: Annotated[list[_Count], Field(min_length=1, max_length=2)]
    parameters: NotRequired[_InputParameters | None]
    data: NotRequired[list[Any] | None]


class _OutputJson(TypedDict):
    """An entry of `outputs`."""

    name: _Name
    parameters: NotRequired[dict[str, Any] | None]


class _RequestJson(TypedDict):
    """The JSON of a request."""

    id: NotRequired[_Name | None]
    parameters: NotRequired[dict[str, Any] | None]
    inputs: Annotated[list[_InputJson], Field(min_length=1, max_length=MAX_TENSORS)]
    outputs: NotRequired[Annotated[list[_OutputJson], Field(max_length=MAX_TENSORS)] | None]


_REQUEST_JSON = TypeAdapter(_RequestJson)


class Form(NamedTuple):
    """What an input has in common with those of other requests that it can be joined to."""

    name: str
    datatype: str
    width: int  # The second dimension, or 1 if there is none.
    is_matrix: bool  # Whether there is a second dimension.
    is_binary: bool


class Input(NamedTuple):
    """One tensor of a request, with values that have been counted but not yet read."""

    form: Form
    length: int  # The first dimension.
    content: Any  # A memoryview if it is binary, and otherwise a flat list.


class Request(NamedTuple):
    """A request for inference."""

    id: str | None
    inputs: dict[str, Input]
    forms: frozenset[Form]
    outputs: dict[str, bool]  # The outputs that it names, and whether each is to be binary.
    binary_by_default: bool

    def choose_outputs(self, offered: Mapping[str, object]) -> dict[str, bool]:
        """The outputs of its reply, and whether each is to be binary."""
        return self.outputs or dict.fromkeys(offered, self.binary_by_default)

    def reply_bytes(self, rows: int, widths: Mapping[str, int]) -> int:
        """The most that its reply's values take, given each output's values for one row."""
        return rows * sum(
            widths[name] * (_BINARY_VALUE_BYTES if is_binary else _JSON_VALUE_BYTES)
            for name, is_binary in self.choose_outputs(widths).items()
        )


class Reply(NamedTuple):
    """A model's answer to one request, and the version that gave it."""

    model: str
    version: str
    parameters: dict[str, Any]
    outputs: dict[str, np.ndarray]  # float32


def parse_json(text: bytes) -> Any:
    try:
        return from_json(text.removeprefix(b"\xef\xbb\xbf"), cache_strings="keys")
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def decode_request(body: bytes, json_end: int) -> Request:
    """`json_end` is what `find_json_end` has returned."""
    position = json_end
    document = _validated(parse_json(body[:position]))
    view = memoryview(body)
    inputs: dict[str, Input] = {}
    for entry in document["inputs"]:
        name, datatype, shape = entry["name"], entry["datatype"], entry["shape"]
        if name in inputs:
            raise RequestError(f"input {name!r} is given twice")
        if datatype != BYTES and datatype not in NUMBER_TYPES:
            known = ", ".join([BYTES, *NUMBER_TYPES])
            raise RequestError(f"input {name!r} has datatype {datatype!r}; there are {known}")
        width = shape[1] if len(shape) == 2 else 1
        parameters = entry.get("parameters")
        size = parameters.get("binary_data_size") if parameters else None
        content: memoryview | list[Any]
        if size is None:
            content = _listed_values(entry, shape[0] * width)
        else:
            content = view[position : position + size]
            position += size
            _check_binary(entry, shape[0] * width, size, len(content))
        form = Form(name, datatype, width, len(shape) == 2, size is not None)
        inputs[name] = Input(form, shape[0], content)
    if position != len(body):
        raise RequestError(
            f"the body ends with {len(body) - position:,} bytes that are in no input's "
            "binary_data_size"
        )
    binary_by_default = _flag(document.get("parameters") or {}, "binary_data_output", False)
    outputs = _named_outputs(document.get("outputs") or [], binary_by_default)
    forms = frozenset([each.form for each in inputs.values()])
    return Request(document.get("id"), inputs, forms, outputs, binary_by_default)


def encode_reply(request: Request, reply: Reply) -> tuple[bytes, dict[str, str]]:
    """The body and its HTTP headers."""
    entries, binary = [], []
    for name, is_binary in request.choose_outputs(reply.outputs).items():
        values = reply.outputs[name]
        entry: dict[str, Any] = {"name": name, "datatype": "FP32", "shape": values.shape}
        if is_binary:
            entry["parameters"] = {"binary_data_size": values.nbytes}
            binary.append(values.tobytes())
        else:
            entry["data"] = values.ravel().tolist()
        entries.append(entry)
    document = {
        "model_name": reply.model,
        "model_version": reply.version,
        **({} if request.id is None else {"id": request.id}),
        "parameters": reply.parameters,
        "outputs": entries,
    }
    text = to_json(document)
    if not binary:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    return b"".join([text, *binary]), headers


def find_json_end(body: bytes, json_length: str | None) -> int:
    """Where the binary tensors start. `json_length` is the value of the header `JSON_LENGTH`."""
    if json_length is None:
        return len(body)
    if not json_length.isdecimal() or len(json_length) > 10 or int(json_length) > len(body):
        raise RequestError(
            f"{JSON_LENGTH} must be a number of bytes within the body's {len(body):,}, not "
            f"{json_length!r:.40}"
        )
    return int(json_length)


def _validated(document: Any) -> _RequestJson:
    try:
        return _REQUEST_JSON.validate_python(document, strict=True)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"])) or "the body"
    match first["loc"]:
        case ("inputs" | "outputs" as section, int(number), key, *_) if key != "name":
            place = f"{section.removesuffix('s')} {document[section][number]['name']!r}: {key}"
    raise RequestError(f"{place}: {first['msg']}")


def _listed_values(entry: _InputJson, count: int) -> list[Any]:
    """The `count` values of an input's `data`, which may be flat or nested as its shape is."""
    name, shape, values = entry["name"], entry["shape"], entry.get("data")
    if values is None:
        raise RequestError(f"input {name!r} has neither `data` nor a binary_data_size")
    if values and type(values[0]) is list:
        if not all(type(row) is list and [len(values), len(row)] == shape for row in values):
            raise RequestError(
                f"input {name!r} has nested data that is not of its shape {shape}. Send lists "
                f"of several lengths as '{name}.values' and '{name}.lengths'"
            )
        return list(itertools.chain.from_iterable(values))
    if len(values) != count:
        raise RequestError(f"input {name!r} has shape {shape}, but {len(values):,} values")
    return values


def _check_binary(entry: _InputJson, count: int, size: int, found: int) -> None:
    """Check an input of `count` values that claims `size` bytes, of which `found` were there."""
    name, datatype = entry["name"], entry["datatype"]
    if found != size:
        raise RequestError(
            f"input {name!r} has a binary_data_size of {size:,}, but only {found:,} bytes are "
            f"left for it after the JSON, whose length belongs in the header {JSON_LENGTH}"
        )
    if datatype == BYTES:
        fits = size >= count * LENGTH_BYTES if count else not size
    else:
        fits = size == count * NUMBER_TYPES[datatype].itemsize
    if not fits:
        raise RequestError(
            f"input {name!r} is {datatype} of shape {entry['shape']}, which cannot take "
            f"{size:,} bytes"
        )
    if entry.get("data"):
        raise RequestError(f"input {name!r} has both `data` and a binary_data_size")


def _named_outputs(entries: list[_OutputJson], binary_by_default: bool) -> dict[str, bool]:
    outputs = {}
    for entry in entries:
        parameters = entry.get("parameters") or {}
        for key in _UNSUPPORTED_PARAMETERS:
            if parameters.get(key):
                raise RequestError(f"output {entry['name']!r}: {key} is not supported")
        outputs[entry["name"]] = _flag(parameters, "binary_data", binary_by_default)
    return outputs


def _flag(parameters: dict[str, Any], key: str, default: bool) -> bool:
    value = parameters.get(key, default)
    if not isinstance(value, bool):
        raise RequestError(f"the parameter {key} must be true or false, not {value!r:.40}")
    return value
