"""What only large sources reach, with its limits made small, and ingests that resume."""

import logging
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pmf_dask as pmf
from pmf_dask.ingestion import journal, label_ranges, stages
from pmf_dask.storage import arrays, labels
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.labels import Labels, StreamedLabels
from pmf_dask.storage.store import Store
from tests.operations.rig import bits, flip_a_bit
from tests.runs import Interrupted


@pytest.fixture
def small_limits(monkeypatch):
    def shrink():
        for module in (labels, label_ranges):
            monkeypatch.setattr(module, "MOST_HELD", 50)
        monkeypatch.setattr(label_ranges, "_RANGE_LABELS", 64)
        monkeypatch.setattr(label_ranges, "_SAMPLED_IN_RANGE", 16)
        monkeypatch.setattr(arrays, "CHUNK_ITEMS", 100)
        monkeypatch.setattr(stages, "_LARGE", 500)
        monkeypatch.setattr(stages, "_MOST_PARTS", 10)

    return shrink


def write_files(folder, spell, count=5):
    """`spell` gives a user's label from its number and the file's."""
    rng = np.random.default_rng(0)
    cells = np.unique(rng.integers(0, (600, 30), (30_000, 2)), axis=0)
    frame = pd.DataFrame(rng.permutation(cells), columns=["user", "item"])
    frame["value"] = rng.normal(size=len(frame))
    folder.mkdir()
    for number in range(count):
        own = frame[number::count]
        own = own.assign(user=own["user"].map(lambda user, number=number: spell(user, number)))
        own.to_csv(folder / f"{number}.csv", index=False)
    return folder


SPELLINGS = {
    "numbers": lambda user, file: user * 7 - 300,
    "text": lambda user, file: f"ü{user}" if user % 2 else f"u{user}",
    "several ways": lambda user, file: (
        f"u{user}" if user % 3 and file else f"{user}{'.0' * (file % 2)}"
    ),
    "leading zeros": lambda user, file: f"0{user}",
    "zeros and one word": lambda user, file: f"0{user}" if (user, file) != (7, 3) else "guest",
    "numbers and one word": lambda user, file: user if (user, file) != (7, 3) else "guest",
    "unsigned": lambda user, file: user * (2**64 // 600),
    "fractions": lambda user, file: f"{user / 4 - 20}",
    "times": lambda user, file: pd.Timestamp(user * 10**9),
}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, {"modes": ["user", "item"], "value": "value"}) for kind in SPELLINGS),
        ("text", {"min_entries": ["user=25"]}),
        ("several ways", {"same_labels": ["user", "item"]}),
    ],
)
def test_labels_in_ranges_and_two_shuffles_give_the_same_data_set(
    kind, more, small_limits, client, tmp_path, monkeypatch
):
    source, spell = write_files(tmp_path / "in", SPELLINGS[kind]), SPELLINGS[kind]
    test = pd.DataFrame(
        {"user": [str(spell(n, 1)) for n in (*range(9), 999)], "item": 40, "value": 1}
    )
    test.to_csv(tmp_path / "test.csv", index=False)
    options = {"test": tmp_path / "test.csv", "unknown": "prior", "client": client, **more}
    pmf.ingest(source, tmp_path / "whole", **options)
    small_limits()
    monkeypatch.setattr(StreamedLabels, "values", None)
    ranges, encode = [], label_ranges.encode_in_order
    monkeypatch.setattr(label_ranges, "encode_in_order", lambda a: ranges.append(a) or encode(a))
    pmf.ingest(source, tmp_path / "ranges", **options)
    assert (len(ranges) > 10) == (kind != "times")
    assert bits(tmp_path / "ranges") == bits(tmp_path / "whole")


@pytest.mark.parametrize("forgets", [False, True])
def test_an_append_never_holds_the_old_labels(forgets, small_limits, client, tmp_path, monkeypatch):
    source = write_files(tmp_path / "in", SPELLINGS["text"])
    new = pd.DataFrame({"user": ["u2", "new", " u4", "a"], "item": [40, 1, 41, 2], "value": 1.0})
    new.to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "gone.csv").write_text("user\nu6\nü599\n")
    options = {"forget": [f"user={tmp_path / 'gone.csv'}"] * forgets, "client": client}

    def appended(name):
        old = pmf.ingest(source, tmp_path / f"{name}-old", client=client)
        data = pmf.ingest(tmp_path / "new.csv", tmp_path / name, append_to=old, **options)
        manifest = DatasetReader.open(data).manifest
        return manifest.modes, manifest.fingerprint, manifest.degree_checksums

    expected = appended("held")
    small_limits()
    monkeypatch.setattr(StreamedLabels, "values", None)
    assert appended("streamed") == expected
    assert expected[0][0].size == 602 - 2 * forgets


