"""The figures and sentences that the terminal report and the page share."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import PurePath

from reprefix.audit.report import Example, Finding, Input, Report, Scenario, Summary, Template, Variants
from reprefix.diagnosis.causes import format_duration

_MINOR_SHARE = 0.01


def usd(amount: float | None) -> str:
    if amount is None:
        return "no price"
    size = abs(amount)
    digits = 0 if size >= 1000 else 2 if size >= 0.1 or size == 0 else 4
    return f"{'-' * (amount < 0)}${size:,.{digits}f}"


def percent(share: float | None) -> str:
    return "not reported" if share is None else f"{share:.1%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def moment(time: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(pattern)


def scope(report: Report) -> str:
    summary = report.summary
    text = f"{counted(summary.requests, 'request')} in {counted(report.input.files, 'file')}"
    if summary.first_time is None or summary.last_time is None:
        return text
    span = format_duration(summary.last_time - summary.first_time)
    return f"{text}, from {moment(summary.first_time)} UTC over {span}"


def headline(report: Report) -> list[tuple[str, str]]:
    """Dollars first. A log without usage gets the model's figures, named as such."""
    summary, figures = report.summary, []
    if summary.spent_usd is not None:
        saved = "not reported" if summary.saved_usd is None else usd(summary.saved_usd)
        figures += [("Spent", usd(summary.spent_usd)), ("Saved by caching", saved)]
    elif summary.estimated_usd is not None:
        figures.append(("Estimated input cost", usd(summary.estimated_usd)))
    if summary.avoidable_usd is not None:
        figures.append(("Avoidable", usd(summary.avoidable_usd)))
    else:
        figures += [("Prompt tokens", f"{sum(each.prompt_tokens for each in report.templates):,}")]
        figures += [("Lost tokens", f"{summary.lost_tokens:,}")]
    if summary.requests_without_usage < summary.requests or summary.predicted_hit_rate is None:
        figures.append(("Hit rate", percent(summary.hit_rate)))
    if summary.hit_rate is None and summary.predicted_hit_rate is not None:
        figures.append(("Predicted hit rate", percent(summary.predicted_hit_rate)))
    return figures


def is_healthy(report: Report) -> bool:
    """Whether all that was lost comes to less than a hundredth of the tokens and of the cost."""
    summary = report.summary
    tokens = sum(template.prompt_tokens for template in report.templates)
    lost = summary.undiagnosed_tokens + sum(
        finding.lost_tokens
        for finding in report.findings
        if (finding.cause, finding.avoidable_usd) != ("expired", 0)  # no cheaper to keep than to write again
    )
    return lost <= _MINOR_SHARE * tokens and (summary.avoidable_usd or 0) <= _MINOR_SHARE * _cost(summary)


def verdict(report: Report) -> str:
    summary, cost = report.summary, _cost(report.summary)
    proven = f"{(summary.avoidable_usd or 0) / cost:.0%}" if cost and summary.avoidable_usd else None
    if not is_healthy(report):
        if cost and (summary.undiagnosed_usd or 0) >= _MINOR_SHARE * cost:
            unseen = f"{(summary.undiagnosed_usd or 0) / cost:.0%}"
            if proven:
                return f"About {proven} of the cost was avoidable, and {unseen} more went on other misses."
            return f"About {unseen} of the cost went on misses that only the prompts can explain."
        if proven:
            return f"About {proven} of the cost was avoidable."
        lost = summary.lost_tokens + summary.undiagnosed_tokens
        return f"About {lost:,} tokens were sent again and not read from the cache."
    if report.findings:
        missed = counted(sum(finding.requests for finding in report.findings), "request")
        return f"Caching is healthy. {missed} missed, and under 1% was avoidable."
    if summary.requests_without_prompt == summary.requests:
        return "Counts and times prove no avoidable miss."
    if not any(template.read_tokens for template in report.templates):
        return "Nothing avoidable was lost: too little repeats for a cache to read."
    return "Caching is healthy. Nothing avoidable was lost."


def _cost(summary: Summary) -> float:
    return (summary.spent_usd or 0) + (summary.estimated_usd or 0)


