"""The options of where to compute, and the validation that all options share.

It is the same from flags, TOML, Python and Prefect. The command line imports this, so it is light.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from pmf_dask.errors import InputError, unknown_name


class ClusterOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    scheduler: str | None = Field(None, description="The address of a running Dask scheduler.")
    cluster: str | None = Field(
        None, description="Start the cluster of this name in Dask's setting pmf-dask.clusters."
    )
    workers: int | None = Field(None, ge=1, description="Workers of the cluster that is started.")
    threads: int | None = Field(None, ge=1, description="Threads for each embedded worker.")
    memory_limit: str | None = Field(None, description="Memory for each of them, as in 4GB.")


USUAL_LINK = 10.0


class LinkOptions(BaseModel):
    link: float = Field(
        USUAL_LINK, gt=0, allow_inf_nan=False, description="Gbit/s into and out of each worker."
    )


M = TypeVar("M", bound=BaseModel)


def _as_text(given: Any) -> Any:
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    return str(given) if isinstance(given, int | float | date) else given


def _from_pairs(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    for pair in given:
        if "=" not in str(pair):
            raise ValueError(f"{pair!r} has no value. Write it as KEY=VALUE")
    return dict(str(pair).split("=", 1) for pair in given)


Text = Annotated[str, BeforeValidator(_as_text)]
FROM_PAIRS = BeforeValidator(_from_pairs)


def only(kind: type[BaseModel], name: str, fields: Iterable[str]) -> type[BaseModel]:
    """A model with some of another's fields, for a command's flags. It checks nothing more."""
    chosen: dict[str, Any] = {
        n: (f.annotation, f) for n, f in kind.model_fields.items() if n in fields
    }
    return create_model(name, **chosen)


def _leave_values_to_the_model(schema: dict[str, Any]) -> None:
    """Prefect checks a deployment's values against the schema, which knows of no validator."""
    for field in schema["properties"].values():
        about = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
        others = [{"type": kind} for kind in ("string", "number", "boolean", "array", "object")]
        kinds = field.get("anyOf", [{**field}])
        field.clear()
        field.update(about, anyOf=kinds + [other for other in others if other not in kinds])


FOR_DEPLOYMENTS = ConfigDict(json_schema_extra=_leave_values_to_the_model)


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
