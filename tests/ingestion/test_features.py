import pandas as pd
import pytest
import scipy.sparse

from pmf_dask.errors import InputError
from pmf_dask.ingestion.features import read_features

FILMS = pd.DataFrame({"id": [7, 3], "length": [1.5, 2], "genre": ["war|noir", "war"]})


def test_numbers_are_kept_and_text_is_one_hot(write):
    saved = [FILMS.to_csv(), FILMS.to_csv(index=False, sep=";", decimal=","), FILMS.to_parquet()]
    for source in (FILMS, *(write(own, f"{n}.dat") for n, own in enumerate(saved))):
        labels, names, values = read_features(source)
        assert (labels.to_pylist(), names) == ([7, 3], ["length", "genre=noir", "genre=war"])
        assert values.tolist() == [[1.5, 1, 1], [2, 0, 1]]


def test_columns_of_names_and_of_codes_are_left_out(write):
    _, names, values = read_features(write("".join(f"{n}|Film {n}|1|{n:05}\n" for n in range(30))))
    assert (names, values.shape) == (["column 3"], (30, 1))


def test_a_sparse_matrix_has_zeros():
    labels, _, values = read_features(scipy.sparse.coo_array([[0, 0], [0, 4], [0, 0]]))
    assert (labels.to_pylist(), values.tolist()) == ([0, 1, 2], [[0, 0], [0, 4], [0, 0]])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("a,3", "line 2 and .*line 4 both describe 'a'"),
        ("c,", "line 4: the feature 'age' is missing"),
        ("c,3o", "line 4: the feature '3o' is not a number"),
        (",3", "line 4: the row's label is missing"),
    ],
)
def test_bad_features_are_refused(write, last, message):
    with pytest.raises(InputError, match=message):
        read_features(write(f"user,age\na,1\nb,2\n{last}\n"))
