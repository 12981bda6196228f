"""Summaries on stdout: for people, or as one line of JSON."""

from __future__ import annotations

import json
import textwrap
from typing import Any


def show(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary, allow_nan=False), flush=True)
        return
    lines = _run_lines(summary) if "run" in summary and "verdict" in summary else _lines(summary)
    width = max(len(name) for name, _ in lines) + 2
    for name, text in lines:
        # Labels and paths are the user's text, and must not act on the terminal.
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        wrapped = textwrap.wrap(text, 100 - width, break_long_words=False, break_on_hyphens=False)
        print(f"{name:<{width}}" + f"\n{'':<{width}}".join(wrapped))


def _lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    lines = []
    for key, value in summary.items():
        if key == "notes":
            lines += [("note", note) for note in value]
        elif key == "models":
            lines += [(m["name"], f"{m['description']} ({_text(m['methods'])})") for m in value]
        else:
            lines.append((key.replace("_", " "), _text(value, " x " if key == "shape" else ", ")))
    return lines


def _text(value: Any, separator: str = ", ") -> str:
    if isinstance(value, list):
        return separator.join(map(_text, value))
    if isinstance(value, dict):
        return separator.join(f"{key}={_text(own)}" for key, own in value.items())
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _run_lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    sizes = zip(summary["shape"], summary["modes"], strict=True)
    shape = " x ".join(f"{size} {name}" for size, name in sizes)
    sweeps = "{chains} chain(s) of {sweeps}, {seconds_per_sweep:.3g} s each".format_map(summary)
    if summary["resumed_from"]:
        sweeps += f", resumed from sweep {summary['resumed_from']}"
    if summary.get("init"):
        sweeps += f", started from {summary['init']['run']}"
    heldout = "nothing; use --holdout or --test to score a fit"
    if summary["heldout"]:
        heldout = (
            "RMSE {rmse:.4g}, log predictive {log_predictive:.4g}, 90% intervals cover "
            "{coverage_90:.1%} of {cells} cells"
        ).format_map(summary["heldout"])
    return [
        ("run", summary["run"]),
        ("data", f"{shape}; absent cells are {summary['absent']}"),
        ("model", "{model} by {method}, rank {rank} ({effective_rank} in use)".format_map(summary)),
        ("settings", _text({"seed": summary["seed"]} | summary["settings"])),
        ("sweeps", sweeps),
        ("held out", heldout),
        ("verdict", summary["verdict"]),
        *(("", reason) for reason in summary["reasons"]),
    ]
