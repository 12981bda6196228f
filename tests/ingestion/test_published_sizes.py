"""Public data sets ingest to the shapes and counts that their publishers state."""

import pytest

WIDE, GRAPH = {"layout": "wide"}, {"value": "none", "same_labels": "1,3"}
QUICK = [
    ("ml-100k/u.data", {"modes": "1,2", "value": 3}, (943, 1682), 100_000),
    ("lastfm-2k/user_artists.dat", {}, (1892, 17_632), 92_834),
    ("umls", GRAPH, (135, 46, 135), 6529),
    ("ccle", {"modes": "1,compound", "value": "ActArea"}, (504, 24), 11_670),
    ("formats/mtx/windows*", {}, (5, 5), 8),
    ("10x-small/*.h5", {}, (507, 1107), 23_866),
    ("metabolite/metaboliteData.csv", WIDE, (154, 52), 154 * 52 - 419),
]
OTHERS = [
    ("ml-1m/*.parquet", {}, (6040, 3706), 1_000_209),
    ("ml-1m/ratings.csv.gz", {}, (6040, 3706), 1_000_209),
    ("ml-latest-small/ratings.csv", {}, (610, 9724), 100_836),
    ("jester", {}, (73_421, 100), 4_136_360),
    ("lastfm-2k/user_friends.dat", {"value": "none"}, (1892, 1892), 25_434),
    ("lastfm-2k/user_tag*", {"modes": "1,2,3"}, (1892, 12_523, 9749), 186_479),
    ("newsgroups/counts.mtx.gz", {}, (18_774, 55_911), 2_429_942),
    ("pbmc-facs", {"repeated_labels": "number"}, (16_791, 3774), 2_702_861),
    ("10x-small/v1", {}, (343, 12), 12),
    ("10x-small/v3", {}, (507, 1107), 23_866),
    ("icews14/[tv]*", GRAPH, (7128, 230, 7128, 365), 90_730),
    ("nyc-taxi", {}, (30, 30, 1464), 974_456),
    ("kinships", {"modes": "1,2,3"}, (104, 25, 104), 10_686),
    ("nations", GRAPH, (14, 55, 14), 1992),
    ("amino", {}, (5, 201, 61), 5 * 201 * 61),
    ("kinetic", {}, (64, 12, 10, 60), 64 * 12 * 10 * 60 - 1754),
    ("il2", {}, (13, 4, 12, 8), 13 * 4 * 12 * 8 - 192),
    ("chembl-ic50", {}, (15_073, 346), 59_280),
    ("gdsc/ic50.txt.gz", WIDE, (707, 139), 79_262),
    ("oil-flow/DataTrn.txt", WIDE, (1000, 12), 12_000),
    ("escalator", {}, (198, 130, 160), 198 * 130 * 160),
    ("brca-methylation", WIDE, (574, 348), 574 * 348),
    ("prostate-methylation", WIDE, (5067, 8), 5067 * 8),
    ("trumpet/power.npy", {}, (513, 461), 513 * 461),
    ("formats/mtx/karate.mtx", {}, (34, 34), 156),
    ("formats/tns/med4.tns.gz", {}, (60_114, 83_826, 23_034, 1132), 100_000),
]


@pytest.mark.parametrize(
    ("path", "options", "shape", "count"),
    QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS],
)
def test_real_data_has_its_published_size(load, real_data, path, options, shape, count):
    data = load(real_data / path, **options)
    assert (data.shape, data.manifest.training_entries) == (shape, count)
