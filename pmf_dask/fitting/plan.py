"""From a user's options to a model and a schedule, with every default filled in."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from pmf_dask.engine.blas import one_blas_thread
from pmf_dask.engine.options import validated
from pmf_dask.engine.schedule import Schedule
from pmf_dask.errors import InputError, unknown_name
from pmf_dask.fitting import views
from pmf_dask.fitting.auto import AUTO, CHOICES, OF_VIEWS, PLAIN, candidates
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.preparation import (
    bounds_for,
    facts_of,
    is_on_log_scale,
    needs_censoring,
    needs_column_noise,
    needs_levels,
    prepare,
)
from pmf_dask.fitting.suitability import (
    require_absent,
    require_counts,
    require_likelihood,
    require_side,
    require_structure,
)
from pmf_dask.fitting.warm_start import Parent, find_parent
from pmf_dask.models.algorithms import ALGORITHMS, Algorithm
from pmf_dask.models.builders import pattern_vectors
from pmf_dask.models.context import EFFECT, NEW_SD
from pmf_dask.models.implicit import starting_settings
from pmf_dask.models.likelihoods.predictive import predictive_named
from pmf_dask.models.presets import PRESETS
from pmf_dask.models.protocol import DataFacts, Model, with_zeros
from pmf_dask.models.request import Preset, Request, Settings
from pmf_dask.models.structures.cp import DEFAULT_RANK
from pmf_dask.models.structures.shared import LEAST_SIZE, SIZES
from pmf_dask.models.structures.tucker import CORE, CORE_VARIANCE
from pmf_dask.results.confidence import ConfidenceDataset, EntryConfidence
from pmf_dask.results.context import ContextDataset, ContextLevels
from pmf_dask.results.domain_check import require_suitable
from pmf_dask.results.pattern import Pattern
from pmf_dask.results.side import Side
from pmf_dask.storage.dataset import DatasetManifest, DatasetReader
from pmf_dask.storage.derived import LogDataset, ZeroFilledDataset
from pmf_dask.storage.mirrored import MirroredDataset
from pmf_dask.storage.run import RunReader

if TYPE_CHECKING:
    from distributed import Client

SAMPLER_STOPS = (200, 300, 400, 600, 800, 1200, 1600, 2000)  # where stability is checked
WARM_STOPS = (64, 80, 100, 150)  # a warm start is checked at these too
CONTINUED_STOPS = (100, 112, 128, 160)  # and so is a fit that goes on from a trial
SHORT_WARMUP, WARM_WARMUP = 25, 3
OPTIMIZER_CAP = 1000
SAMPLES_FOR_A_LOADING = 10  # that has no prior, as for a coefficient of any regression
LONG_TRIAL, TRIAL_DRAWS = 400, (70, 200)
_PATTERN_NAMES = {"pattern_feature", "pattern_vector", "pattern_strength"}
_CONTEXT_NAMES = {EFFECT, NEW_SD, "context_key", "context_levels", "context_group"}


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
    log_scale: bool
    bounds: tuple[float | None, float | None]
    chosen_because: str | None = None  # of a preset that `auto` chose
    has_usual_rank: bool = False
    pattern: Pattern | None = None
    context: ContextLevels | None = None
    confidence: EntryConfidence | None = None

    @property
    def preset(self) -> Preset:
        return PRESETS[self.recipe["model"]].under(self.request.settings)

    def completed(self, client: Client | None, data: DatasetReader) -> Plan:
        """With the parts that take passes over the data."""
        plan, settings = self, self.request.settings
        if self.preset.is_tuned:
            own = starting_settings(settings, self.facts)
            found = EntryConfidence.find(client, data, own["sizes"], own["damping"])
            plan = replace(
                plan, confidence=found, recipe=self.recipe | {"set": own | self.recipe["set"]}
            )
        if self.facts.views:
            request, facts = views.measured(client, data, self.request, self.facts)
            plan = replace(plan, request=request, facts=facts)
        if settings.pattern:
            pattern = Pattern.find(client, data, pattern_vectors(data.shape))
            features = {mode: pattern.features(mode) for mode in (0, 1)}
            plan = replace(plan, pattern=pattern, request=replace(plan.request, patterns=features))
        if settings.context and data.manifest.context:
            levels = ContextLevels.find(client, data)
            plan = replace(
                plan, context=levels, facts=replace(plan.facts, context_levels=levels.sizes)
            )
        with one_blas_thread():
            return plan if plan is self else replace(plan, model=plan.built_for(plan.request))

    def reading(self, data: DatasetReader) -> DatasetReader:
        """The data set as the model reads it."""
        if self.facts.views:
            return views.reading(data, self.model, self.request, self.facts)
        if self.model.layout.reads_mirrored:
            return MirroredDataset.of(data)
        data = LogDataset.of(data) if self.log_scale else data
        data = ContextDataset.of(data, self.context) if self.context else data
        if self.confidence:
            data = ConfidenceDataset(data.store, data.manifest, data, self.confidence)
        return ZeroFilledDataset.of(data) if self.model.layout.reads_zeros else data

    def evidence(self) -> float:
        """How many entries the model's log-likelihood is worth."""
        facts = with_zeros(self.facts) if self.model.layout.reads_zeros else self.facts
        return facts.evidence(predictive_named(self.model.likelihood).of_counts)

    def continued(self, sweeps: int) -> Plan:
        """For going on from a trial, which has done much of the warm-up and chosen the start."""
        if self.samples and (self.schedule.warmup is not None or len(self.schedule.stops) == 1):
            return self
        if self.samples:
            stops = tuple(sorted({*CONTINUED_STOPS, *self.schedule.stops}))
            schedule = replace(self.schedule, stops=stops, head_start=sweeps)
            request = replace(self.request, warmup=schedule.warmup_at(stops[0]))
            return replace(self, model=self.built_for(request), request=request, schedule=schedule)
        warmup = 0 if self.request.algorithm.variational else self.request.warmup
        request = replace(self.request, warmup=warmup)
        schedule = replace(self.schedule, chains=1, warmup=warmup)
        return replace(self, model=self.built_for(request), request=request, schedule=schedule)

    def built_for(self, request: Request) -> Model:
        """The same preset on the same data, under a request that differs."""
        return self.preset.build(request, self.facts)

    def origin(self) -> dict[str, Any]:
        """What `model_of` needs. Arrays are left out."""
        request = {k: v for k, v in vars(self.request).items() if isinstance(v, str | int | tuple)}
        settings = self.request.settings.model_dump(exclude_defaults=True)
        return {"request": request | {"settings": settings}, "facts": asdict(self.facts)}


