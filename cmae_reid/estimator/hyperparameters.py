"""The hyperparameters of `CMAE`, listed once with their valid ranges. `CMAE` documents each."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, create_model

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Weight = NonNegativeFloat | list[NonNegativeFloat] | None

SHARED_BY_CANDIDATES = {"solver", "bands", "hubness", "dim", "folds", "choose_by", "random_state"}


@dataclass(eq=False, repr=False)
class Hyperparameters:
    """The constructor of `CMAE`. None leaves a value to be chosen, and a list gives values to choose among."""

    solver: Literal["spectral", "paper"] = "spectral"
    _: KW_ONLY
    alpha: Weight = None
    noise: PositiveFloat | list[PositiveFloat] | None = None
    tie: PositiveFloat | list[PositiveFloat] | None = None
    keep: Weight = None
    match: Weight = None
    track: Weight = None
    whiten: Weight = None
    lambda1: Weight = None
    lambda2: Weight = None
    directions: PositiveInt | list[PositiveInt] | None = None
    hidden: PositiveShare | list[PositiveShare] | None = None
    blend: Share | list[Share] | None = None
    unit_length: bool | list[bool] | None = None
    max_length: NonNegativeFloat | None = None
    bands: Annotated[int, Field(ge=1, le=32)] | None = None
    hubness: Share | None = None
    dim: PositiveInt | None = None
    blocks: Sequence[int] | None = None
    block_weights: Sequence[float] | Sequence[Sequence[float]] | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    choose_by: Literal["rank", "auc"] = "rank"
    random_state: NonNegativeInt = 0


_FIELDS: dict[str, Any] = {
    field.name: (field.type, field.default) for field in fields(Hyperparameters) if not field.name.startswith("block")
}
Parameters: Any = create_model("Parameters", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **_FIELDS)
"""Validates them, in `CMAE` and in a config's `model` section. The blocks are checked against the features."""


def get_candidate_values(parameters: Any) -> dict[str, list[Any]]:
    """Return the values to choose among, for each given parameter that may differ between candidates."""
    provided = parameters.model_dump(exclude_none=True, exclude=SHARED_BY_CANDIDATES)
    return {name: value if isinstance(value, list) else [value] for name, value in provided.items()}
