import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
from obstore.store import LocalStore

from pmf_dask.errors import InputError
from pmf_dask.ingestion.cells import read_cells
from pmf_dask.ingestion.readers import lines
from pmf_dask.storage import store
from tests.ingestion.stored import as_entries, entries, labels_of, modes_named

PLAIN = "user,item,rating\n1,é,4.5\n2,b,1\n"
SAVED = {
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "colons": PLAIN.replace(",", "::"),
    "aligned": " user  item rating \n 1     é    4.5\n 2\tb 1",
    "padded": PLAIN.replace(",", " , "),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "utf-16": PLAIN.encode("utf-16"),
    "titled": "# exported\nRatings,,\n\n" + PLAIN + ",,\n \n",
    "no header": PLAIN.split("\n", 1)[1],
    "from R": '"","user","item","rating"\n"1",1,"é",4.5\n"2",2,"b",1\n',
    "review": 'user,item,rating,review\n1,é,4.5,"so\n3,c,""good"""\n2,b,1,a 12" disc\n',
    "gzip": gzip.compress(PLAIN.encode()),
    "bzip2": bz2.compress(PLAIN.encode()),
    "xz": lzma.compress(PLAIN.encode()),
    "zstd": pa.compress(PLAIN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("way", SAVED)
def test_ordinary_ways_of_saving_a_table(load, write, way):
    assert entries(load(write(SAVED[way]))) == {(1, "é"): 4.5, (2, "b"): 1}


@pytest.mark.parametrize("size", [1, 7, 8, 9, 30])
@pytest.mark.parametrize("label", ["b", '"b\n"'])
def test_no_line_is_lost_or_repeated_between_blocks(write, monkeypatch, size, label):
    monkeypatch.setattr(lines, "BLOCK_BYTES", size)
    path = write("\ufeffa,b\n" + "".join(f"{n},{label}\n" for n in range(95, 110)))
    table = pa.concat_tables(read_cells(path, modes_named("a", "b")))
    assert table["a"].to_pylist() == [str(n) for n in range(95, 110)]


def test_columns_are_found_by_name_and_by_position(load, write):
    path = write("id,Draw,Item,Score,when\n1,a,b,2,9\n")
    manifest = load(path, modes=["item", 2], rename="draw=ticket").manifest
    assert [mode.name for mode in manifest.modes] == ["Item", "ticket"]
    assert manifest.value_name == "Score"
    assert manifest.notes == ["Ignored 'id', 'when'."]


def test_the_header_flag_settles_a_doubt(load, write):
    path = write("0,1,2\n5,6,7\n")
    assert entries(load(path, header=True)) == {(5, 6): 7}
    assert entries(load(path, header=False)) == {(0, 1): 2, (5, 6): 7}


def test_partition_folders_are_columns(load, ratings, tmp_path):
    ratings = ratings[ratings["user"] < 9]
    ratings.to_parquet(tmp_path / "parts", partition_cols=["user"], index=False)
    (tmp_path / "parts" / "_SUCCESS").touch()
    assert entries(load(tmp_path / "parts", modes="user,item")) == as_entries(ratings)


def test_sources_in_a_bucket(load, ratings, write, tmp_path, monkeypatch):
    def folder_as_bucket(url):
        return LocalStore(tmp_path / url.removeprefix("s3://"))

    write(ratings[:50].to_parquet(), "bucket/in/a.parquet")
    write(gzip.compress(ratings[50:].to_csv(index=False).encode()), "bucket/in/b.csv.gz")
    write("not this", "bucket/in/notes.md")
    monkeypatch.setattr(store, "_bucket", folder_as_bucket)
    data = load("s3://bucket/in/[ab].*")
    assert data.manifest.fingerprint == load(ratings).manifest.fingerprint


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("symmetry", "sign"), [("general", 0), ("symmetric", 1), ("skew-symmetric", -1)]
)
def test_matrix_market_agrees_with_scipy(load, tmp_path, dense, symmetry, sign):
    matrix = np.zeros((4, 4 if sign else 5))
    matrix[:3, :3] = np.arange(9).reshape(3, 3) ** 2 / 10
    matrix = matrix + sign * matrix.T if sign else matrix
    path = tmp_path / "matrix.mtx"
    scipy.io.mmwrite(path, matrix if dense else scipy.sparse.coo_array(matrix), symmetry=symmetry)
    data = load(path)
    found = np.zeros(data.shape)
    for (row, col), value in entries(data).items():
        found[row - 1, col - 1] = value
    np.testing.assert_array_equal(found, matrix)


def test_frostt_labels_are_the_indices_as_written(load, write):
    data = load(write("# note\n1 0 3  2.5\n# another\n2 1 1 0\n", "tensor.tns"))
    assert entries(data) == {(1, 0, 3): 2.5, (2, 1, 1): 0}
    assert labels_of(data) == [[1, 2], [0, 1], [1, 2, 3]]
    assert [mode.name for mode in data.manifest.modes] == ["row", "col", "mode3"]


def test_a_sparse_array_keeps_its_shape_and_its_stored_zeros(load):
    data = load(scipy.sparse.csr_matrix(([0, 3], ([1, 2], [0, 1])), shape=(4, 3)))
    assert data.shape == (4, 3)
    assert entries(data) == {(1, 0): 0, (2, 1): 3}


def test_cells_come_by_name_by_position_or_as_picked(write):
    def cells(source, columns=None):
        return pa.concat_tables(
            read_cells(source, modes_named("user", "item"), columns)
        ).to_pydict()

    expected = {"user": ["007", "007"], "item": ["x", "x"]}
    assert cells(write("ITEM,note,User\nx,,007\nx,,007\n")) == expected
    assert cells(write("007\tx\t5\n007\tx\t4\n")) == expected
    assert cells(write("what,who\nx,007\nx,007\n"), ["who", "what"]) == expected
    assert cells(pd.DataFrame(expected).iloc[:, ::-1]) == expected
    assert cells(write("ann,x\n")) == {"user": ["ann"], "item": ["x"]}
    assert cells(write("user,item\n")) == {"user": [], "item": []}
    with pytest.raises(InputError, match="the modes are user, item"):
        cells(write("user,film\n1,2\n"))
    with pytest.raises(InputError, match="line 3: the item label is missing"):
        cells(write("user,item\n1,2\n1,\n"))


@pytest.mark.parametrize(
    ("path", "options", "shape", "count"),
    [
        ("ml-100k/u.data", {"modes": "1,2", "value": 3}, (943, 1682), 100_000),
        ("ml-1m/*.parquet", {}, (6040, 3706), 1_000_209),
        ("lastfm-2k/user_artists.dat", {}, (1892, 17_632), 92_834),
        ("kinships", {"modes": "1,2,3"}, (104, 25, 104), 10_686),
        ("ccle", {"modes": "1,compound", "value": "ActArea"}, (504, 24), 11_670),
        ("chembl-ic50/*.mm", {}, (15_073, 346), 59_280),
        ("formats/mtx/karate.mtx", {}, (34, 34), 156),
        ("formats/mtx/windows*", {}, (5, 5), 8),
        ("nyc-taxi/nyc-taxi.tns.gz", {}, (30, 30, 1464), 974_456),
    ],
)
def test_real_data_has_its_published_size(load, real_data, path, options, shape, count):
    data = load(real_data / path, **options)
    assert (data.shape, data.manifest.training_entries) == (shape, count)