def digest(recipe: dict[str, Any]) -> str:
    """For naming a store after what it is made from."""
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()


def check(options: FitOptions) -> tuple[str, Settings]:
    """The method and the settings. Raises whatever can be found wrong without the data."""
    if options.model == AUTO:
        usable = (own for name in CHOICES if _takes(own := _named(options, name)))
        return check(next(usable, _named(options, PLAIN)))
    if options.model not in PRESETS:
        raise unknown_name("model", options.model, [AUTO, *PRESETS])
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
    settings = validated(Settings, preset.defaults | options.set, "--set ")
    require_likelihood(options.model, settings, method)
    require_absent(options.model, settings, options.absent)
    return method, settings


def choose_model(options: FitOptions, data: DatasetReader) -> tuple[FitOptions, str | None]:
    """With a preset in place of `auto`, and why that one."""
    if options.model != AUTO:
        return options, None
    if options.init is not None:
        model = RunReader.open(options.init).manifest.summary["model"]
        return _named(options, model), "the run that it starts from has it"
    if data.manifest.views:
        return _named(options, OF_VIEWS), "the data set has views"
    absent, reason = options.absent or data.manifest.absent, "the values are real"
    for name, because in candidates(data, absent):
        own = _named(options, name)
        is_plain = "confidence" in options.set and _takes(_named(options, PLAIN))  # as it means it
        if _takes(own, data) and not is_plain:
            return own, because
        reason = f"{name} does not take the options or the weights that are given"
    return _named(options, "side-mf" if options.side else PLAIN), reason


