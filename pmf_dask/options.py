"""The options of a fit and of the flow, validated alike from flags, TOML, Python and Prefect."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from pmf_dask.engine.options import ClusterOptions
from pmf_dask.errors import InputError, unknown_name
from pmf_dask.ingestion.options import IngestOptions

MAX_RANK = 512
M = TypeVar("M", bound=BaseModel)


class FitOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field("bpmf", description="A preset. `pmf-dask models` lists them.")
    method: str | None = Field(
        None, description="gibbs, vb, svi, map, em or multiplicative. By default the preset's own."
    )
    rank: int | None = Field(
        None, ge=1, le=MAX_RANK, description="Components. By default 32, or fewer for small data."
    )
    absent: Literal["missing", "zero"] | None = Field(
        None, description="What a cell without an entry means. By default the preset's own."
    )
    sweeps: int | None = Field(
        None,
        ge=1,
        description="Per chain, warm-up included; a cap for VB and MAP. By default Gibbs runs "
        "until its predictions are stable.",
    )
    warmup: int | None = Field(None, ge=0, description="Sweeps that come before the kept ones.")
    chains: int | None = Field(
        None, ge=1, description="By default 2 for Gibbs. VB and MAP keep the best of their starts."
    )
    seed: int = Field(0, ge=0, description="The same seed gives the same bits.")
    init: str | None = Field(
        None, description="A run to start from. Rows are matched by label, and the rank is its own."
    )
    set: dict[str, Any] = Field({}, description="Further settings of the model, each KEY=VALUE.")

    @field_validator("init", mode="before")
    @classmethod
    def _as_path(cls, given: Any) -> Any:
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @field_validator("set", mode="before")
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given
        for pair in given:
            if "=" not in str(pair):
                raise ValueError(f"{pair!r} has no value. Write it as KEY=VALUE")
        return dict(str(pair).split("=", 1) for pair in given)


class GateOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    require: Literal["nothing", "predictions-stable", "converged"] = Field(
        "predictions-stable", description="The least verdict that is published."
    )
    max_rmse: float | None = Field(
        None, gt=0, description="The largest held-out RMSE that is published."
    )


class RunOptions(ClusterOptions, GateOptions, FitOptions, IngestOptions):
    """Everything that the flow takes besides its source and its folder."""

    def part(self, kind: type[M]) -> M:
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


def validated(kind: type[M], given: Mapping[str, Any], prefix: str = "--") -> M:
    """The options, or one message about the first that is wrong."""
    try:
        return kind(**given)
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        raise unknown_name("option", name, kind.model_fields)
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not name:
        raise InputError(f"{message}.")
    flag = prefix + (name.replace("_", "-") if prefix == "--" else name)
    if problem["type"] == "value_error":
        raise InputError(f"{flag}: {message}.")
    raise InputError(f"{flag} is {problem['input']!r}. {message.replace('Input', 'It', 1)}.")
