"""From paths to a report: one pass over the logs, then a replay of their digests in order of start."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from reprefix.audit import findings, profiles, totals
from reprefix.audit.calls import Options
from reprefix.audit.excerpts import masked
from reprefix.audit.replay import Judged, Replay
from reprefix.audit.report import Input, Report, RequestRow, Scenario
from reprefix.logs.entry import Tally
from reprefix.logs.reading import Logs, reread

Progress = Callable[[str, int], Callable[[int], object]]
"""Begins a stage of that name and size. What it returns hears of each step."""


def audit(
    paths: Iterable[str | Path], options: Options | None = None, progress: Progress | None = None
) -> Report:
    options, progress = options or Options(), progress or (lambda name, size: lambda step: None)
    options.rules("", "")  # a bad rules file or provider fails before any reading
    with Logs(paths) as logs:
        calls = logs.collect(options.condense, progress("Reading", logs.total_bytes))
        replay = Replay(calls, options)
        replay.run(progress("Diagnosing", len(calls)))
        judged = replay.judged
        groups = profiles.group(judged)
        in_vain = findings.unread_writes((group.members for group in groups), judged)
        templates = [profiles.profile(group, judged) for group in groups]
        forecast = _forecast(judged, progress("Forecasting", len(judged))) if options.forecast else None
    rows = [_row(each, judged) for each in judged] if options.rows else []
    return Report(
        summary=totals.summarize(replay),
        findings=findings.rank(findings.missed(judged, judged) + in_vain),
        templates=templates,
        timeline=totals.timeline(judged),
        forecast=forecast,
        input=_input(logs.tally),
        requests=sorted(rows, key=lambda row: (row.file, row.line)),
    )


def _forecast(judged: Sequence[Judged], advance: Callable[[int], object]) -> list[Scenario]:
    """The proxy works on bodies, so this reads each again. Requests without a time follow a second apart."""
    from reprefix.audit.forecast import Forecast

    forecast, start = Forecast(), 0.0
    for each in judged:
        call = each.call
        start = start + 1 if call.start is None else max(start, call.start)
        if call.is_ping:
            forecast.add_ping(each.rules, call.usage, each.price)
        elif seen := call.observation:
            forecast.add(
                reread(call.origin, original=True),
                each.rules,
                start=start,
                ttft_s=call.ttft_s,
                scope=(seen.tenant, seen.host),
                usage=call.usage,
                price=each.price,
            )
        advance(1)
    return forecast.result() if any(each.call.observation for each in judged) else []


def _row(judged: Judged, everything: Sequence[Judged]) -> RequestRow:
    call, logged = judged.call, judged.call.usage
    row = RequestRow(
        file=call.origin.file,
        line=call.origin.line,
        time=call.start,
        model=call.model,
        template=judged.template,
        prompt_tokens=judged.prompt if judged.usage else None,
        estimated=logged is None,
        read_tokens=logged.read if logged else None,
        written_tokens=logged.all_written if logged and logged.written is not None else None,
        predicted_read_tokens=judged.predicted_read,
        cost_usd=judged.cost_usd,
        avoidable_usd=judged.avoidable_usd,
        provider_reason=call.verdict.reason if call.verdict else None,
    )
    if miss := judged.miss:
        earlier = everything[miss.earlier].call.origin
        row.cause, row.path, row.offset = miss.cause, miss.path, miss.offset
        row.before, row.after = miss.before and masked(miss.before), miss.after and masked(miss.after)
        row.lost_tokens, row.earlier_file, row.earlier_line = miss.lost_tokens, earlier.file, earlier.line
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
