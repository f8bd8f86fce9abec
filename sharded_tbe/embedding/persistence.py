"""What `nn.Module` does with parameters, done for tables: state dicts, moves and pickles."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from sharded_tbe._util.checks import check_count
from sharded_tbe._util.devices import resolve_device
from sharded_tbe._util.log import InstanceLogger
from sharded_tbe.embedding.options import ModuleOptions
from sharded_tbe.embedding.runtime import Runtime
from sharded_tbe.embedding.updates import UpdateState
from sharded_tbe.errors import InvalidStateError
from sharded_tbe.sizing import MAX_STEPS
from sharded_tbe.tables import Table


class PersistentTables(torch.nn.Module):
    """The base of `TableBatchedEmbedding`: it owns the tables, and saves, loads and moves them."""

    def __init__(self, options: ModuleOptions, updates: UpdateState, device: torch.device) -> None:
        super().__init__()
        self._options = options
        self._updates = updates
        self.logger = InstanceLogger()
        self._build(device, state=None)

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._options.tables

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def step(self) -> int:
        """The number of updates applied."""
        return self._updates.step

    @step.setter
    def step(self, step: int) -> None:
        self._updates.step = check_count("step", step, 0, MAX_STEPS)
        self._updates.summary = None

    @property
    def pending_gradients(self) -> int:
        """The number of backward passes that `accumulate` is holding."""
        return self._updates.pending

    def flush(self) -> None:
        """Make views of weights and state safe to read and write until the next forward."""
        if self.device.type != "meta":
            with self._runtime.entered():
                self._runtime.rows.flush()

    def _build(self, device: torch.device, state: Mapping[str, torch.Tensor] | None) -> None:
        """Allocate the tables on `device`, and load `state` into them or else initialize them."""
        self._runtime = Runtime(self._options, self._updates, device, self.logger)
        storage = self._runtime.storage
        # See `autograd.look_up`.
        self._leaves: list[torch.Tensor] = []
        if self._options.fused:
            trains = not all(table.frozen for table in self.tables)
            self._leaves.append(torch.empty(0, device=device, requires_grad=trains))
        else:
            for number, table in enumerate(self.tables):
                weight = torch.nn.Parameter(storage.weights(number), not table.frozen)
                self.register_parameter(f"weight_{number}", weight)
                self._leaves.append(weight)
        if state is None:
            storage.initialize()
        else:
            self.load_state_dict(state)

    def _views(self, prefix: str) -> dict[str, torch.Tensor]:
        self.flush()
        storage, views = self._runtime.storage, {}
        for number, table in enumerate(self.tables):
            for name, view in {"weight": storage.weights(number), **storage.state(number)}.items():
                views[f"{prefix}{table.name}.{name}"] = view
        return views | {f"{prefix}step": torch.tensor(self.step, device="cpu")}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.pending_gradients:
            raise InvalidStateError(
                f"{self.pending_gradients} of {self._updates.accumulate} accumulated gradients "
                "would be lost: save at the end of a window, or call apply_gradients() first"
            )
        destination.update(self._views(prefix))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        views = self._views(prefix)
        missing_keys += [key for key in views if key not in state_dict]
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in views]
        given = {key: torch.as_tensor(state_dict[key]) for key in views if key in state_dict}
        wrong = [
            f"{key} has shape {tuple(value.shape)}, and the module's is {tuple(views[key].shape)}"
            for key, value in given.items()
            if value.shape != views[key].shape
        ]
        error_msgs += wrong
        if not wrong:
            for key, value in given.items():
                views[key].copy_(value.detach())
            self.step = int(views[f"{prefix}step"])
            self._updates.drop_held()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `to_empty` rebuild the module on the new device. Casts pass it by."""
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            has_values = "meta" not in (device.type, self.device.type)
            self._build(resolve_device(device), self.state_dict() if has_values else None)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = None if self.device.type == "meta" else self.state_dict()
        return {"parts": (self._options, self._updates, self.training, self.device, state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._options, self._updates, self.training, device, tensors = state["parts"]
        self.logger = InstanceLogger()
        summary = self._updates.summary
        self._build(device, tensors)
        self._updates.summary = summary
