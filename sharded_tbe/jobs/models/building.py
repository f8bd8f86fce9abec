"""From a job's `model` section to a module.

A mistake in that section is a user's error. An exception from the user's own code is left as it
is, so that it keeps its traceback.
"""

import functools
import importlib
import inspect
import os
import sys
from typing import Any

import torch
from torch import nn

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.fields import quoted
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.models.builtin import BUILT_IN_MODELS


def build_model(job: Job) -> nn.Module:
    """The job's dense model, whose initial weights depend only on the job's seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)
        if kind := BUILT_IN_MODELS.get(job.model.type):
            return kind(job.data.num_dense, list(job.feature_dims.values()), job.model)
        return _build_users_model(job)


def _build_users_model(job: Job) -> nn.Module:
    path, options = job.model.type, job.model.options
    arguments = job.data.num_dense, job.feature_dims
    make = _resolve(path)
    try:
        inspect.signature(make).bind(*arguments, **options)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(
            f"model.type: cannot call {path}(dense_inputs, dims, **model.options): {error}"
        ) from error
    model = make(*arguments, **options)
    if not isinstance(model, nn.Module):
        raise InvalidValueError(f"model.type: {path} gave {quoted(model)}, not a torch.nn.Module")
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
