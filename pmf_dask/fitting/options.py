"""The options of a fit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pmf_dask.engine.options import FROM_PAIRS, Text

MAX_RANK = 512


def _as_ranks(given: Any) -> Any:
    several = given.split(",") if isinstance(given, str) else given
    ranks = []
    for own in several if isinstance(several, Iterable) else [several]:
        if not re.fullmatch(r"\s*\+?\d+(\.0*)?\s*", str(own)) or not 1 <= float(own) <= MAX_RANK:
            raise ValueError(f"{own!r} is no rank. Give whole numbers from 1 to {MAX_RANK}")
        ranks.append(int(float(own)))
    return ranks[0] if len(ranks) == 1 else ranks


class FitOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(
        "auto",
        description="A preset of `pmf-dask models`, or auto for the one that suits the data.",
    )
    method: str | None = Field(
        None, description="Such as gibbs, vb, svi, map or em. By default the preset's own."
    )
    rank: Annotated[int | list[int], BeforeValidator(_as_ranks)] | None = Field(
        None,
        description="Components. By default 32, or fewer for small data. Tucker and tt take "
        "several, as in 8,8,4.",
    )
    absent: Literal["missing", "zero"] | None = Field(
        None,
        description="What a cell without an entry means. By default what the data set "
        "says, and else the preset's own.",
    )
    sweeps: int | None = Field(
        None,
        ge=1,
        description="Per chain, warm-up included; a cap for VB and MAP. By default Gibbs runs "
        "until its predictions are stable.",
    )
    warmup: int | None = Field(None, ge=0, description="Sweeps that come before the kept ones.")
    chains: int | None = Field(
        None,
        ge=1,
        description="By default 2 for Gibbs. Other methods keep the best of their starts.",
    )
    seed: int = Field(0, ge=0, description="The same seed gives the same bits.")
    validation: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="If no cell is held out, the share that a trial fit hides, to judge the model "
        "and calibrate its intervals. The fit then goes on with all entries. 0 skips the trial.",
    )
    bands: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Parts of the longest mode, whose rows stay on their workers. It changes the "
        "bits. By default the data's size decides.",
    )
    init: Text | None = Field(
        None, description="A run to start from. Rows are matched by label, and the rank is its own."
    )
    side: Annotated[dict[str, Any], FROM_PAIRS] = Field(
        {}, description="For ratings and side-mf, a table of a mode's features, each as MODE=FILE."
    )
    set: Annotated[dict[str, Any], FROM_PAIRS] = Field(
        {}, description="Further settings of the model, each KEY=VALUE."
    )
