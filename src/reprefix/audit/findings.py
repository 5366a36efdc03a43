"""Groups misses by cause and place, and ranks them by cost. A request counts in one finding at most."""

import re
from collections.abc import Sequence

from reprefix.audit.replay import Judged
from reprefix.audit.report import Example, Finding, RequestRow, plus
from reprefix.diagnosis import TITLES, Miss

_TURN = re.compile(r"^(messages|contents|input)\[\d+\]")
_TOOL = re.compile(r"^(.*?(?:tools|functions))\[\d+\].*")
_WHOLE_LIST = ("tools_reordered", "tools_changed", "key_order", "whitespace")
_LEAST_WRITERS, _UNREAD_SHARE, _LEAST_PROMPT_SHARE = 5, 0.8, 0.25


def find(template: int, members: Sequence[tuple[Judged, RequestRow]]) -> list[Finding]:
    """A template's findings. Requests that pay for unread writes are charged for them here."""
    groups: dict[tuple[str, str | None], list[tuple[Miss, RequestRow]]] = {}
    for judged, row in members:
        if judged.miss:
            groups.setdefault((judged.miss.cause, _place(judged.miss)), []).append((judged.miss, row))
    findings = [_finding(template, place, group) for (_, place), group in groups.items()]
    return findings + _unread_writes(template, [pair for pair in members if not pair[0].miss])


def rank(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-(finding.avoidable_usd or 0), -finding.lost_tokens))


def _place(miss: Miss) -> str | None:
    """The path, without the indexes that differ from one request to the next for the same fault."""
    if miss.path is None:
        return None
    if miss.cause in _WHOLE_LIST and (tool := _TOOL.match(miss.path)):
        return tool[1]
    turn = _TURN.match(miss.path)
    if turn and miss.cause in (*_WHOLE_LIST, "history_rewritten"):
        return turn[1]
    return _TURN.sub(r"\1[*]", miss.path) if turn and not re.match(r"\w+\[[01]\]", miss.path) else miss.path


def _finding(template: int, place: str | None, group: list[tuple[Miss, RequestRow]]) -> Finding:
    miss, row = max(group, key=lambda pair: (pair[1].avoidable_usd or 0, pair[1].lost_tokens))
    example = Example(
        file=row.file,
        line=row.line,
        earlier_file=row.earlier_file,
        earlier_line=row.earlier_line,
        path=row.path,
        offset=row.offset,
        before=row.before,
        after=row.after,
        detail=miss.detail,
        prompt_tokens=row.prompt_tokens or 0,
        read_tokens=(row.predicted_read_tokens or 0) if row.read_tokens is None else row.read_tokens,
        lost_tokens=row.lost_tokens,
        break_tokens=miss.break_tokens,
    )
    finding = Finding(
        cause=miss.cause,
        title=TITLES[miss.cause],
        place=place,
        template=template,
        fix=miss.fix,
        example=example,
    )
    return _counted(finding, [row for _, row in group])


def _unread_writes(template: int, members: list[tuple[Judged, RequestRow]]) -> list[Finding]:
    """No request misses anything where nothing repeats, yet each pays the premium for a write."""
    billed = [
        (judged, row, judged.usage) for judged, row in members if judged.usage and judged.usage.all_written
    ]
    unread = sum(judged.unread_written for judged, _, _ in billed)
    if (
        len(billed) < _LEAST_WRITERS
        or unread < _UNREAD_SHARE * sum(usage.all_written for _, _, usage in billed)
        or unread < _LEAST_PROMPT_SHARE * sum(usage.prompt for _, _, usage in billed)
    ):
        return []
    for judged, row, usage in billed:
        if price := judged.price:
            premium = (price.write_long if usage.written_long else price.write) - price.input
            judged.avoidable_usd = row.avoidable_usd = judged.unread_written * premium
    first = billed[0][1]
    finding = Finding(
        cause="unread_writes",
        title="Writes that are never read",
        place=None,
        template=template,
        fix="Take the marker off content that does not repeat; on GPT-5.6 and later, use explicit mode. "
        "`reprefix proxy` writes only where reads follow.",
        example=Example(file=first.file, line=first.line, detail=f"{unread:,} tokens were written in vain."),
    )
    return [_counted(finding, [row for _, row, _ in billed])]


def _counted(finding: Finding, rows: list[RequestRow]) -> Finding:
    finding.requests = len(rows)
    for row in rows:
        finding.lost_tokens += row.lost_tokens
        finding.avoidable_usd = plus(finding.avoidable_usd, row.avoidable_usd)
    return finding
