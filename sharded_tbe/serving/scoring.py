"""An export's dense model: from converted rows and the tables to predictions."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sharded_tbe._util.devices import Device, on_device, resolve_device
from sharded_tbe.errors import CapacityError, InvalidStateError, InvalidValueError
from sharded_tbe.features.bags import Bags
from sharded_tbe.features.convert import ModelInputs
from sharded_tbe.features.recipe import Recipe
from sharded_tbe.models.building import build, checked_logits
from sharded_tbe.serving.manifest import Manifest, first_difference, shapes_of
from sharded_tbe.serving.model_graphs import ModelGraphs, why_not_capture
from sharded_tbe.serving.served import ServedTables

PREDICTION = "prediction"

_log = logging.getLogger(__name__)


def merge_bags(sparse: Sequence[Bags]) -> tuple[Tensor, Tensor]:
    """The indices and offsets of every feature's bags, on the CPU and in FBGEMM's layout."""
    ids, offsets = Bags.join(sparse)
    return torch.from_numpy(ids), torch.from_numpy(offsets)


def checked_recipe(manifest: Manifest, *, allow_import: bool) -> Recipe:
    """The recipe of an export that a `Scorer` accepts. This is cheap, and imports nothing."""
    if manifest.recipe is None or manifest.dense_model is None:
        raise InvalidValueError(
            "the export has no recipe and no model, so it serves only lookups. If a job trained "
            "it, run `sharded-tbe export` again"
        )
    if not manifest.dense_model.is_built_in and not allow_import:
        raise InvalidValueError(
            f"the export's model is {manifest.dense_model.type}, and importing that runs its code. "
            "If you trust the export, pass allow_import=True, or --allow-import to the command"
        )
    return manifest.recipe


class Scorer:
    """One export's dense model, on `device`. One thread at a time may use it.

    It has no weights until `load` gives it some. On a GPU a built-in model is captured here, so
    that no request waits for a capture.
    """

    @torch.inference_mode(False)
    def __init__(self, manifest: Manifest, device: Device, *, allow_import: bool = False) -> None:
        self.recipe = checked_recipe(manifest, allow_import=allow_import)
        assert manifest.dense_model is not None
        self._description = manifest.dense_model
        self._device = resolve_device(device)
        if self._device.type == "meta":
            raise InvalidValueError("device must be cpu or cuda: a model needs its weights")
        table_dims = {table.name: table.dim for table in manifest.tables}
        dims = {feature: table_dims[table] for feature, table in manifest.features}
        dense_inputs = len(self.recipe.dense.columns)
        self._model = build(self._description, dense_inputs, dims).eval()
        self._is_loaded = False
        try:
            self._model.to(self._device)
            self._graphs = self._capture(dense_inputs, sum(dims.values()))
        except torch.OutOfMemoryError as error:
            raise CapacityError(f"the dense model does not fit on {self._device}") from error

    def check(self, dense_state: Mapping[str, Tensor]) -> None:
        """Raise unless these are the keys and shapes of the model's weights."""
        own = shapes_of(self._model.state_dict())
        if difference := first_difference(own, shapes_of(dense_state)):
            raise InvalidValueError(
                f"the dense weights do not fit the model {self._description.type}: the shape of "
                f"{difference}"
            )

    def load(self, dense_state: Mapping[str, Tensor]) -> None:
        """Replace the weights, in place. Weights that do not fit change nothing."""
        self.check(dense_state)
        self._model.load_state_dict(dense_state)
        self._is_loaded = True

    @torch.inference_mode()
    def score(self, tables: ServedTables, inputs: ModelInputs) -> dict[str, np.ndarray]:
        """Each row's probability, as float32 `[rows]`. This waits for the device once."""
        if not self._is_loaded:
            raise InvalidStateError("the model has no weights yet: call `load` first")
        rows = len(inputs.dense)
        if not rows:
            return {PREDICTION: np.zeros(0, np.float32)}
        indices, offsets = merge_bags(inputs.sparse)
        with on_device(self._device):
            if self._graphs is not None and rows <= self._graphs.max_rows:
                return {PREDICTION: self._graphs.run(inputs.dense, tables.pool(indices, offsets))}
            dense = torch.from_numpy(inputs.dense).to(self._device, non_blocking=True)
            predictions = self._predict(dense, tables.pool(indices, offsets))
            return {PREDICTION: predictions.cpu().numpy()}

    def _capture(self, dense_inputs: int, pooled_width: int) -> ModelGraphs | None:
        # A replay does not run a model's Python, which a user's own model may depend on.
        if self._device.type != "cuda" or not self._description.is_built_in:
            return None
        if reason := why_not_capture():
            _log.warning("the dense model runs without CUDA graphs: %s", reason)
            return None
        return ModelGraphs(self._predict, dense_inputs, pooled_width, self._device)

    def _predict(self, dense: Tensor, pooled: Tensor) -> Tensor:
        logits = self._model(dense, pooled)
        return checked_logits(logits, len(dense), self._description.type).sigmoid()
