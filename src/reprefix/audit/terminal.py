"""The report as one screen of text. Logged text passes through `visible`, so a terminal obeys none of it."""

import textwrap
from collections.abc import Iterator
from functools import partial

from click import style

from reprefix.audit import wording
from reprefix.audit.excerpts import around_difference, visible
from reprefix.audit.report import Finding, Report, Template

_FINDINGS, _TEMPLATES = 5, 3  # shown unless all are asked for
_INDENT = "   "
_bold, _dim = partial(style, bold=True), partial(style, dim=True)


def render(report: Report, width: int = 100, everything: bool = False) -> str:
    return "\n".join(_lines(report, max(60, min(width, 120)), everything))


def _lines(report: Report, width: int, everything: bool) -> Iterator[str]:
    healthy = wording.is_healthy(report)
    yield "   ".join(f"{name} {_bold(value)}" for name, value in wording.headline(report))
    yield _dim(wording.scope(report))
    yield style(wording.verdict(report), fg="green" if healthy else "yellow", bold=True)
    if everything or not healthy:
        names = {template.id: template.name for template in report.templates}
        findings = report.findings if everything else report.findings[:_FINDINGS]
        for rank, finding in enumerate(findings, 1):
            yield ""
            yield from _finding(rank, finding, names[finding.template], width)
    templates = report.templates if everything else report.templates[:_TEMPLATES]
    for template in templates:
        if everything or not healthy or template.variants:
            yield ""
            yield from _template(template, width)
    if report.forecast:
        yield "\n" + _bold("Input cost through the proxy")
        yield from (
            f"{_INDENT}{way:<38}{cost:>14}{change:>8}".rstrip()
            for way, cost, change in wording.forecast_rows(report.forecast)
        )
    notes = [*wording.notes(report), *(() if everything or healthy else _left_out(report))]
    if notes:
        yield ""
        yield from (_dim(line) for note in notes for line in _wrapped(note, width, ""))


def _finding(rank: int, finding: Finding, template: str, width: int) -> Iterator[str]:
    example = finding.example
    amount, cause = _bold(wording.amount(finding), fg="red"), _dim(f"[{finding.cause}]")
    yield f"{rank}. {amount}  {_bold(finding.title)} {cause}"
    lost = f", about {finding.lost_tokens:,} tokens lost" if finding.lost_tokens else ""
    yield from _wrapped(f'{wording.counted(finding.requests, "request")} of "{template}"{lost}', width)
    place = f"At {wording.spot(example)}, in" if example.path else "See"
    yield from _wrapped(f"{place} {wording.source(example)}. {example.detail}", width)
    if example.before is not None and example.after is not None:
        sides = around_difference(visible(example.before), visible(example.after))
        for sign, colour, (head, changed, tail) in zip("-+", ("red", "green"), sides, strict=True):
            room = width - len(_INDENT) - 2
            head = head if len(head) <= room // 2 else "…" + head[-room // 2 :]
            changed = changed[: room - len(head)]
            marked = style(changed, fg=colour, underline=True)
            yield f"{_INDENT}{style(sign, fg=colour)} {head}{marked}{tail[: room - len(head) - len(changed)]}"
    yield from _wrapped(f"Fix: {finding.fix}", width)


def _template(template: Template, width: int) -> Iterator[str]:
    cost = "" if template.cost_usd is None else f", {wording.usd(template.cost_usd)}"
    requests = wording.counted(template.requests, "request")
    yield f"{_bold(visible(template.name))}: {requests}{cost}, hit rate {wording.percent(template.hit_rate)}"
    for name, text in wording.facts(template):
        yield from _wrapped(f"{name}: {text}", width)
    if template.variants:
        yield from _wrapped(f"They share: {template.variants.shared_excerpt}", width)


def _left_out(report: Report) -> Iterator[str]:
    more = {"finding": len(report.findings) - _FINDINGS, "template": len(report.templates) - _TEMPLATES}
    if parts := [wording.counted(number, f"more {noun}") for noun, number in more.items() if number > 0]:
        yield f"--all or --html shows {' and '.join(parts)}."


def _wrapped(text: str, width: int, indent: str = _INDENT) -> list[str]:
    return textwrap.wrap(
        visible(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_on_hyphens=False,
        break_long_words=False,
    )
