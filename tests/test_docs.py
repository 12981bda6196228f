"""The manual agrees with the product."""

import re
from pathlib import Path

import pmf_dask as pmf
from pmf_dask.models.catalogue import ALIASES, PRESETS
from pmf_dask.models.request import Settings

ROOT = Path(__file__).parents[1]


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for page in ("usage.md", "runs.md"):
        (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
        exec(code, {})
    assert "noise_sd" in capsys.readouterr().out
    assert pmf.open_run("run.zarr").summary()["heldout"]["rmse"] < 0.05


def test_the_tables_of_presets_and_settings_match_the_catalogue():
    text = (ROOT / "docs/models.md").read_text()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    by_name = {row[0]: row for row in rows if row}
    for name, preset in PRESETS.items():
        row = by_name[ALIASES.get(name, name)]
        assert row[-2:] == [", ".join(preset.methods), ", ".join(preset.absents)]
    assert by_name.keys() >= Settings.model_fields.keys()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_public_names():
    verbs = {"fit", "ingest", "memory_plan", "open_run", "predict", "run", "select_rank", "verify"}
    verbs |= {"export", "fold_in", "publish", "recommend", "report"}
    assert set(pmf.__all__) == verbs | {"Dataset", "Run", "FitError", "GateError", "InputError"}
    assert all(callable(getattr(pmf, name)) for name in pmf.__all__)
