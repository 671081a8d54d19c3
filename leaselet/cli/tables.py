"""Prints records as plain columns, or as JSON."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from lease_core.names import printable
from lease_core.quantities import format_number, format_size

_COLOURS = {
    "alive": "green",
    "running": "green",
    "cordoned": "yellow",
    "draining": "yellow",
    "drained": "yellow",
    "revoking": "yellow",
    "queued": "cyan",
    "lost": "red",
    "failed": "red",
    "halted": "red",
    "ready": "green",
}


def print_json(records: Iterable[Any]) -> None:
    click.echo(json.dumps([dataclasses.asdict(record) for record in records], indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """One line a row, however long, so that `grep` and `awk` work. A column that no row fills is left out."""
    kept = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    lines = [[printable(line[column]) or "-" for column in kept] for line in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = [
            click.style(cell, bold=not number, fg=_COLOURS.get(cell) if heading == "STATE" else None)
            + " " * (width - len(cell))
            for heading, cell, width in zip(lines[0], line, widths, strict=True)
        ]
        click.echo("  ".join(cells).rstrip())


def format_amount(name: str, amount: float) -> str:
    return format_size(amount).replace(" ", "") if name == "memory" else format_number(amount)


def format_amounts(amounts: Mapping[str, float]) -> str:
    return ",".join(f"{name}={format_amount(name, amount)}" for name, amount in amounts.items())


def format_use(name: str, total: Mapping[str, float], free: Mapping[str, float]) -> str:
    if not total.get(name):
        return ""
    return f"{format_amount(name, total[name] - free[name])}/{format_amount(name, total[name])}"
