"""The report as one self-contained page. It has no scripts, and its template escapes every value."""

from pathlib import Path

from jinja2 import Environment, StrictUndefined

from reprefix.audit import wording
from reprefix.audit.excerpts import around_difference, visible
from reprefix.audit.report import Period, Report

_DAY_S = 86400


def render(report: Report) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8"))
    return template.render(
        report=report,
        say=wording,
        diff=lambda before, after: around_difference(visible(before), visible(after)),
        labels=_labels(report.timeline, timed=report.summary.first_time is not None),
    )


def _labels(periods: list[Period], timed: bool) -> list[str]:
    if not timed:
        return [f"request {period.start:,.0f}" for period in periods]
    span_s = periods[-1].start - periods[0].start
    pattern = (
        "%b %d"
        if span_s > 10 * _DAY_S
        else "%b %d %H:%M"
        if span_s > _DAY_S / 2
        else "%H:%M"
        if span_s > 1800
        else "%H:%M:%S"
    )
    return [wording.moment(period.start, pattern) for period in periods]
