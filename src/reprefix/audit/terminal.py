"""The report as one screen of text. Logged text passes through `visible`, so a terminal obeys none of it."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from click import style

from reprefix.audit import wording
from reprefix.audit.excerpts import around_difference, shortened, visible
from reprefix.audit.report import Finding, Report, Spread, Template
from reprefix.audit.wording import compact
from reprefix.diagnosis.causes import format_duration

_PROBLEMS = 4  # the most bad lines that one screen names
_LAYOUTS = ((6, 6, 5), (5, 6, 5), (4, 6, 4), (3, 6, 4), (3, 5, 3), (2, 5, 3), (2, 3, 3), (1, 4, 3), (1, 3, 2))
"""Findings in full, findings in all, and templates. The first layout that fits the screen is taken."""

_INDENT, _LEAST_NAME = "   ", 16
_bold, _dim = partial(style, bold=True), partial(style, dim=True)


def render(report: Report, width: int, height: int, everything: bool = False) -> str:
    width = max(60, min(width, 120))
    if everything:
        return "\n".join(_whole(report, width))
    for layout in [(0, 0, 0)] if wording.is_healthy(report) else _LAYOUTS:
        lines = list(_screen(report, width, *layout))
        if len(lines) < height:
            break
    return "\n".join(lines)


def _screen(report: Report, width: int, in_full: int, findings: int, templates: int) -> Iterator[str]:
    yield from _head(report, width)
    for rank, finding in enumerate(report.findings[:findings], 1):
        if rank <= in_full + 1:
            yield ""
        yield from _finding(rank, finding, report, width) if rank <= in_full else [_title(rank, finding)]
    if templates:
        yield ""
        yield from _table(report.templates[:templates], width)
    for template in [template for template in report.templates if template.variants][:1]:
        assert template.variants
        shared = f"They share: {template.variants.shared_excerpt}"
        yield from _wrapped(f'"{template.name}": {wording.advice(template.variants)} {shared}', width, "")
    more = {"finding": len(report.findings) - in_full, "template": len(report.templates) - templates}
    hidden = [wording.counted(number, f"more {noun}") for noun, number in more.items() if number > 0]
    notes = list(wording.notes(report, _PROBLEMS))
    if findings and report.findings:
        counts = "Amounts are estimates, scaled to logged usage."
        notes.append(f"{counts} --all or --html shows {' and '.join(hidden) or 'more'}.")
    yield from _foot(report, notes, width)


def _whole(report: Report, width: int) -> Iterator[str]:
    yield from _head(report, width)
    for rank, finding in enumerate(report.findings, 1):
        yield ""
        yield from _finding(rank, finding, report, width)
    for template in report.templates:
        cost = "" if template.cost_usd is None else f", {wording.usd(template.cost_usd)}"
        requests, rate = wording.counted(template.requests, "request"), wording.percent(template.hit_rate)
        yield ""
        yield f"{_bold(visible(template.name))}: {requests}{cost}, hit rate {rate}"
        for name, text in wording.facts(template):
            yield from _wrapped(f"{name}: {text}", width)
    yield ""
    yield from _foot(report, list(wording.notes(report)), width)


def _head(report: Report, width: int) -> Iterator[str]:
    yield "   ".join(f"{name} {_bold(value)}" for name, value in wording.headline(report))
    yield _dim(wording.scope(report))
    colour = "green" if wording.is_healthy(report) else "yellow"
    yield from (style(line, fg=colour, bold=True) for line in _wrapped(wording.verdict(report), width, ""))


def _foot(report: Report, notes: list[str], width: int) -> Iterator[str]:
    if report.forecast:
        yield _bold("Input cost through the proxy")
        for way, cost, change in wording.forecast_rows(report.forecast):
            yield f"{_INDENT}{way:<38}{cost:>14}{change:>8}".rstrip()
    yield from (_dim(line) for note in notes for line in _wrapped(note, width, ""))


def _title(rank: int, finding: Finding) -> str:
    amount, cause = _bold(wording.amount(finding), fg="red"), _dim(f"[{finding.cause}]")
    return f"{rank}. {amount}  {_bold(finding.title)} {cause}"


def _finding(rank: int, finding: Finding, report: Report, width: int) -> Iterator[str]:
    example = finding.example
    yield _title(rank, finding)
    place = f", at {wording.spot(example)}" if example.path else ""
    source = f"See {wording.source(example)}. {example.detail}"
    yield from _wrapped(f"{wording.affected(finding, report)}{place}. {source}", width)
    if example.before is not None and example.after is not None:
        sides = around_difference(visible(example.before), visible(example.after))
        for sign, colour, (head, changed, tail) in zip("-+", ("red", "green"), sides, strict=True):
            room = width - len(_INDENT) - 2
            head = head if len(head) <= room // 2 else "…" + head[-room // 2 :]
            changed = changed[: room - len(head)]
            marked = style(changed, fg=colour, underline=True)
            yield f"{_INDENT}{style(sign, fg=colour)} {head}{marked}{tail[: room - len(head) - len(changed)]}"
    yield from _wrapped(f"Fix: {finding.fix}", width)


def _pair(left: str, right: str) -> str:
    return f"{left or '-'}/{right or '-'}" if left or right else ""


def _tokens(number: int | None) -> str:
    return "" if number is None else compact(number)


def _seconds(time: Spread | float | None) -> str:
    seconds = time.median if isinstance(time, Spread) else time
    return "" if seconds is None else format_duration(seconds).replace(" ", "").replace("min", "m")


_COLUMNS: Mapping[str, Callable[[Template], str]] = {
    "Calls": lambda each: f"{each.requests:,}",
    "Cost": lambda each: "" if each.cost_usd is None else wording.usd(each.cost_usd),
    "Hits": lambda each: "" if each.hit_rate is None else f"{each.hit_rate:.0%}",
    "Read/written": lambda each: _pair(_tokens(each.read_tokens), _tokens(each.written_tokens or None)),
    "Unread": lambda each: _tokens(each.unread_written_tokens or None),
    "Prefix/prompt": lambda each: _pair(
        _tokens(each.median_common_prefix_tokens), _tokens(each.median_prompt_tokens)
    ),
    "Pause/life": lambda each: _pair(_seconds(each.pause_s), _seconds(each.pause_s and each.lifetime_s)),
    "TTFT hit/miss": lambda each: _pair(_seconds(each.hit_ttft_s), _seconds(each.miss_ttft_s)),
}


def _table(templates: list[Template], width: int) -> Iterator[str]:
    """Empty columns are left out, and so are the last ones on a narrow screen."""
    rows = [""] * (len(templates) + 1)
    for heading, cell in _COLUMNS.items():
        cells = [heading, *map(cell, templates)]
        room = max(map(len, cells)) + 2
        if any(cells[1:]) and _LEAST_NAME + len(rows[0]) + room <= width:
            rows = [row + text.rjust(room) for row, text in zip(rows, cells, strict=True)]
    names = [shortened(visible(template.name), width - len(rows[0])) for template in templates]
    room = max(map(len, ["Template", *names]))
    yield _dim("Template".ljust(room) + rows[0])
    yield from ((name.ljust(room) + row).rstrip() for name, row in zip(names, rows[1:], strict=True))


def _wrapped(text: str, width: int, indent: str = _INDENT) -> list[str]:
    return textwrap.wrap(
        visible(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_on_hyphens=False,
        break_long_words=False,
    )
