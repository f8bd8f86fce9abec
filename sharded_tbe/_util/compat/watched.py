"""A view that reports each use of its memory, even by a collective that is called from C++."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class _Watched(torch.Tensor):
    """Shares `view`'s memory, and hands every operation on to it."""

    view_: torch.Tensor
    before_use: Callable[[], None]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def unwrapped(tensor: "_Watched") -> torch.Tensor:
            tensor.before_use()
            return tensor.view_

        args, kwargs = tree_map_only(cls, unwrapped, (args, kwargs or {}))
        return operation(*args, **kwargs)


def watched(view: torch.Tensor, before_use: Callable[[], None]) -> torch.Tensor:
    tensor = torch.Tensor._make_subclass(_Watched, view)
    tensor.view_, tensor.before_use = view, before_use
    return tensor
