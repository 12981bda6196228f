"""The commands that make and inspect data sets and runs.

Each imports what it needs when it runs, so that --help answers at once.
"""

import sys
from typing import Annotated, Any, TypeVar

import typer

import pmf_dask as pmf
from pmf_dask.cli.flags import (
    Config,
    Json,
    Out,
    Overwrite,
    Source,
    app,
    given,
    read_config,
    with_config,
    with_flags,
)
from pmf_dask.cli.printing import show, show_memory_plan, show_ranks
from pmf_dask.diagnostics.theory import coefficients
from pmf_dask.engine.options import ClusterOptions, LinkOptions, only
from pmf_dask.errors import InputError
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.selection.options import SelectionOptions
from pmf_dask.flows.options import FlowOptions, GateOptions
from pmf_dask.ingestion.options import IngestOptions, ViewOptions

_USERS, _ITEMS, _RATINGS, _TRUE_RANK, _NOISE_SD = 2000, 500, 100_000, 5, 0.5  # of the demo
_DEMO_FILE = "demo-ratings.parquet"

N = TypeVar("N", int, float)

_FIT_FLAGS = only(FitOptions, "FitOptions", FitOptions.model_fields.keys() - {"rank", "init"})


@app.command()
@with_flags(ClusterOptions)
def demo(out: Out = "pmf-demo", as_json: Json = False, **options: Any) -> None:
    """Run the whole flow on made-up ratings."""
    source = _write_demo_ratings(out)
    print(
        f"Made {_RATINGS:,} ratings of rank {_TRUE_RANK} with noise of sd {_NOISE_SD}. "
        "The first fit also starts Prefect and compiles the kernels, which takes a minute.",
        file=sys.stderr,
    )
    _run_flow(source, out, {"holdout": 0.1, "rank": 8} | given(options), as_json)