def test_streamed_labels_serve_a_fit_its_predictions_and_its_lists(
    small_limits, client, tmp_path, monkeypatch
):
    source = write_files(tmp_path / "in", SPELLINGS["text"])
    cells = pd.DataFrame({"user": [" u4", "ü599", "new", "u4", "u0"], "item": [1, 2, 3, 4, 5]})

    def results(name):
        data = pmf.ingest(source, tmp_path / f"{name}-data", client=client)
        run = pmf.fit(data, tmp_path / name, model="bpmf", rank=2, sweeps=4, client=client)
        return run.predict(cells), run.recommend(2)

    expected = results("held")
    small_limits()
    for name, value in {"BATCH_CELLS": 2, "_BATCH_ROWS": 300, "CHUNK_ROWS": 100}.items():
        monkeypatch.setattr(f"pmf_dask.results.predict.{name}", value)  # two batches a window
    for found, wanted in zip(results("streamed"), expected, strict=True):
        pd.testing.assert_frame_equal(found, wanted)
    streamed = DatasetReader.open(tmp_path / "streamed-data").labels(0)
    assert isinstance(streamed, StreamedLabels)
    asked = pa.array([None, "u2", "u2 ", "u1"])
    assert streamed.positions(asked).tolist() == Labels(streamed.values()).positions(asked).tolist()


def test_held_out_cells_of_a_long_mode_go_by_its_rows(client, tmp_path, monkeypatch):
    source = write_files(tmp_path / "in", SPELLINGS["numbers"])

    def cells(name):
        data = DatasetReader.open(pmf.ingest(source, tmp_path / name, holdout=0.2, client=client))
        return [data.heldout(n).index for n in range(len(data.manifest.heldout_checksums))]

    (whole,) = cells("whole")
    for module in ("stages", "partitioning"):
        monkeypatch.setattr(f"pmf_dask.ingestion.{module}.TASK_ENTRIES", 500)
        monkeypatch.setattr(f"pmf_dask.ingestion.{module}.CHUNK_ROWS", 16)
    parts = cells("parts")
    assert len(parts) > 5
    np.testing.assert_array_equal(np.vstack(parts), whole)


RECIPES = {
    "plain": {"holdout": 0.2},
    "rare rows and repeats": {"min_entries": ["user=25"], "duplicates": "mean"},
}


@pytest.fixture
def scanned(monkeypatch):
    """How often each scanned batch was written."""
    counts, put = Counter(), Store.put

    def counted(store, key, *parts):
        counts.update([(store / key).url] * key.startswith("scanned/"))
        put(store, key, *parts)

    monkeypatch.setattr(Store, "put", counted)
    return counts


@pytest.fixture
def dying(client, tmp_path, monkeypatch):
    """Ingests, and dies before its stage `at`. Returns the names of the stages."""
    source, submit = write_files(tmp_path / "in", SPELLINGS["text"], 2), journal.Journal.submit

    def ingest(out, options, at=None):
        names = []

        def submit_or_die(own, function, items, **params):
            names.append(function.__name__)
            if len(names) == at:
                raise Interrupted
            return submit(own, function, items, **params)

        with monkeypatch.context() as patch:
            patch.setattr(journal.Journal, "submit", submit_or_die)
            pmf.ingest(source, tmp_path / out, client=client, **options)
        return names

    return ingest


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_ingest_resumes_after_every_stage_and_repeats_none(recipe, dying, scanned, tmp_path):
    steps = len(dying("straight", RECIPES[recipe]))
    for at in range(2, steps + 1):
        with pytest.raises(Interrupted):
            dying("resumed", RECIPES[recipe], at)
    dying("resumed", RECIPES[recipe])
    assert bits(tmp_path / "resumed") == bits(tmp_path / "straight")
    assert set(scanned.values()) == {1}


@pytest.mark.parametrize("damaged", ["work/*/placed/*", "modes/0/labels/c/0"])
def test_an_ingest_starts_over_if_what_it_kept_is_damaged(damaged, dying, tmp_path, caplog):
    steps = len(dying("straight", {}))
    with pytest.raises(Interrupted):
        dying("resumed", {}, steps - 2)
    flip_a_bit(next((tmp_path / "resumed").glob(damaged)))
    with caplog.at_level(logging.WARNING):
        dying("resumed", {})
    assert "Starting over" in caplog.text
    assert bits(tmp_path / "resumed") == bits(tmp_path / "straight")


def test_an_ingest_of_views_resumes(scanned, client, tmp_path, monkeypatch):
    views = {name: write_files(tmp_path / name, SPELLINGS["text"], 1) for name in "ab"}
    pmf.ingest(None, tmp_path / "straight", view=views, client=client)
    check = stages.Attempt.check

    def die_in_the_second(attempt, manifest):
        if attempt.out.url.endswith("1") and not attempt.resumes:
            raise Interrupted
        check(attempt, manifest)

    monkeypatch.setattr(stages.Attempt, "check", die_in_the_second)
    with pytest.raises(Interrupted):
        pmf.ingest(None, tmp_path / "resumed", view=views, client=client)
    pmf.ingest(None, tmp_path / "resumed", view=views, client=client)
    assert list(scanned.values()) == [1] * 4
    assert bits(tmp_path / "resumed") == bits(tmp_path / "straight")
