"""`reprefix cache`."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from reprefix.engine.disk import folder
from reprefix.errors import InvalidInputError
from reprefix.sizes import format_bytes


@click.command()
@click.argument("root", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--clear", is_flag=True, help="Remove what is stored, named caches included.")
@click.option("--model", metavar="TEXT", help="Only the KV of models with this in their name, or this id.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(root: Path, clear: bool, model: str | None, as_json: bool) -> None:
    """Show or clear what `serve --cache-dir DIR` has stored. A server may be running on it."""
    try:
        models = {path: folder.entries(path) for path in folder.models(root) if _matches(path, model)}
        records = [] if model else folder.records(root)
        report = _report(models, records)
        if clear:
            _clear(root, models, records)
    except OSError as error:
        raise InvalidInputError(f"cannot use {error.filename}: {error.strerror}") from error
    click.echo(json.dumps(report, indent=2) if as_json else _text(report, root, clear))


def _matches(path: Path, wanted: str | None) -> bool:
    return not wanted or wanted == path.name or wanted.lower() in folder.about(path).lower()


def _report(models: dict[Path, list[folder.File]], records: list[folder.File]) -> dict[str, Any]:
    rows = [
        {
            "id": path.name,
            "model": folder.about(path),
            "pages": sum(file.name.endswith(folder.PAGE) for file in files),
            "leases": sum(file.name.endswith(folder.LEASE) for file in files),
            "bytes": sum(file.size for file in files),
            "last_used": _date(max(file.used_ns for file in files)),
        }
        for path, files in sorted(models.items())
        if files
    ]
    return {
        "bytes": sum(file.size for files in (*models.values(), records) for file in files),
        "named_caches": sum(file.name.endswith(".about") for file in records),
        "models": rows,
    }


def _clear(root: Path, models: dict[Path, list[folder.File]], records: list[folder.File]) -> None:
    for files in (*models.values(), records):
        for file in files:
            file.remove()
    for path in models:
        folder.remove_if_empty(path)
    (root / folder.KV / folder.DRAFT).unlink(missing_ok=True)


def _text(report: dict[str, Any], root: Path, cleared: bool) -> str:
    if not report["bytes"]:
        return f"Nothing found in {root}"
    lines = [f"{'Id':16}  {'Size':>10}  {'Pages':>7}  {'Leases':>6}  {'Last used':16}  Model"]
    for row in report["models"]:
        name = "".join(filter(str.isprintable, row["model"]))
        counts = f"{format_bytes(row['bytes']):>10}  {row['pages']:7,}  {row['leases']:6,}"
        lines.append(f"{row['id']}  {counts}  {row['last_used'][:16].replace('T', ' ')}  {name}")
    total = f"{format_bytes(report['bytes'])} in {root}; named caches: {report['named_caches']}"
    return "\n".join([*lines, f"Removed {total}" if cleared else total])


def _date(ns: int) -> str:
    return datetime.fromtimestamp(ns / 1e9).astimezone().isoformat(timespec="seconds")
