import numpy as np
import pytest

from pmf_dask.engine.partition import Grid, Partition
from pmf_dask.ingestion.partitioning import cut_rows
from pmf_dask.storage.dataset import BlockInfo


@pytest.mark.parametrize("shares", [(1, 1, 1), (18, 1, 1), (1, 1, 98)])
def test_two_workers_share_the_work_of_a_mode_with_three_rows(shares):
    degrees = 10**7 * np.array(shares) // sum(shares)
    blocks = [
        BlockInfo(
            **vars(span),
            entries=degrees[span.start : span.stop].sum() // span.pieces,
            masked=0,
            checksums={},
        )
        for span in cut_rows(degrees)
    ]
    partition = Partition(Grid([blocks]), (1, 1))
    for worker in (0, 1):
        entries = sum(blocks[number].entries for number in partition.tiles(0, worker))
        assert entries / 10**7 == pytest.approx(0.5, abs=0.02)
