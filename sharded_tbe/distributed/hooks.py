"""Marks the methods through which TorchRec calls us, so that a renamed one is not just skipped."""

from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

from sharded_tbe.errors import DependencyError

Method = TypeVar("Method", bound=Callable[..., Any])


def hook(method: Method) -> Method:
    """Declare that `method` overrides one of TorchRec's. `check_hooks` holds it to that."""
    method.is_hook = True  # type: ignore[attr-defined]
    return method


def check_hooks(kind: type) -> None:
    stock = [base for base in kind.__mro__ if base.__module__.startswith("torchrec.")]
    for base in kind.__mro__:
        for name, method in vars(base).items():
            is_hook = getattr(method, "is_hook", False) is True
            if is_hook and not any(name in vars(each) for each in stock):
                raise changed_torchrec(f"{stock[0].__name__} has no {name}")


def changed_torchrec(finding: str) -> DependencyError:
    return DependencyError(
        f"torchrec {metadata.version('torchrec')} is not the TorchRec that our sharders extend: "
        f"{finding}. Install a release that docs/install.md lists"
    )
