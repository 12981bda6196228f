"""From a user's options to a model and a schedule, with every default filled in."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from pmf_dask.engine.schedule import Schedule
from pmf_dask.errors import InputError, unknown_name
from pmf_dask.models.catalogue import PRESETS, SAMPLERS, VARIATIONAL
from pmf_dask.models.protocol import DataFacts, Model
from pmf_dask.models.request import Request, Settings
from pmf_dask.models.structures.cp import CP
from pmf_dask.models.structures.tucker import CORE, CORE_VARIANCE
from pmf_dask.options import FitOptions, validated
from pmf_dask.parentage import Parent, find_parent
from pmf_dask.preparation import prepare
from pmf_dask.results.side import Side
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.state import RunState
from pmf_dask.suitability import require_absent, require_likelihood, require_side, require_suitable

SAMPLER_STOPS = (200, 300, 400, 600, 800, 1200, 1600, 2000)  # where stability is checked
WARM_STOPS = (100, 150)  # a warm start is checked at these too
SHORT_WARMUP, WARM_WARMUP = 25, 3
OPTIMIZER_CAP = 1000


@dataclass(frozen=True)
class Plan:
    model: Model
    schedule: Schedule
    samples: bool
    request: Request
    facts: DataFacts
    recipe: dict[str, Any]  # equal recipes give equal runs
    parent: Parent | None
    sides: dict[int, Side]

    def origin(self) -> dict[str, Any]:
        """What `model_of` needs. Arrays are left out."""
        request = {k: v for k, v in vars(self.request).items() if isinstance(v, str | int | tuple)}
        settings = self.request.settings.model_dump(exclude_defaults=True)
        return {"request": request | {"settings": settings}, "facts": asdict(self.facts)}


def digest(recipe: dict[str, Any]) -> str:
    """For naming a store after what it is made from."""
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()


def unbatched(request: Request) -> Request:
    """SVI's state is that of VB, which takes new rows all at once."""
    return replace(request, method="vb") if request.method == "svi" else request


def model_of(preset: str, state: RunState) -> Model:
    """A finished run's model, for fold-in."""
    request, facts = dict(state.request), dict(state.facts)
    request["settings"], facts["shape"] = Settings(**request["settings"]), tuple(facts["shape"])
    request["ranks"] = tuple(request.get("ranks", ()))
    build = PRESETS[preset].under(request["settings"]).build
    return build(unbatched(Request(**request)), DataFacts(**facts))


def check(options: FitOptions) -> tuple[str, Settings]:
    """The method and the settings. Raises whatever can be found wrong without the data."""
    if options.model not in PRESETS:
        raise unknown_name("model", options.model, PRESETS)
    preset = PRESETS[options.model]
    method = options.method or preset.methods[0]
    if method not in preset.methods:
        others = [name for name, other in PRESETS.items() if method in other.methods]
        raise InputError(
            f"The model {options.model} has no method {method!r}. Use --method "
            f"{' or '.join(preset.methods)}"
            + (f", or a model that has it: {', '.join(others)}." if others else ".")
        )
    require_side(options.model, bool(options.side))
    keys = preset.setting_names(method)
    for key in options.set:
        if key not in keys:
            raise unknown_name("setting", key, keys, f"{options.model} by {method} takes")
    if options.sweeps and (options.warmup or 0) >= options.sweeps:
        raise InputError(
            f"--warmup {options.warmup} leaves none of --sweeps {options.sweeps}, which includes "
            "it. Raise --sweeps or lower --warmup."
        )
    settings = validated(Settings, options.set, "--set ")
    require_likelihood(options.model, settings, method)
    require_absent(options.model, settings, options.absent)
    return method, settings


def settle(options: FitOptions, shape: tuple[int, ...]) -> tuple[Request, Schedule]:
    method, settings = check(options)
    schedule = _schedule(options, method, settings, len(shape))
    structure = PRESETS[options.model].structure.of(options.rank, shape)
    request = Request(
        method=method,
        rank=max(structure.ranks),
        ranks=() if isinstance(structure, CP) else structure.ranks,
        absent=options.absent or PRESETS[options.model].under(settings).absents[0],
        warmup=schedule.warmup_at(schedule.stops[0]),
        settings=settings,
    )
    return request, schedule


def make_plan(options: FitOptions, reader: DatasetReader) -> Plan:
    data = reader.manifest
    method, settings = check(options)
    shape, parent = reader.shape, find_parent(options, reader)
    if parent:
        options = options.model_copy(update={"rank": parent.rank})
    request, schedule = settle(options, shape)
    _require_free_names(request, options.model, [mode.name for mode in data.modes])
    values = data.values
    facts = DataFacts(
        shape,
        data.training_entries,
        data.masked_cells,
        values.mean,
        values.sd,
        values.maximum,
        data.replicates,
    )
    recipe = {
        "data": data.digest(),
        "model": options.model,
        "method": method,
        "rank": request.stated_rank,
        "absent": request.absent,
        "sweeps": options.sweeps,
        "warmup": schedule.warmup,
        "chains": schedule.chains,
        "seed": options.seed,
        "set": settings.model_dump(exclude_defaults=True),
    }
    if parent:
        recipe["init"] = parent.digest
    request, facts, sides = prepare(options.model, request, facts, reader, options.side)
    if sides:
        recipe["side"] = {data.modes[mode].name: side.digest() for mode, side in sides.items()}
    model = PRESETS[options.model].under(settings).build(request, facts)
    require_suitable(reader, model.domain, options.model, method)
    return Plan(model, schedule, method in SAMPLERS, request, facts, recipe, parent, sides)


def _require_free_names(request: Request, model: str, names: list[str]) -> None:
    taken = {CORE, CORE_VARIANCE, "bias", *(f"{name}_component" for name in names)}
    for name in taken.intersection(names) if request.ranks else ():
        raise InputError(
            f"A run of {model} has its own use for the name {name}. Ingest again with --rename "
            f"{name}=NEW_NAME."
        )


def _schedule(options: FitOptions, method: str, settings: Settings, order: int) -> Schedule:
    warmup, is_warm = options.warmup, options.init is not None
    if method not in SAMPLERS:
        usual_warmup = PRESETS[options.model].warmup(method, order)
        if is_warm and method in VARIATIONAL:  # nothing need be held while the rows come to fit
            usual_warmup = 0
        cap = options.sweeps or OPTIMIZER_CAP + (warmup or 0)
        warmup = min(usual_warmup, cap // 2) if warmup is None else warmup
        return Schedule(options.chains or 1, (cap,), warmup, draws=0)
    chains = options.chains or 2
    stops = WARM_STOPS * is_warm + SAMPLER_STOPS
    stops = stops if warmup is None else tuple(warmup + n * 3 // 4 for n in stops)
    if options.sweeps:
        stops = (options.sweeps,)
        if warmup is None:
            least, share = (WARM_WARMUP, 12) if is_warm else (SHORT_WARMUP, 6)
            warmup = max(min(least, options.sweeps // 2), options.sweeps // share)
    elif chains == 1:  # it can never be found stable
        stops = (stops[2],)
    return Schedule(chains, stops, warmup, settings.draws)