def _named(options: FitOptions, model: str) -> FitOptions:
    return options.model_copy(update={"model": model})


def _takes(options: FitOptions, data: DatasetReader | None = None) -> bool:
    try:
        settings = check(options)[1]
        if data:
            for_data(options, facts_of(data), data.manifest.absent)
            require_structure(data.manifest, options.model, settings)
    except InputError:
        return False
    return True


def settle(
    options: FitOptions, shape: tuple[int, ...], names: Sequence[str] = ()
) -> tuple[Request, Schedule]:
    method, settings = check(options)
    algorithm = ALGORITHMS[method]
    schedule = _schedule(options, algorithm, settings, len(shape))
    preset, rank = PRESETS[options.model], options.rank
    if rank is None and preset.rank_share < 1 and algorithm.iterates:
        samples = dict(zip(names, shape, strict=False)).get(settings.samples or "", shape[0])
        most = min(preset.rank_share * min(shape), samples / SAMPLES_FOR_A_LOADING)
        rank = min(DEFAULT_RANK, math.ceil(most))
    if rank is None and preset.first_rank:
        rank = min(preset.first_rank, *preset.structure.useful_ranks(shape))
    structure = preset.structure.of(rank, shape)
    request = Request(
        method=method,
        rank=max(structure.ranks),
        ranks=() if structure.shares_components else structure.ranks,
        absent=options.absent or preset.under(settings).absents[0],
        warmup=schedule.warmup_at(schedule.stops[0]),
        settings=settings,
    )
    return request, schedule


def for_data(options: FitOptions, facts: DataFacts, stated: str | None = None) -> FitOptions:
    """With the defaults that depend on the data. `stated` is what it says of its absent cells."""
    settings = check(options)[1]
    preset, cells = PRESETS[options.model].under(settings), math.prod(facts.shape)
    absent = options.absent or stated or preset.absents[0]
    if absent not in preset.absents and facts.entries + facts.masked == cells:
        absent = preset.absents[0]  # no cell is absent, so it is all one
    require_absent(options.model, settings, absent, is_stated=True)
    has_gaps = facts.modelled_cells(absent) < cells
    method = options.method or preset.default_method(has_gaps)
    return options.model_copy(update={"absent": absent, "method": method})


