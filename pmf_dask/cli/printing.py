"""Summaries on stdout: for people, or as one line of JSON."""

from __future__ import annotations

import json
import textwrap
from typing import Any

from pmf_dask.results.describe import as_text, gate_lines, run_lines

_COLUMNS = ("rows", "blocks", "exchange", "scratch", "process", "total", "usable", "streamed")


def show(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary, allow_nan=False), flush=True)
        return
    lines = run_lines(summary) if "run" in summary and "verdict" in summary else _lines(summary)
    width = max(len(name) for name, _ in lines) + 2
    for name, text in lines:
        wrapped = textwrap.wrap(
            printable(text), 100 - width, break_long_words=False, break_on_hyphens=False
        )
        print(f"{name:<{width}}" + f"\n{'':<{width}}".join(wrapped))


def show_ranks(summary: dict[str, Any]) -> None:
    top = max(line["score"] for line in summary["scores"])
    lines = {"criterion": "{criterion}, on fits of {model} by {method}".format_map(summary)}
    for line in summary["scores"]:
        gap = "the top" if line["score"] == top else f"{top - line['score']:.4g} below the top"
        if line["standard_error"]:
            gap += f", standard error {line['standard_error']:.2g}"
        lines[f"rank {line['rank']}"] = (
            f"{line['score']:.8g} ({gap}); {line['effective_rank']} in use, {line['verdict']}"
        )
    show(lines | {key: summary[key] for key in ("best_rank", "best_run", "notes")}, as_json=False)


def show_memory_plan(summary: dict[str, Any]) -> None:
    from pmf_dask.engine.memory import size

    lines = [["worker", *_COLUMNS, "received/sweep"]] + [
        [worker["worker"], *(size(worker[key]) for key in (*_COLUMNS, "received_per_sweep"))]
        for worker in summary["workers"]
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    print(f"Checkpoints and draws take up to {size(summary['storage'])} at --out.")
    print(
        f"A sweep takes about {summary['seconds_per_sweep']:.3g} s, with --bands "
        f"{summary['bands']} and {summary['groups']} group(s) of workers."
    )
    if suggested := summary["suggested"]:
        advice = "Suggested: --workers {workers} --bands {bands}, for {seconds_per_sweep:.3g} s."
        print(advice.format_map(suggested))


def printable(text: str) -> str:
    """Labels, names and paths are the user's text, and must not act on the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    lines = []
    for key, value in summary.items():
        if key == "notes":
            lines += [("note", note) for note in value]
        elif key == "gates":
            lines += gate_lines(value)
        elif key == "views":
            for name, own in value.items():
                keys = ("modes", "shape", "entries", "format", "layout", "absent")
                lines.append(
                    ("view", f"{name}: " + as_text({k: own[k] for k in keys if own.get(k)}, "; "))
                )
                lines += [("", note) for note in own["notes"]]
        elif key == "models":
            lines += [
                (m["name"], f"{m['description']} ({as_text(m['methods'])}). {m['citation']}")
                for m in value
            ]
        else:
            lines.append((key.replace("_", " "), as_text(value, " x " if key == "shape" else ", ")))
    return lines
