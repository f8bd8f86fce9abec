"""The plain data from which a dense model is built."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt

TYPE_PATTERN = r"dlrm|dcn|\w[\w.]*:[\w.]+"


class ModelDescription(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """A job's `model` section, with every default filled in."""

    type: Annotated[str, Field(pattern=f"^({TYPE_PATTERN})$")]
    bottom: list[PositiveInt]
    top: list[PositiveInt]
    cross_layers: PositiveInt
    cross_rank: PositiveInt
    options: dict[str, Any]

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.type
