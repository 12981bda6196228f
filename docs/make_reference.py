"""Writes reference.md from the commands, the settings and the presets: `make reference`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from pmf_dask.cli import app
from pmf_dask.models.presets import ALIASES, PRESETS
from pmf_dask.models.request import Preset, Settings

PAGE = Path(__file__).with_name("reference.md")
MODELS = {name: preset for name, preset in PRESETS.items() if name not in ALIASES}
COMMANDS: dict[str, Any] = typer.main.get_command(app).commands
SHARED_PANELS = ("Ingest options", "Fit options", "Cluster options")

TEMPLATE = """\
# Reference

`make reference` writes this page from the code. `pmf-dask COMMAND --help` adds each command's
thresholds, limits and summary keys.

## Commands

{commands}

{options}

## Presets

In brackets are its methods, and what absent cells may mean. The first are the defaults, unless the
data set says otherwise. § is a section of [the survey](mathematics.md#sources).

{presets}

Only for matrices: {matrices}.

Take weights: {weighted}.

Other names: {aliases}.

## Settings

Give each as `--set KEY=VALUE`, or in Python as `set={{"KEY": value}}`.

{settings}
"""


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def options_of(command: Any) -> list[Any]:
    """Apart from `--out`, which the usage shows."""
    options = (own for own in command.params if own.param_type_name == "option")
    return [own for own in options if own.opts != ["--out"]]


def option_line(option: Any) -> str:
    flag = " ".join(filter(None, ["/".join(option.opts + option.secondary_opts), option.metavar]))
    default = f" Default: {option.default}." if option.default else ""
    return f"- `{flag}`: {option.help}{default}"


def group_of(option: Any) -> str | None:
    """The heading under which an option stands once, if it is not one command's own."""
    same = [own for c in COMMANDS.values() for own in options_of(c) if own.help == option.help]
    panel = same[0].rich_help_panel
    if panel in SHARED_PANELS:
        return str(panel)
    return "Shared options" if len(same) > 1 else None


def command_lines(name: str, command: Any) -> str:
    usage = [
        own.name.upper() if own.param_type_name == "argument" else own.opts[0]
        for own in command.params
        if own.required
    ]
    lines = [f"- **`{' '.join([name, *usage])}`**: {command.help.splitlines()[0]}"]
    own = [option_line(option) for option in options_of(command) if not group_of(option)]
    return "\n  ".join(lines + own)


def option_groups() -> str:
    groups: dict[str, list[tuple[str, str]]] = {}
    for name, command in COMMANDS.items():
        for option in options_of(command):
            if group := group_of(option):
                groups.setdefault(group, []).append((name, option_line(option)))
    sections = []
    for group, pairs in groups.items():
        takers, lines = (dict.fromkeys(column) for column in zip(*pairs, strict=True))
        scope = [f"For {code(takers)}, where they apply."] * (group in SHARED_PANELS)
        sections.append("\n\n".join([f"## {group}", *scope, "\n".join(lines)]))
    return "\n\n".join(sections)


def preset_line(name: str, preset: Preset) -> str:
    source = preset.citation.removeprefix("Shi et al. 2017, ")
    ways = f"{', '.join(preset.methods)}; {'/'.join(preset.absents)}"
    return f"- `{name}` ({ways}): {preset.description} ({source})"


def takers_of(key: str) -> str:
    """By method, if every preset takes the setting with those methods."""
    fits = {(n, m): key in p.setting_names(m) for n, p in MODELS.items() for m in p.methods}
    takers = dict.fromkeys(name for (name, _), takes in fits.items() if takes)
    methods = dict.fromkeys(method for (_, method), takes in fits.items() if takes)
    if all(takes for (_, method), takes in fits.items() if method in methods):
        return f"By {', '.join(methods)}."
    others = [name for name in MODELS if name not in takers]
    return f"For {code(takers)}." if len(takers) <= len(others) else f"Not for {code(others)}."


def setting_line(key: str) -> str:
    field = Settings.model_fields[key]
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if key == "likelihood":
        offered: dict[str, list[str]] = {}
        for name, preset in MODELS.items():
            if preset.likelihoods:
                each = (f"`{n}` ({', '.join(p.methods)})" for n, p in preset.likelihoods.items())
                offered.setdefault(", ".join(each), []).append(name)
        takers = " ".join(f"For {code(names)}: {own}." for own, names in offered.items())
    else:
        takers = takers_of(key)
    name = f"{key}={'|'.join(choices)}" if choices else key
    default = "" if field.default is None else f" Default: {str(field.default).lower()}."
    return f"- `{name}`: {field.description}{default} {takers}"


def reference() -> str:
    return TEMPLATE.format(
        commands="\n".join(command_lines(*each) for each in COMMANDS.items()),
        options=option_groups(),
        presets="\n".join(preset_line(*each) for each in MODELS.items()),
        matrices=code(name for name, preset in MODELS.items() if preset.max_order == 2),
        weighted=code(name for name, preset in MODELS.items() if preset.weighs),
        aliases=", ".join(f"`{alias}` for `{name}`" for alias, name in ALIASES.items()),
        settings="\n".join(map(setting_line, sorted(Settings.model_fields))),
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