def compact(number: int) -> str:
    for size, unit in ((10**9, "B"), (10**6, "M"), (1000, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.{int(number < 9.95 * size)}f}{unit}"
    return str(number)


def affected(finding: Finding, report: Report) -> str:
    others = len(finding.templates) - 1
    name = report.templates[finding.templates[0] - 1].name
    more = f" and {counted(others, 'other template')}" * (others > 0)
    return f'{counted(finding.requests, "request")} of "{name}"{more}'


def amount(finding: Finding) -> str:
    return (
        f"{compact(finding.lost_tokens)} tokens"
        if finding.avoidable_usd is None
        else usd(finding.avoidable_usd)
    )


def source(example: Example) -> str:
    """Where to look: the request, and the earlier one that it is held against."""
    text = f"{PurePath(example.file).name}:{example.line}"
    if example.earlier_file is None:
        return text
    same_file = example.earlier_file == example.file
    earlier = "line " if same_file else f"{PurePath(example.earlier_file).name}:"
    return f"{text} against {earlier}{example.earlier_line}"


def spot(example: Example) -> str:
    return (example.path or "") + ("" if example.offset is None else f", character {example.offset:,}")


def facts(template: Template) -> Iterator[tuple[str, str]]:
    unread = template.unread_written_tokens
    written = f"{template.written_tokens:,} written" + (f" ({unread:,} never read)" if unread else "")
    yield "Tokens", f"{template.read_tokens:,} read" + (f", {written}" if template.written_tokens else "")
    common = template.median_common_prefix_tokens
    repeats = "" if common is None else f", of which {common:,} repeat an earlier request"
    yield "Median prompt", f"{template.median_prompt_tokens:,} tokens{repeats}"
    if pause := template.pause_s:
        text = f"median {format_duration(pause.median)}, 90% within {format_duration(pause.p90)}"
        if template.lifetime_s:
            lifetime = format_duration(template.lifetime_s)
            text += f"; {template.pauses_past_lifetime:,} past the lifetime of {lifetime}"
        yield "Pauses", text
    times = {"hits": template.hit_ttft_s, "misses": template.miss_ttft_s}
    if known := [f"{format_duration(spread.median)} for {kind}" for kind, spread in times.items() if spread]:
        yield "First token", "median " + ", ".join(known)
    if template.variants:
        yield "Variants", advice(template.variants)
        yield "They share", template.variants.shared_excerpt
        yield "They differ in", " | ".join(template.variants.differing_excerpts[:3])


def advice(variants: Variants) -> str:
    share = min(variants.shared / variants.length, 0.99)
    alike = f"{variants.count:,} versions of this system prompt share {share:.0%} of their text"
    return f"{alike}, and part at character {variants.common_start:,}. Consolidate them."


def forecast_rows(scenarios: list[Scenario]) -> list[tuple[str, str, str]]:
    """The command, the input's cost, and its change against the log."""
    rows = []
    for scenario in scenarios:
        logged = scenario is scenarios[0]
        cost = (
            f"{scenario.input_tokens:,.0f} tokens" if scenario.input_usd is None else usd(scenario.input_usd)
        )
        now, was = (each.input_usd or each.input_tokens for each in (scenario, scenarios[0]))
        change = "" if logged or not was else f"{now / was - 1:+.0%}"
        rows.append((scenario.name if logged else f"reprefix proxy {scenario.options}".strip(), cost, change))
    return rows


def notes(report: Report, problems: int | None = None) -> Iterator[str]:
    """`problems` bounds how many bad lines are named."""
    yield from _basis(report.summary)
    if report.forecast == []:
        yield "A forecast needs the requests' bodies, which this log does not hold."
    yield from _unread(report.input)
    yield from report.input.problems[:problems]


def _basis(summary: Summary) -> Iterator[str]:
    """What the figures rest on."""
    counting = "the tokenizer's counts" if summary.requests_tokenized else "estimated tokens"
    for number, remark in (
        (summary.requests_without_prompt, "without a prompt, judged by counts and times alone"),
        (summary.requests_without_usage, f"without usage, modelled from {counting}"),
        (summary.requests_without_reads, "whose usage does not report cache reads"),
        (summary.requests_tokenized, "matched token by token"),
    ):
        if number:
            yield f"{counted(number, 'request')} {remark}."
    if summary.undiagnosed_tokens:
        cost = f" ({usd(summary.undiagnosed_usd)})" if summary.undiagnosed_usd else ""
        again = f"{compact(summary.undiagnosed_tokens)} cached tokens{cost} were paid for again."
        yield f"{again} To see why, log the prompts with `reprefix proxy --log FILE`."
    if summary.spent_usd and summary.estimated_usd:
        yield f"The requests without usage add about {usd(summary.estimated_usd)} to what was spent."
    if summary.storage_usd:
        yield f"What was spent includes {usd(summary.storage_usd)} for storing explicit caches."
    if models := summary.unpriced_models:
        names = ", ".join(name or "an unnamed model" for name in models[:5]) + " and more" * (len(models) > 5)
        yield f"No price for {names}: counted in tokens only."


def _unread(read: Input) -> Iterator[str]:
    counts = {
        "merged as repeats": read.merged,
        **{f"skipped ({reason})": number for reason, number in read.skipped.items()},
        "with prompts cut short": read.truncated,
        "bad": read.bad,
    }
    if parts := [f"{number:,} {what}" for what, number in counts.items() if number]:
        yield f"Of {counted(read.records, 'record')}: {', '.join(parts)}."
    if read.unread_files:
        yield f"{counted(read.unread_files, 'file')} not read to the end."
    if read.other_files:
        yield f"{counted(read.other_files, 'file')} passed over, with names that are not those of logs."
