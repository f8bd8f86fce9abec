"""From a model's description to a module.

A mistake in the description is a user's error. An exception from the user's own code is left as it
is, so that it keeps its traceback.
"""

import functools
import importlib
import inspect
import os
import reprlib
import sys
from typing import Any

import torch
from torch import Tensor, nn

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.models.builtin import BUILT_IN_MODELS
from sharded_tbe.models.description import ModelDescription


def build(
    description: ModelDescription, dense_inputs: int, dims: dict[str, int], seed: int = 0
) -> nn.Module:
    """A model over features of these `dims`, whose initial weights depend only on `seed`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if kind := BUILT_IN_MODELS.get(description.type):
            return kind(dense_inputs, list(dims.values()), description)
        return _build_users_model(description, dense_inputs, dims)


def checked_logits(logits: object, rows: int, model_type: str) -> Tensor:
    """What a model has returned for a batch, as float32 `[rows]`."""
    if not isinstance(logits, Tensor) or logits.shape not in ((rows,), (rows, 1)):
        got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
        raise InvalidValueError(
            f"model.type: {model_type} must return one logit for each of a batch's {rows} rows, "
            f"not {got}"
        )
    return logits.flatten().float()


def _build_users_model(
    description: ModelDescription, dense_inputs: int, dims: dict[str, int]
) -> nn.Module:
    path, options = description.type, description.options
    make = _resolve(path)
    try:
        inspect.signature(make).bind(dense_inputs, dims, **options)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(
            f"model.type: cannot call {path}(dense_inputs, dims, **model.options): {error}"
        ) from error
    model = make(dense_inputs, dims, **options)
    if not isinstance(model, nn.Module):
        raise InvalidValueError(
            f"model.type: {path} gave {reprlib.repr(model)}, not a torch.nn.Module"
        )
    return model


def _resolve(path: str) -> Any:
    """The object that `package.module:Class` names."""
    module_name, _, attributes = path.partition(":")
    # `python -m sharded_tbe` searches the working directory, so the installed command does too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise InvalidValueError(f"model.type: cannot build {path}: {error}") from error
    try:
        return functools.reduce(getattr, attributes.split("."), module)
    except AttributeError as error:
        raise InvalidValueError(f"model.type: cannot build {path}: {error}") from error