def trial_options(options: FitOptions, plan: Plan) -> list[FitOptions]:
    """For the same model on fewer entries. A sampler has a short try, and then a longer one."""
    request = plan.request
    from_data = {  # which fewer entries might decide otherwise
        "scale": "log" if plan.log_scale else "linear",
        "noise": request.settings.noise or "shared",
        "likelihood": request.settings.likelihood,
        "likelihoods": request.settings.likelihoods,
    }
    names = PRESETS[options.model].under(request.settings).setting_names(request.method)
    settings = options.set | {name: own for name, own in from_data.items() if name in names}
    fixed = {"method": request.method, "absent": request.absent, "rank": request.stated_rank}
    options = options.model_copy(update=fixed | {"set": settings})
    if not plan.samples:
        return [options]
    longest = options.sweeps or LONG_TRIAL
    first = min(max(plan.preset.trial_sweeps, (options.sweeps or 0) // 3), longest)
    return [
        options.model_copy(
            update={"sweeps": n, "warmup": n // 2, "set": options.set | {"draws": draws}}
        )
        for n, draws in {longest: TRIAL_DRAWS[1], first: TRIAL_DRAWS[0]}.items()
    ][::-1]


def second_choice(options: FitOptions, plan: Plan) -> FitOptions | None:
    """What to try if a trial loses. Components can take a loud row's noise for signal."""
    request = plan.request
    if (
        "noise" in PRESETS[options.model].settings
        and not (request.settings.noise or request.settings.noise_sd or plan.facts.weight)
        and (len(plan.facts.shape), request.absent) == (2, "missing")
    ):
        return options.model_copy(update={"set": options.set | {"noise": "row"}})
    return None


def make_plan(options: FitOptions, reader: DatasetReader) -> Plan:
    data, shape, facts = reader.manifest, reader.shape, facts_of(reader)
    (options, because), has_usual_rank = choose_model(options, reader), options.rank is None
    names_method, options = options.method is not None, for_data(options, facts, data.absent)
    method, settings = check(options)
    require_structure(data, options.model, settings)
    if parent := find_parent(options, reader):
        tuned = parent.settings if PRESETS[options.model].is_tuned else {}
        options = options.model_copy(update={"rank": parent.rank, "set": tuned | options.set})
        settings = check(options)[1]
    request, schedule = settle(options, shape, [mode.name for mode in reader.manifest.modes])
    if needs_levels(options.model, request, reader):
        settings = settings.model_copy(update={"likelihood": "ordinal"})
        request = replace(request, settings=settings)
    if log_scale := is_on_log_scale(options.model, request, reader):
        settings = settings.model_copy(update={"scale": "log"})
        request = replace(request, settings=settings)
    if needs_column_noise(options.model, request, reader):
        settings = settings.model_copy(update={"noise": "column"})
        request = replace(request, settings=settings)
    if needs_censoring(options.model, request, reader):
        settings = settings.model_copy(update={"likelihood": "censored"})
        request = replace(request, settings=settings)
    if PRESETS[options.model].has_views:
        request, facts = views.described(request, reader)
        settings = request.settings
    recipe: dict[str, Any] = {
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
    if revision := PRESETS[options.model].revision:
        recipe["revision"] = revision
    if options.bands:
        recipe["bands"] = options.bands
    if options.validation != FitOptions().validation:
        recipe["validation"] = options.validation
    request, facts, sides = prepare(options.model, request, facts, reader, options.side)
    if sides:
        recipe["side"] = {data.modes[mode].name: side.digest() for mode, side in sides.items()}
    model = PRESETS[options.model].under(settings).build(request, facts)
    _require_free_names(request, model, options.model, data)
    require_suitable(reader, model.domain, options.model, method)
    if predictive_named(model.likelihood).of_counts and not names_method:
        require_counts(reader, options.model, method)
    samples = request.algorithm.samples
    bounds = (None, None) if facts.views else bounds_for(model, reader, request.absent)
    plan = Plan(model, schedule, samples, request, facts, recipe, parent, sides, log_scale, bounds)
    return replace(plan, chosen_because=because, has_usual_rank=has_usual_rank)


def _require_free_names(request: Request, model: Model, preset: str, data: DatasetManifest) -> None:
    arrays, names = predictive_named(model.likelihood).arrays, [mode.name for mode in data.modes]
    taken = {*arrays, *(f"{name}_index" for name in arrays)}
    taken |= _PATTERN_NAMES if request.settings.pattern else set()
    taken |= _CONTEXT_NAMES if request.settings.context else set()
    taken |= {f"{name}_name" for name in data.name_checksums}
    taken |= {SIZES, LEAST_SIZE} if model.layout.views else set()
    if request.ranks:
        taken |= {CORE, CORE_VARIANCE, "bias", *(f"{name}_component" for name in names)}
    for name in taken.intersection(names):
        raise InputError(
            f"A run of {preset} has its own use for the name {name}. Ingest again with --rename "
            f"{name}=NEW_NAME."
        )


def _schedule(
    options: FitOptions, algorithm: Algorithm, settings: Settings, order: int
) -> Schedule:
    warmup, is_warm = options.warmup, options.init is not None
    if not algorithm.samples:
        usual_warmup = PRESETS[options.model].warmup(algorithm, order)
        if is_warm and algorithm.variational:  # nothing need be held while the rows come to fit
            usual_warmup = 0
        cap = options.sweeps or OPTIMIZER_CAP + (warmup or 0)
        warmup = min(usual_warmup, cap // 2) if warmup is None else warmup
        starts = 1 if is_warm or options.sweeps else PRESETS[options.model].starts
        return Schedule(options.chains or starts, (cap,), warmup, draws=0)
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
