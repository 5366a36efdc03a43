"""`reprefix audit`: each miss's cause, place, cost and fix."""

import gc
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reprefix.errors import InvalidInputError

if TYPE_CHECKING:
    from reprefix.audit.report import Report


def _rate(ctx: click.Context, param: click.Parameter, typed: str | None) -> float | None:
    if typed is None:
        return None
    with suppress(ValueError):
        rate = float(typed.strip().removesuffix("%")) / (100 if "%" in typed else 1)
        if 0 <= rate <= 1:
            return rate
    raise click.BadParameter(f"{typed!r} is not a rate; write it like 0.8 or 80%")


@click.command("audit")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with a row for each request.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a self-contained page."
)
@click.option("--all", "everything", is_flag=True, help="Print every finding and template.")
@click.option("--fail-under", metavar="RATE", callback=_rate, help="Exit with 1 if the hit rate is lower.")
@click.option("--forecast", is_flag=True, help="Add what the log would have cost through `reprefix proxy`.")
@click.option("--tokenizer", metavar="MODEL", help="Match self-hosted traffic by this model's real tokens.")
@click.option(
    "--rules", type=click.Path(dir_okay=False, path_type=Path), help="A TOML file that amends the rules."
)
@click.option(
    "--provider", metavar="NAME", help="Apply this provider's rules, whatever the models are called."
)
def command(
    paths: tuple[str, ...],
    as_json: bool,
    html: Path | None,
    everything: bool,
    fail_under: float | None,
    forecast: bool,
    tokenizer: str | None,
    rules: Path | None,
    provider: str | None,
) -> None:
    """Explain the cache misses in logs: cause, place, cost and fix.

    A PATH is a file, a folder, or - for standard input. With none, this offers the logs of the coding agents
    on this machine. Nothing is sent anywhere.
    """
    click.get_current_context().with_resource(_without_collection())

    import msgspec

    from reprefix.audit import terminal
    from reprefix.audit.analysis import audit
    from reprefix.audit.calls import Options
    from reprefix.audit.progress import ProgressLine

    paths = paths or _default_paths()
    if html and any(html.resolve() == Path(path).resolve() for path in paths):
        raise InvalidInputError(f"--html would overwrite the log {html}")
    options = Options(
        rules, provider, _model_folder(tokenizer) if tokenizer else None, forecast, rows=as_json
    )
    progress = ProgressLine(sys.stderr)
    try:
        report = audit(paths, options, progress.begin)
    finally:
        progress.clear()
    if as_json:
        click.echo(msgspec.json.encode(report))
    elif report.summary.requests or report.summary.spent_usd:
        click.echo(terminal.render(report, *shutil.get_terminal_size((110, 36)), everything))
    _require_calls(report)
    if html:
        _write_page(report, html)
    if fail_under is not None:
        _require_rate(report, fail_under)


@contextmanager
def _without_collection() -> Iterator[None]:
    """An audit makes millions of objects and no cycles. Freezing spares a search of them all at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _default_paths() -> tuple[str, ...]:
    from reprefix.logs.reading import agent_folders

    if _is_piped():
        return ("-",)
    folders = tuple(map(str, agent_folders()))
    if not folders:
        raise click.UsageError("Name a log, or - for standard input. No coding agent keeps logs here.")
    click.echo(f"Found coding-agent logs in {', '.join(folders)}.", err=True)
    if sys.stdin.isatty():
        click.confirm("Audit them?", default=True, abort=True, err=True)
    return folders


def _model_folder(name: str) -> Path:
    from reprefix.templates.hub import model_folder

    return model_folder(name)


def _is_piped() -> bool:
    """Whether standard input is a file or a pipe that brings something."""
    with suppress(OSError, AttributeError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)) and bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr]
    return False


def _require_calls(report: "Report") -> None:
    from reprefix.audit import excerpts, wording

    if not (report.summary.requests or report.summary.spent_usd):
        raise InvalidInputError(
            "\n".join(["found no call to a model", *map(excerpts.visible, wording.notes(report))])
        )


def _write_page(report: "Report", path: Path) -> None:
    from reprefix.audit import page

    try:
        path.write_text(page.render(report), encoding="utf-8")
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from error
    click.echo(f"Wrote {path}", err=True)


def _require_rate(report: "Report", least: float) -> None:
    """A log without usage is held to the predicted rate."""
    summary = report.summary
    name, rate = (
        ("predicted hit rate", summary.predicted_hit_rate)
        if summary.hit_rate is None
        else ("hit rate", summary.hit_rate)
    )
    if rate is None:
        raise InvalidInputError(
            "--fail-under needs a hit rate, and this log has neither cache reads nor prompts"
        )
    if rate < least:
        raise click.ClickException(f"the {name} is {rate:.2%}, under {least:.2%}")
