"""From paths to a report: one pass over the logs, then a replay of their digests in order of start."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

from reprefix.audit import findings, profiles, totals
from reprefix.audit.calls import Options
from reprefix.audit.excerpts import masked
from reprefix.audit.replay import Judged, Replay
from reprefix.audit.report import Finding, Input, Report, RequestRow, Scenario, Template
from reprefix.logs.entry import Tally
from reprefix.logs.reading import Logs, reread

Progress = Callable[[str, int], Callable[[int], object]]
"""Begins a stage of that name and size. What it returns hears of each step."""

_PROGRESS_STEP = 256


def audit(
    paths: Iterable[str | Path], options: Options | None = None, progress: Progress | None = None
) -> Report:
    options, progress = options or Options(), progress or (lambda name, size: lambda step: None)
    options.rules("", "")  # a bad rules file or provider fails before any reading
    with Logs(paths) as logs:
        calls = logs.collect(options.condense, progress("Reading", logs.total_bytes))
        replay, advance = Replay(calls, options), progress("Diagnosing", len(calls))
        for count, _ in enumerate(replay, 1):
            if count % _PROGRESS_STEP == 0:
                advance(_PROGRESS_STEP)
        judged = replay.judged
        rows = [_row(each, judged) for each in judged]
        templates, found = _by_template(judged, rows)
        forecast = _forecast(judged, progress("Forecasting", len(judged))) if options.forecast else None
    rows.sort(key=lambda row: (row.file, row.line))
    return Report(
        summary=totals.summarize(replay),
        findings=findings.rank(found),
        templates=templates,
        timeline=totals.timeline(judged),
        forecast=forecast,
        input=_input(logs.tally),
        requests=rows,
    )


def _forecast(judged: Sequence[Judged], advance: Callable[[int], object]) -> list[Scenario]:
    """The proxy works on bodies, so this reads each again. Requests without a time follow a second apart."""
    from reprefix.audit.forecast import Forecast

    forecast, start = Forecast(), 0.0
    for each in judged:
        call = each.call
        start = start + 1 if call.start is None else max(start, call.start)
        if seen := call.observation:
            forecast.add(
                reread(call.origin),
                each.rules,
                start=start,
                ttft_s=call.ttft_s,
                scope=(seen.tenant, seen.host),
                usage=call.usage,
                price=each.price,
            )
        advance(1)
    return forecast.result() if any(each.call.observation for each in judged) else []


def _by_template(
    judged: Sequence[Judged], rows: Sequence[RequestRow]
) -> tuple[list[Template], list[Finding]]:
    groups, clusters = profiles.group(judged)
    clustered: defaultdict[Hashable, list[Judged]] = defaultdict(list)
    for each, key in zip(judged, clusters, strict=True):
        clustered[key].append(each)
    templates, found = [], []
    for id, group in enumerate(groups, 1):
        if not group:
            continue
        for index in group:
            rows[index].template = id
        found += findings.find(id, [(judged[index], rows[index]) for index in group])
        # Variants are sought across labels, and named once, at the largest template that has one of them.
        is_rest = id == len(groups)
        variants = None if is_rest else profiles.find_variants(clustered.pop(clusters[group[0]], []))
        templates.append(profiles.profile(id, [judged[index] for index in group], variants, is_rest))
    return templates, found


def _row(judged: Judged, everything: Sequence[Judged]) -> RequestRow:
    call, logged = judged.call, judged.call.usage
    row = RequestRow(
        file=call.origin.file,
        line=call.origin.line,
        time=call.start,
        model=call.model,
        prompt_tokens=judged.usage.prompt if judged.usage else None,
        estimated=logged is None,
        read_tokens=logged.read if logged else None,
        written_tokens=logged.all_written if logged and logged.written is not None else None,
        predicted_read_tokens=judged.predicted_read,
        cost_usd=judged.cost_usd,
        provider_reason=call.verdict.reason if call.verdict else None,
    )
    if miss := judged.miss:
        earlier = everything[miss.earlier].call.origin
        row.cause, row.path, row.offset = miss.cause, miss.path, miss.offset
        row.before, row.after = miss.before and masked(miss.before), miss.after and masked(miss.after)
        row.lost_tokens, row.avoidable_usd = miss.lost_tokens, judged.avoidable_usd
        row.earlier_file, row.earlier_line = earlier.file, earlier.line
    return row


def _input(tally: Tally) -> Input:
    return Input(
        files=tally.files,
        records=tally.records,
        merged=tally.merged,
        bad=tally.bad,
        truncated=tally.truncated,
        skipped=dict(tally.skipped),
        formats=dict(tally.producers),
        unread_files=tally.unread_files,
        other_files=tally.other_files,
        problems=tally.problems,
    )