@app.command()
@with_flags(ViewOptions, IngestOptions, FitOptions, GateOptions, FlowOptions, ClusterOptions)
def run(
    out: Out,
    source: Source = None,
    config: Config = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Ingest, fit, check and publish, as a Prefect flow.

    Gates on the input compare the new entries with the published data set, on a sample if there are
    over two million. They fail if under 80% of the entries or labels are left; if half of the
    labels are gone; if new labels come 5 times as fast as before; if over 1% of the new values
    leave the old range by a quarter of its width, or one by 20 times its width; if the values'
    Kolmogorov-Smirnov distance is 0.15 more than chance allows; or if their slope on their labels'
    old means, or their rank correlation with the same cells' old values, is below 0.5. A gate with
    too few new entries is left out. Refused entries are judged again by themselves on later nights,
    so correct, remove or accept them.

    The gate on the published run compares the two fits on cells that neither has seen. It allows
    1.05 times the loss, plus three standard errors. It is skipped if they share fewer than 20 such
    cells, or differ in modes, --absent or --transform.

    The gate on its lists asks for 0.95 times the published run's recall at 10, less three standard
    errors, and less still if the most popular do worse than they did.

    --keep counts published runs first, so failed nights never push out the run that you would roll
    back to. It also deletes data sets that no run needs, and spares what another job is writing.

    The summary's changes has, against the published run: labels (new and gone), entries (added,
    changed and removed), values (means, sds and ks_distance), predictions (mean_change and
    rms_change at 2,000 cells), lists (share_kept for 100 rows) and factor_cosine.
    """
    from pmf_dask.engine.options import validated

    stored, flags = read_config(config) if config else {}, given(options)
    sets = [validated(FitOptions, {"set": own.get("set", {})}).set for own in (stored, flags)]
    _run_flow(source, out, with_config(config, options) | {"set": sets[0] | sets[1]}, as_json)


@app.command()
@with_flags(ViewOptions, IngestOptions, ClusterOptions)
def ingest(
    out: Out,
    source: Source = None,
    config: Config = None,
    append_to: Annotated[
        str | None, typer.Option(help="A data set whose entries the new one has too.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Store entries as a data set.

    Folders: Subfolders are read, but not empty files or names that start with . or _ (unless they
    are partitions such as _date=...). All files need the same columns. Parquet, Iceberg, Zarr and
    plain text are read by many tasks at once. Other formats, wide tables, lists, compressed text
    and fields of several lines take one task per file, so split a very large one.

    Text: The separator, encoding, quotes, decimal mark, header, and titles above the table are
    detected. Where a file can be read in two ways, the error names the flag that decides. A file
    that was cut between two lines cannot be told from a whole one, unless it is compressed.

    Long tables: Without --modes and --value, a column named value, values, val, rating, ratings,
    stars, count, counts, score, plays or weight is the value, and the columns before it are the
    modes, unless that leaves out columns named like user or item. Otherwise three columns are the
    row, the column and the value. Modes are named after their columns, or else row, col, mode3 and
    so on. A name that results use, such as draw or mean, needs --rename. Times to the second make a
    mode only if --modes, --period or --ordered names them.

    Wide tables: The header labels the columns. The first column labels the rows if it holds text,
    has no name, or is named like an id or a time. --modes gene,sample names the modes; 1,col takes
    labels from a first column of numbers; row,col takes values from it; and shop,day,item takes
    labels from the columns shop and day, which makes a tensor. --repeated-labels number turns two
    rows named a into a and a#2, and is the default for the cells of 10x and AnnData.

    Arrays: --modes names the axes or reorders them, and --value picks an array of several, or a
    layer of AnnData. Every cell of a dense array is an entry, and NaN is missing. --layout long
    reads a NumPy matrix as a table of entries.

    Views: Flags apply to every view. In --config, a table [view.NAME] has a source and that view's
    own options. A view that is not plainly long is read as wide. Modes of equal name are shared if
    they have a label in common. Else an unnamed axis, or the cells of 10x or AnnData, joins a mode
    that has half its labels, and the view's other axis is named after it. A table with the columns
    sample, feature, view and value is read as views, unless --modes is given; its groups are fitted
    as one. Views take no weights or context, and cannot be appended to.

    Names: The genes of 10x and AnnData keep their symbols. For --names the file has labels in its
    first column, and names in one called name, title or symbol, or else in the second.

    What is not data: Row numbers, the unassigned reads of HTSeq and STAR, and features of 10x and
    AnnData other than gene expression are left out. Totals, and a wide table's columns of text,
    ids, times or gene lengths, are refused until --drop decides. A code such as 99 or -1 that
    stands apart from the values is refused until --missing decides.

    Ordered modes: Integers have a row for each step of 1, dates for each day, and timestamps for
    the longest step that fits them all and divides a day. --period labels each period by its first
    day, in UTC, with weeks from Monday. It reads dates, timestamps, text with the year first or the
    month's name, and Unix times from 1973 on.

    Repeats: A transform comes after repeats are combined and before replicates are summed. It also
    applies to --test and to later entries. Of weighted repeats, mean adds the weights and sum adds
    their inverses. --min-entries drops rows until none is too short, but spares ordered modes.

    Replicates: A cell that is absent from some replicates is 0 in those. One that is missing in one
    and has a value in another is refused. A held-out cell is held out of all.

    Reuse: Local input of up to 1 GiB is recognized by its content, and other input by its paths,
    sizes and versions. The fingerprint covers labels, values (at float32 precision), weights,
    replicates, and which cells are missing or held out.

    Appending: Options that you leave out are those of the old data set. A cell that it has follows
    --duplicates. The new data set names the old one's segments, so keep that one, at the same
    relative path. Once a block has six segments the later ones are joined. All is written anew, and
    needs no other data set, once they hold a third as much as the oldest, or a label is forgotten.
    --test, --holdout-last, --min-entries and --replicates need all entries at once.

    Forgetting: The file has the labels in its only column, or in one named after the mode. Labels
    that lose all their entries go too. Give --forget for as long as sources have such entries.

    Space: A task holds about a million entries, and a worker 12 bytes per label. Scratch files
    under DATASET/work take 50 to 100 bytes per entry until ingest ends.

    Formats: Iceberg is read at its highest version, or at the .metadata.json that you give; no
    catalog is asked. A path inside a Delta or Iceberg table, Hudi and equality deletes are refused.
    Parquet folders named KEY=VALUE add a column. JSON Lines has the keys of its first 64 KiB. A
    spreadsheet's error cells, and formulas without a saved result, are empty. Symmetric Matrix
    Market files are mirrored. FROSTT counts from 1 unless 0 occurs. The modes are document and word
    for LDA-C, gene and barcode for 10x, and obs and var for AnnData. With --layout lists an item is
    one event, or INDEX:VALUE. MATLAB and Tensor Toolbox count from 1. MATLAB before 7.3 and classic
    NetCDF are read whole by the caller. Nothing is unpickled.

    Labels: 7, 7.0 and 7e+00 are one label, as are times of one instant (UTC unless a zone is
    given), and text that differs only in surrounding spaces, the composition of accents, or curly
    quotes and dashes. 7 and 007 differ, as do 1.1 and 1.10, and cases. NA is a label, and an empty
    one is an error. Text comes back as integers, floats, dates or timestamps if every label spells
    one.

    Values: They are stored without loss. An empty value, NaN, NA, N/A, None or NULL is missing, and
    is never trained on, not even as a zero. Infinity and other text are errors. latest:COLUMN
    refuses two values at one time.

    Holding out: --holdout also samples absent cells, about as many as the held-out entries and at
    least about 5,000, to score models that take them as zeros. --test holds out just its own cells,
    and one that is in both sources is an error. Labels that only it has do not join the modes, but
    serve models that have their features or can forecast them.

    Limits: 2 to 16 modes, under 2^31 rows in all, and values within ±1e100. A mode may have 4
    million / modes empty rows, and 100 more for each entry, up to 20 million. A line of text may
    have 1 MiB (16 MiB if wide or lists) and 131,072 columns. A dense array may have 2^34 cells, of
    which 2^27 in chunks that are not stored.
    """
    data = pmf.ingest(
        source, out, append_to=append_to, overwrite=overwrite, **with_config(config, options)
    )
    show(data.summary(), as_json)


