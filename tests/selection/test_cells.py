import numpy as np
import pytest
import scipy.sparse

from pmf_dask.fitting.selection.waic import modelled_cells, row_groups
from pmf_dask.ingestion.options import IngestOptions
from pmf_dask.ingestion.pipeline import ingest
from pmf_dask.storage.dataset import DatasetReader, Role
from pmf_dask.storage.store import Store
from tests.ingestion.stored import stored_cells


@pytest.fixture
def load(client, tmp_path):
    def load(array, block_work):
        options = IngestOptions(holdout=0.2)
        ingest(array, Store.at(tmp_path), options, client, block_work=block_work)
        return DatasetReader.open(tmp_path)

    return load


def listed(data, absent):
    return [
        (tuple(cell), value, cells.weight)
        for group in row_groups(data)
        for cells in modelled_cells(data, group, absent)
        for cell, value in zip(cells.positions.tolist(), cells.value, strict=True)
    ]


def test_a_small_array_has_each_modelled_cell_once_even_in_a_split_row(load):
    counts = np.random.default_rng(0).poisson([[2.0]] + [[0.05]] * 3, (4, 90))
    data = load(scipy.sparse.coo_array(counts), block_work=90)
    assert data.manifest.blocks[0][0].pieces > 1
    masked = {cell for cell, (_, role) in stored_cells(data).items() if role != Role.TRAINING}
    modelled = [(cell, value, 1) for cell, value in np.ndenumerate(counts) if cell not in masked]
    assert sorted(listed(data, "zero")) == modelled
    assert sorted(listed(data, "missing")) == [line for line in modelled if line[1]]


def test_sampled_zeros_stand_for_all_those_of_a_huge_tensor(load):
    index = np.random.default_rng(0).integers(0, 100_000, (4, 10))
    data = load(scipy.sparse.coo_array((np.ones(10), tuple(index)), shape=(100_000,) * 4), 10**7)
    cells, values, weights = zip(*listed(data, "zero"), strict=True)
    assert sum(values) == data.manifest.training_entries
    assert sum(weights) == pytest.approx(1e20)
    assert np.mean(cells, axis=0) == pytest.approx(50_000, rel=0.03)
