import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from pmf_dask.errors import InputError
from pmf_dask.ingestion import stages
from pmf_dask.storage.dataset import Dataset, Role
from tests.ingestion.stored import as_entries, entries, labels_of


@pytest.fixture
def sales():
    counts = np.random.default_rng(0).poisson(0.6, (5, 8, 6))
    days, shops, items = np.nonzero(counts)
    columns = {"day": [f"d{day}" for day in days], "shop": shops, "item": items}
    return pd.DataFrame(columns | {"count": counts[counts > 0]})


def totals(sales):
    return sales.groupby(["shop", "item"], as_index=False)["count"].sum()


def replicates_of(data):
    """Each replicate's sorted (labels, value) pairs, in an order that ignores its number."""
    labels, found = labels_of(data), [[] for _ in range(data.manifest.replicates)]
    for part in range(len(data.manifest.replicate_checksums)):
        own = data.replicate_entries(part)
        for cell, replicate, value in zip(own.index, own.replicate, own.value, strict=True):
            found[replicate].append((tuple(labels[m][at] for m, at in enumerate(cell)), value))
    return sorted(map(sorted, found))


def days_of(sales):
    return [day.drop(columns="day") for _, day in sales.groupby("day")]


def test_the_sum_is_stored_and_each_replicate_is_kept_in_parts(load, sales, monkeypatch):
    monkeypatch.setattr(stages, "TASK_ENTRIES", 40)
    data = load(sales, replicates="day")
    assert entries(data) == as_entries(totals(sales))
    assert Dataset(data.store.url).summary()["replicates"] == 5
    assert len(data.manifest.replicate_checksums) == 4
    assert replicates_of(data) == sorted(sorted(as_entries(day).items()) for day in days_of(sales))


def test_a_column_and_files_in_any_order_give_the_same_data_set(load, sales, write):
    files = [
        write(day.to_csv(index=False), f"days/{n}.csv") for n, day in enumerate(days_of(sales))
    ]
    column, backwards = load(sales, replicates=1), load(files[::-1], replicates="files")
    assert column.manifest.fingerprint == backwards.manifest.fingerprint
    assert column.manifest.digest() == backwards.manifest.digest()
    assert column.manifest.replicate_checksums == backwards.manifest.replicate_checksums

    empty = write("shop,item,count\n", "days/closed.csv")
    longer, plain = load(empty.parent, replicates="files"), load(totals(sales))
    assert (longer.manifest.replicates, plain.manifest.replicates) == (6, 1)
    assert entries(longer) == entries(plain)
    assert len({data.manifest.fingerprint for data in (column, longer, plain)}) == 3
    assert len({data.manifest.digest() for data in (column, longer, plain)}) == 3


def test_one_replicate_is_a_plain_data_set(load, sales):
    one, plain = load(totals(sales), replicates="files"), load(totals(sales))
    assert one.manifest.fingerprint == plain.manifest.fingerprint
    assert one.manifest.digest() == plain.manifest.digest()


def test_a_declared_shape_keeps_its_empty_replicates(load):
    stack = scipy.sparse.coo_array(([2.0, 3.0], ([0, 2], [1, 1], [0, 0])), shape=(4, 2, 3))
    data = load(stack, replicates=1)
    assert (data.shape, data.manifest.replicates, entries(data)) == ((2, 3), 4, {(1, 0): 5})


def test_a_cell_is_held_out_of_every_replicate(load, sales):
    data, plain = load(sales, replicates="day", holdout=0.3), load(totals(sales), holdout=0.3)
    assert entries(data, Role.HELD_OUT) == entries(plain, Role.HELD_OUT) != {}
    assert {cell for own in replicates_of(data) for cell, _ in own} == set(entries(plain))


def test_a_test_source_is_summed_too(load, sales):
    is_test = (sales["shop"] + sales["item"]) % 4 == 0
    data = load(days_of(sales[~is_test]), test=days_of(sales[is_test]), replicates="files")
    assert entries(data, Role.HELD_OUT) == as_entries(totals(sales[is_test]))
    with pytest.raises(InputError, match="one file for each replicate"):
        load(days_of(sales[~is_test]), test=totals(sales[is_test]), replicates="files")
    with pytest.raises(InputError, match="a replicate that the source lacks"):
        load(sales[~is_test], test=sales[is_test].assign(day="later")[:1], replicates="day")


def test_repeats_inside_a_replicate_follow_the_rule(load, write):
    path = write("day,user,item,count\n1,a,x,1\n2,a,x,2\n2,a,x,6\n2,b,y,\n")
    with pytest.raises(InputError, match=r"line 3 and .* line 4 hold the same cell"):
        load(path, replicates="day")
    data = load(path, replicates="day", duplicates="mean")
    assert (entries(data), entries(data, Role.MISSING)) == ({("a", "x"): 5}, {("b", "y"): 0})
    events = load(write("day,user,item\n1,a,x\n2,a,x\n2,a,x\n"), modes="2,3", replicates="day")
    assert replicates_of(events) == [[(("a", "x"), 1)], [(("a", "x"), 2)]]


@pytest.mark.parametrize(
    ("lines", "column", "message"),
    [
        ("1,a,x,1\n2,a,x,\n", "day", "line 2 and .* line 3 hold a cell whose value is missing in"),
        ("1,a,x,1\n,a,x,2\n", "day", "line 3: the replicate label is missing"),
        ("1,a,x,1\n", "week", "no column 'week'.* give --replicates files"),
    ],
)
def test_bad_replicates_are_refused(load, write, lines, column, message):
    with pytest.raises(InputError, match=message):
        load(write("day,user,item,count\n" + lines), replicates=column)