@app.command()
@with_flags(FitOptions, ClusterOptions)
def fit(
    dataset: Annotated[str, typer.Argument(help="What `ingest` wrote.")],
    out: Out,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit a model. Repeat the command to resume.

    Model: auto takes implicit for whole numbers among absent zeros, poisson-nmf for tables and
    tensors of counts, ratings for up to 21 ordered levels or for real values whose rows plainly
    prefer some columns, and else bpmf. It passes over a preset that lacks your --method or a
    key of your --set. With --init it takes that run's model.

    Views: Only multi-view takes them. Values of 0 and 1 are logistic, skewed counts log1p, up to 21
    levels ordinal, positive values that span decades log, and others gaussian. Among absent zeros a
    view is gaussian or log1p, and a row of a shared mode without any entry is missing from it. If
    half of a view's cells are known, each feature gets its own centre and unit. The default rank
    starts at 16, and trials double it up to 64. A warm start keeps no basis.

    Length: Without --sweeps, Gibbs checks its predictions at 200, 300, 400, 600, 800, 1200, 1600
    and 2000 sweeps, of which a quarter are warm-up. A lone chain runs 400. With --sweeps the
    warm-up is a sixth, but at least 25 sweeps or half. Other methods run until they meet their
    tolerance, or for 1000 sweeps.

    Trial: It hides at most 50,000 entries, or with --set time the last period. A sampler's trial
    has 70 sweeps (40 for ratings) or a third of --sweeps, and gets a longer one if it loses. Its
    sweeps count as warm-up, so the fit is also checked at 100, 112, 128 and 160. There is none for
    an exact decomposition, or under about 200 entries.

    Warm starts: The model, the rank and the modes' names must be those of --init, but the method
    may differ. New rows start as in a cold fit. Gibbs then warms up for a twelfth of --sweeps, or
    is also checked at 64, 80, 100 and 150 sweeps.

    Scale: Presets with biases model positive values as logarithms if the 95th percentile is 50
    times the 5th and the upper quartile 3 times the lower, unless there are weights, a transform, a
    noise_sd or a prior_sd. Predictions keep to the least or greatest training value if 1% of the
    values lie there, to 0 if none is negative, and to 1 if they are proportions.

    Noise: bpmf gives each column of a matrix its own noise if half the cells are known and the
    ninth decile of the columns' residual sds is over three times the first. If a trial with shared
    noise loses to the baseline, it tries a noise for each row.

    Side features: The table has a label in its first column, and one row for each label. Numbers
    may not be missing, and are standardized unless they are 0 or 1. A text column gives a feature
    for each kind in it, where war|noir is of both. A row that the table lacks gets the mean
    features. A mode can have 4096 features and 2^27 values.

    Baseline: Real values are judged by squared error, or absolute error if the model is robust,
    against a mean plus a bias for each row. Counts (by deviance), binary values (Brier score) and
    exponential ones (Itakura-Saito) are judged against a level times an effect for each row. A
    forecast must also beat each cell's last value, and its value a season before. A fit loses if
    its loss is higher by two standard errors, or by 1% + 10/cells, unless the excess is under a
    thousandth of a constant's loss. Held-out entries judge it if there are 20 or more.

    Verdict: Chains agree if, over the predictions at 500 cells, the 90th percentile of R-hat is at
    most 1.05 and the median bulk ESS at least 200. Chains of counts and tensors settle in different
    modes, so their pooled predictions are judged once each has kept 200 sweeps: between the halves,
    nine in ten must move by at most half their sd, and the mean log-likelihoods by 0.05 for each
    entry or count. Other models are judged so only from sweep 800, or at --sweeps.

    Time: With --set time, a step is the median gap between rows, so give monthly data --period
    COLUMN=month. Words are one step apart and have no forecast. A time that is neither a row nor
    after the last gets the mean and covariance of the rows. fold-in takes new times as unrelated
    rows; --init carries the walk on. One worker solves all times together, in about times x rank^3
    operations and 64 x times x rank^2 bytes.

    Tucker and tt: By default a core has at most 640 values and a train's row 32; the limits are
    262,144 and 512. One number stands for every rank. Each entry costs about the core's size. A
    core of over 2048 values is solved by conjugate gradients, in up to 60 passes, and under
    --absent zero not by Gibbs. map overfits with spare components.

    Weights: Predictions are for an entry of the mean weight, or under --absent zero for the weight
    1 of an absent cell. Presets that cannot use weights refuse them.
    """
    show(pmf.fit(dataset, out, overwrite=overwrite, **given(options)).summary(), as_json)


@app.command()
def info(
    path: Annotated[str, typer.Argument(help="A data set, a run or a flow's folder.")],
    as_json: Json = False,
) -> None:
    """Describe a data set or a run.

    A data set's summary says how the source was read (format, layout, columns), what was stored
    (modes, shape, entries, value_range, absent, replicates, fingerprint), the options periods,
    weight, transform and min_entries, and notes. skipped counts empty_values, title_lines,
    comment_lines, blank_lines, header_lines, total_lines and entries_of_dropped_rows.

    A run's has the options in force, chosen_because, notes, the verdict with its reasons, and
    diagnostics, the R-hat and ESS behind it.
    heldout has rmse, log_predictive, coverage_90 and baseline_rmse. validation has
    those for the cells that judged the fit, which `on` names, and measure, loss, baseline,
    baseline_loss, standard_error, loses, widening, signal_widening and noise_narrowing. For ratings
    and implicit both have the lists' scores, each beside its popular_ twin. stability has each
    component's scores, and those that are unstable. init and fold_in name the run that it came
    from, and resumed_from the sweep of its last checkpoint. seconds_per_sweep is for one chain,
    with checkpoints and draws but without start-up and compilation.

    With views, views has each one's modes, scores and active components: those that add over 0.2%
    of its variance, in several features, and well beyond what noise would. The whole's scores are
    pooled over the cells, and it loses if any view does.

    effective_rank counts the components that add over 3% of the data's sd, and more than noise
    would. For presets that are not Gaussian it counts those that explain over 0.2% of the entries.
    ard-cp, robust-cp and mgp-cp ask for 3% of the sd and 0.2% of all components' mean squares. For
    Tucker and tt it is a list, from the singular values of each unfolding.
    """
    from pmf_dask.storage.manifest import kind_of
    from pmf_dask.storage.run import resolve
    from pmf_dask.storage.store import Store

    store = resolve(Store.at(path))
    show((pmf.Run if kind_of(store) == "run" else pmf.Dataset)(store.url).summary(), as_json)


@app.command()
def models(as_json: Json = False) -> None:
    """List the presets and their methods, the default first.

    vbmf: Covariances are full up to about 50,000 rows and 3 million entries at rank 32. By svi it
    keeps rank^2 numbers for every row.

    pca, svd: Exact on a complete matrix. With unknown cells the default is vb, since least squares
    overfits.

    ppca, mixture-ppca: Loadings have no prior, so by em the default rank is at most a third, or a
    sixth, of the smaller mode, and a tenth of the samples.

    bpca: For filling in gaps, --set likelihood=student keeps a few large samples from setting the
    components. Take its rank from vb.

    subspace-clustering: Give --set clusters=N. The run has MODE_cluster, and export a column
    cluster. One process holds the samples' factors. fold-in assigns no clusters.

    gp-preference: Ingest with --modes WHO,WINNER,LOSER --same-labels WINNER,LOSER --value none
    --absent missing, or with a --value of 1 where the first item wins and else 0. A prediction is
    that chance, and the baseline is a coin. Every worker holds all rows.

    expfam-tucker: A slice of the last mode is binary if all its values are 0 or 1. The others share
    one noise level, so give them like units.

    inf-tucker: dimensions is 2 by default. A point is one of 1024, so more dimensions are coarser.

    brmf-markov: Needs --ordered modes. Each draw keeps a value for every cell, so lower draws for a
    long video.

    ard-cp, robust-cp, mgp-cp: Have no biases, which would mimic components. sparse-bmc and sb-rpca
    have them.

    poisson-nmf: By em, prior_shape=1 and prior_rate=0 give the maximum likelihood.

    negbin-cp, hdp-cp: prior_shape is by default a tenth of a component's mean count in a row, kept
    from 0.05 to 1.

    correlated-nmf: dimensions is by default half the rank, at most 16. Intervals reflect the topics
    alone.

    beta-gamma-nmf: Clips values to 1e-6 from 0 and 1.

    Counts: Where they average over 10, tolerance is per 10 counts. float64 is used where float32
    lacks the range.
    """
    from pmf_dask.ingestion.options import MAX_ORDER
    from pmf_dask.models.presets import PRESETS

    listed = [
        {
            "name": name,
            "methods": list(preset.methods),
            "max_order": preset.max_order or MAX_ORDER,
            "absent": list(preset.absents),
            "description": preset.description,
            "citation": preset.citation,
        }
        for name, preset in PRESETS.items()
    ]
    show({"models": listed}, as_json)


@app.command()
@with_flags(SelectionOptions, _FIT_FLAGS, ClusterOptions)
def select_rank(
    dataset: Annotated[str, typer.Argument(help="What `ingest` wrote.")],
    out: Annotated[str, typer.Option(help="A folder for the runs: a path or a URL.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Fit again instead of reusing runs.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fit several ranks and say which is best. Repeat the command to resume.

    Runs are kept under OUT/runs, so another rank costs one more fit. A rank ties with the top score
    if it is within two standard errors (heldout, validation and waic) or 1 nat. elbo is refused
    where the objective is no bound, and waic where over a tenth of its units have a variance of ln
    p above 0.4, since it would then favour high ranks.

    waic takes a replicate as its unit where a Poisson model has replicates, and otherwise a cell.
    corrected-elbo takes the components in use as the true rank. sbic fits with a flat prior, and
    --set prior_shape enters only its penalty.

    The summary, which OUT/selection.json also holds, has best_rank, best_run, notes, the options in
    force, and scores: for each rank its score, standard_error (of its shortfall from the top),
    effective_rank, verdict and run.
    """
    from pmf_dask.fitting.selection import search

    ranks = options.pop("ranks")
    summary = search.select_rank(dataset, out, ranks=ranks, overwrite=overwrite, **given(options))
    if as_json:
        show(summary, as_json)
    else:
        show_ranks(summary)


@app.command()
def theory(
    shape: Annotated[str, typer.Option(metavar="M,N", help="The matrix's rows and columns.")],
    rank: Annotated[int, typer.Option(help="The model's components.")],
    true_rank: Annotated[int, typer.Option(help="The non-negative rank of the true mean.")],
    prior_shapes: Annotated[
        str, typer.Option(metavar="U,V", help="The Gamma prior's shape in each mode.")
    ],
    as_json: Json = False,
) -> None:
    """Show how far VB is from exact Bayes in Poisson NMF, given many replicates.

    It prints lambda_vb_printed (Hayashi's) and lambda_vb_attained (our correction),
    rlct_upper_bound, and each one's gap and phase. A negative gap says nothing. In the sparse phase
    VB empties spare components, and in the dense one it keeps them. A poisson-nmf run on a matrix
    has these under theory in its summary, with its effective rank for the true one.
    """
    sizes, priors = _numbers("--shape", shape, int), _numbers("--prior-shapes", prior_shapes, float)
    show(coefficients(sizes, rank, true_rank, priors), as_json)


@app.command()
@with_flags(ClusterOptions)
def verify(
    path: Annotated[str, typer.Argument(help="A data set, a run or a flow's folder.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Read all of a store and check it against its checksums."""
    show(pmf.verify(path, **given(options)), as_json)


@app.command("memory-plan")
@with_flags(FitOptions, ClusterOptions, LinkOptions)
def memory_plan(
    dataset: Annotated[str, typer.Argument(help="What `ingest` wrote.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Predict each worker's memory and traffic, and a sweep's seconds, and suggest a cluster.

    With --workers nothing is started, so it can size a cluster that you do not have yet. Seconds
    are for cores like those of docs/performance.md. The suggestion is the most such workers that
    are 70% efficient. A plan uses 90% of an embedded worker's limit and 70% of a stock worker's.

    An adaptive cluster grows to a thread for each 500,000 entries, but a fit is planned on the
    workers that it begins with, so set a minimum that holds the rows.
    """
    summary = pmf.memory_plan(dataset, **given(options))
    if as_json:
        show(summary, as_json)
    else:
        show_memory_plan(summary)


def _run_flow(source: str | None, out: str, options: dict[str, Any], as_json: bool) -> None:
    try:
        fitted = pmf.run(source, out, **options)
    except pmf.GateError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        show(error.summary | {"published": False}, as_json)
        raise
    from pmf_dask.flows.folder import Folder
    from pmf_dask.flows.stages import flow_summary

    show(flow_summary(Folder.at(out), fitted), as_json)


def _numbers(flag: str, text: str, kind: type[N]) -> list[N]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{flag} is {text!r}. Give two {numbers} with a comma between.") from None


def _write_demo_ratings(out: str) -> str:
    """Write made-up ratings unless they are there already, and return their URL."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from pmf_dask.storage.store import Store

    rng = np.random.default_rng(0)
    user, item = np.divmod(rng.choice(_USERS * _ITEMS, _RATINGS, replace=False), _ITEMS)
    tastes, traits = (rng.normal(size=(size, _TRUE_RANK)) for size in (_USERS, _ITEMS))
    signal = 3 + (tastes[user] * traits[item]).sum(axis=1) / np.sqrt(_TRUE_RANK)
    table = pa.table({"user": user, "item": item, "rating": rng.normal(signal, _NOISE_SD).round(2)})
    folder, file = Store.at(out), pa.BufferOutputStream()
    pq.write_table(table, file)
    if folder.modified(_DEMO_FILE) is None:
        folder.put(_DEMO_FILE, file.getvalue().to_pybytes())
    return (folder / _DEMO_FILE).url
