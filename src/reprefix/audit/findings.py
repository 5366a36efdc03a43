"""Groups misses by cause and place, and ranks them by cost. A request counts in one finding at most."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from reprefix.audit.excerpts import masked
from reprefix.audit.replay import Judged
from reprefix.audit.report import Example, Finding, total_usd
from reprefix.diagnosis import TITLES

_TURN = re.compile(r"^(messages|contents|input)\[\d+\]")
_TOOL = re.compile(r"^(.*?(?:tools|functions))\[\d+\].*")
_WHOLE_LIST = ("tools_reordered", "tools_changed", "key_order", "whitespace")
_LEAST_WRITERS, _UNREAD_SHARE, _LEAST_PROMPT_SHARE = 5, 0.8, 0.25
_TAKE_THE_MARKER_OFF = (
    "Take the marker off content that does not repeat; on GPT-5.6 and later, use explicit mode. "
    "`reprefix proxy` writes only where reads follow."
)


def missed(members: Iterable[Judged], judged: Sequence[Judged]) -> list[Finding]:
    """The findings among some of the judged requests, the costliest first."""
    groups: defaultdict[tuple[str, str | None], list[Judged]] = defaultdict(list)
    for each in members:
        if each.miss:
            groups[each.miss.cause, _place(each.miss.cause, each.miss.path)].append(each)
    return rank(
        [_finding(place, group, *_shown(_worst(group), judged)) for (_, place), group in groups.items()]
    )


def unread_writes(templates: Iterable[Sequence[Judged]], judged: Sequence[Judged]) -> list[Finding]:
    """No request misses anything where nothing repeats, yet each pays the premium for a write.

    This charges them for it. A write that a later miss should have read is counted with that miss.
    """
    wanted = {id(judged[each.miss.earlier]) for each in judged if each.miss}
    writers = [
        each
        for members in templates
        for each in _in_vain([m for m in members if m.written and not m.miss and id(m) not in wanted])
    ]
    if not writers:
        return []
    for each in writers:
        if each.price and each.usage:
            write = each.price.write_long if each.usage.written_long else each.price.write
            each.avoidable_usd = each.unread_written * (write - each.price.input)
    origin = _worst(writers).call.origin
    example = Example(
        cause="unread_writes",
        title="Writes that are never read",
        file=origin.file,
        line=origin.line,
        detail=f"In all, {sum(each.unread_written for each in writers):,} tokens were written in vain.",
    )
    return [_finding(None, writers, example, _TAKE_THE_MARKER_OFF)]


def rank(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-(finding.avoidable_usd or 0), -finding.lost_tokens))


def _in_vain(writers: list[Judged]) -> list[Judged]:
    """All of a template's writers if it mostly writes in vain. Each conversation's last turn does anyway."""
    unread = sum(each.unread_written for each in writers)
    wasteful = (
        len(writers) >= _LEAST_WRITERS
        and unread >= _UNREAD_SHARE * sum(each.written for each in writers)
        and unread >= _LEAST_PROMPT_SHARE * sum(each.prompt for each in writers)
        and any(each.rules.default.write > 1 for each in writers)
    )
    return writers if wasteful else []


@lru_cache(maxsize=1024)
def _place(cause: str, path: str | None) -> str | None:
    """The path, without the indexes that differ from one request to the next for the same fault."""
    if path is None:
        return None
    if cause in _WHOLE_LIST and (tool := _TOOL.match(path)):
        return tool[1]
    turn = _TURN.match(path)
    if turn and cause in (*_WHOLE_LIST, "history_rewritten"):
        return turn[1]
    return _TURN.sub(r"\1[*]", path) if turn and not re.match(r"\w+\[[01]\]", path) else path


def _weight(judged: Judged) -> tuple[float, int]:
    return judged.avoidable_usd or 0, judged.miss.lost_tokens if judged.miss else 0


def _templates(group: list[Judged]) -> list[int]:
    weights: defaultdict[int, float] = defaultdict(float)
    for each in group:
        weights[each.template] += each.avoidable_usd or 0
    return sorted(weights, key=lambda template: (-weights[template], template))


def _worst(group: list[Judged]) -> Judged:
    """The costliest request of the costliest template."""
    template = _templates(group)[0]
    return max((each for each in group if each.template == template), key=_weight)


def _shown(worst: Judged, judged: Sequence[Judged]) -> tuple[Example, str]:
    """A miss as an example, and its fix."""
    miss = worst.miss
    assert miss
    origin, earlier = worst.call.origin, judged[miss.earlier].call.origin
    return Example(
        cause=miss.cause,
        title=TITLES[miss.cause],
        file=origin.file,
        line=origin.line,
        earlier_file=earlier.file,
        earlier_line=earlier.line,
        path=miss.path,
        offset=miss.offset,
        before=miss.before and masked(miss.before),
        after=miss.after and masked(miss.after),
        detail=miss.detail,
        prompt_tokens=worst.prompt,
        read_tokens=worst.read,
        lost_tokens=miss.lost_tokens,
        break_tokens=miss.break_tokens,
    ), miss.fix


def _finding(place: str | None, group: list[Judged], example: Example, fix: str) -> Finding:
    return Finding(
        cause=example.cause,
        title=example.title,
        place=place,
        templates=_templates(group),
        requests=len(group),
        lost_tokens=sum(each.miss.lost_tokens for each in group if each.miss),
        avoidable_usd=total_usd(each.avoidable_usd for each in group),
        fix=fix,
        example=example,
    )
