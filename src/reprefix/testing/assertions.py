"""Holds a run of requests against a model's caching rules."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from reprefix.chat.request import Request, Segment
from reprefix.diagnosis import Cause, Diagnosis, Miss, diagnose
from reprefix.diagnosis.content import Circumstances, describe
from reprefix.errors import InvalidInputError
from reprefix.formats.arguments import parse_arguments
from reprefix.prefix import common_length
from reprefix.providers import Rulebook, Rules, estimate_tokens
from reprefix.testing.failure import CacheAssertionError

Requests = Iterable[Mapping[str, Any] | Request]
"""Bodies, an SDK's keyword arguments, or a `Recording`."""

RULES = Rulebook()


def assert_hit_rate(
    requests: Requests, at_least: float, *, model: str | None = None, seconds_apart: float | None = None
) -> float:
    """Fail unless the requests after the first read this share of their tokens. Returns the share.

    `model` replaces the one that the requests name. Without `seconds_apart`, no entry expires.
    """
    __tracebackhide__ = True
    if not 0 <= at_least <= 1:
        raise InvalidInputError(f"at_least is a share between 0 and 1, not {at_least}")
    parsed = parse_run(requests, model)
    if (rules := RULES.find(parsed[0].model)) is None and model != "self-hosted":
        raise InvalidInputError(
            f'no caching rules are known for {parsed[0].model!r}: give model=, or model="self-hosted"'
        )
    rules = rules or RULES.named("self-hosted")
    times = None if seconds_apart is None else [index * seconds_apart for index in range(len(parsed))]
    found = diagnose(parsed, times=times)
    rate = sum(each.predicted.read or 0 for each in found[1:]) / max(
        1, sum(each.prompt_tokens for each in found[1:])
    )
    if rate < at_least:
        summary = f"The hit rate after the first request is {rate:.1%}, under {at_least:.1%}."
        misses = _misses(found) or _changed_openings(parsed, rules)
        raise CacheAssertionError(summary if misses else f"{summary} {_no_fault(found, rules)}", misses)
    return rate


def assert_stable_prefix(requests: Requests, *, model: str | None = None) -> None:
    """Fail unless all requests have the same tools and system text, and none voids what an earlier one sent.

    Markers and the model's minimum play no part: `assert_hit_rate` checks those.
    """
    __tracebackhide__ = True
    if misses := instabilities(parse_run(requests, model)):
        raise CacheAssertionError("The prompt's prefix is not stable.", misses)


def parse_run(requests: Requests, model: str | None) -> list[Request]:
    parsed = [each if isinstance(each, Request) else parse_arguments(each) for each in requests]
    if len(parsed) < 2:
        raise InvalidInputError(f"caching takes at least two requests, and there are {len(parsed)}")
    return [replace(request, model=model) for request in parsed] if model else parsed


def instabilities(requests: Sequence[Request]) -> list[tuple[int, Miss]]:
    """What a cache would lose that follows this model's rules but keeps every prefix."""
    rules = RULES.find(requests[0].model) or RULES.named("self-hosted")
    ideal = replace(rules, matching="prefix", minimum_tokens=0, block_tokens=1)
    return _misses(diagnose(requests, rules=ideal)) or _changed_openings(requests, rules)


def first_change(old: Sequence[Segment], new: Sequence[Segment], earlier: int, rules: Rules) -> Miss | None:
    """Any difference at all. The diagnosis passes over small losses, but a test's prompts are often small."""
    at = common_length([segment.identity for segment in old], [segment.identity for segment in new])
    if at == len(old) == len(new):
        return None
    lost = estimate_tokens(sum(len(segment.identity) for segment in new[at:]), rules)
    if at in (len(old), len(new)):
        extra = max(old, new, key=len)[at]
        cause: Cause = "tools_changed" if extra.section == "tools" else "content_changed"
        return Miss(
            cause=cause, lost_tokens=lost, earlier=earlier, path=extra.path, detail="Only one has this."
        )
    change = describe(old, new, at, Circumstances(continues=False, steady=False, recurring=False))
    found = change.difference
    return Miss(
        cause=change.cause,
        lost_tokens=lost,
        earlier=earlier,
        detail=change.detail,
        path=found.path,
        offset=found.offset,
        before=found.before,
        after=found.after,
    )


def _changed_openings(requests: Sequence[Request], rules: Rules) -> list[tuple[int, Miss]]:
    openings = ([each for each in request.segments if each.section != "messages"] for request in requests)
    changes = (first_change(old, new, index, rules) for index, (old, new) in enumerate(pairwise(openings)))
    return [(change.earlier + 1, change) for change in changes if change]


def _misses(found: Sequence[Diagnosis]) -> list[tuple[int, Miss]]:
    return [(index, each.miss) for index, each in enumerate(found) if each.miss]


def _no_fault(found: Sequence[Diagnosis], rules: Rules) -> str:
    repeated = max(each.repeated_tokens for each in found)
    if repeated < rules.minimum_tokens:
        return f"below_minimum: about {repeated:,} tokens repeat, and it takes {rules.minimum_tokens:,}."
    return "Nothing avoidable was lost: the rest of each request is new."
