"""Each template's figures: reads against writes, prefix against prompt, pauses against lifetime."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import median_low
from typing import NamedTuple

from reprefix.audit.clusters import cluster, instructions
from reprefix.audit.excerpts import masked, shortened
from reprefix.audit.findings import missed
from reprefix.audit.replay import Judged
from reprefix.audit.report import Spread, Template, Variants, total_usd
from reprefix.audit.totals import hit_rate
from reprefix.diagnosis.content import content_text
from reprefix.diagnosis.difference import sentences
from reprefix.logs.reading import reread
from reprefix.prefix import common_length

MAX_TEMPLATES = 50
_REST = "all other prompts"
_COMPARED_VARIANTS, _SHOWN_MISSES = 8, 3
_NAME_LENGTH, _EXCERPT_LENGTH = 48, 80


class Group(NamedTuple):
    name: str
    members: list[Judged]
    relatives: list[Judged]  # its cluster, whatever the labels, if no larger template has claimed it


def group(judged: Sequence[Judged]) -> list[Group]:
    """Sort the requests into templates, largest first, and give each its id. The smallest go together."""
    members: defaultdict[Hashable, list[Judged]] = defaultdict(list)
    clusters: defaultdict[Hashable, list[Judged]] = defaultdict(list)
    cluster_of: dict[Hashable, Hashable] = {}
    for each, key in zip(judged, cluster(judged), strict=True):
        members[each.call.label or key].append(each)
        clusters[key].append(each)
        cluster_of.setdefault(each.call.label or key, key)
    keys = sorted(members, key=lambda key: -sum(each.prompt for each in members[key]))
    kept = [key for key in keys if len(keys) <= 3 or len(members[key]) > 1 or members[key][0].call.label]
    groups: list[Group] = []
    for key in kept[:MAX_TEMPLATES]:
        name = _name(members[key], taken={other.name for other in groups})
        groups.append(Group(name, members[key], clusters.pop(cluster_of[key], [])))
        for each in members[key]:
            each.template = len(groups)
    if rest := [each for each in judged if not each.template]:
        groups.append(Group(_REST, rest, []))
        for each in rest:
            each.template = len(groups)
    return groups


def profile(group: Group, judged: Sequence[Judged]) -> Template:
    members = group.members
    pauses = [each.pause_s for each in members if each.pause_s is not None]
    repeats = [each.repeated_tokens for each in members if each.repeated_tokens is not None]
    rules = members[-1].rules
    long = any(each.usage and each.usage.written_long for each in members)
    lifetime_s = (rules.longest if long else rules.default).seconds
    timed = [
        (2 * each.read >= each.prompt, ttft) for each in members if (ttft := each.call.ttft_s) is not None
    ]
    return Template(
        id=members[0].template,
        name=group.name,
        models=[model for model, _ in Counter(each.call.model for each in members).most_common(5)],
        requests=len(members),
        hit_rate=hit_rate(members),
        prompt_tokens=sum(each.prompt for each in members),
        read_tokens=sum(each.read for each in members),
        written_tokens=sum(each.written for each in members),
        unread_written_tokens=sum(each.unread_written for each in members) if repeats else None,
        lost_tokens=sum(each.miss.lost_tokens for each in members if each.miss),
        median_prompt_tokens=median_low([each.prompt for each in members if each.usage] or [0]),
        median_common_prefix_tokens=median_low(repeats[1:] or repeats) if repeats else None,
        lifetime_s=lifetime_s if lifetime_s < math.inf else None,
        pause_s=_spread(pauses),
        pauses_past_lifetime=sum(pause > lifetime_s for pause in pauses),
        hit_ttft_s=_spread([ttft for hit, ttft in timed if hit]),
        miss_ttft_s=_spread([ttft for hit, ttft in timed if not hit]),
        cost_usd=total_usd(each.cost_usd for each in members),
        avoidable_usd=total_usd(each.avoidable_usd for each in members),
        variants=_variants(group.relatives),
        misses=[finding.example for finding in missed(members, judged)[:_SHOWN_MISSES]],
    )


def _variants(members: list[Judged]) -> Variants | None:
    """Near-identical system prompts. One that holds a clock or an id is a finding instead."""
    versions: dict[bytes, Judged] = {}
    for each in members:
        if (seen := each.call.observation) and (system := instructions(seen)):
            versions.setdefault(seen.outline.segments.ids[system.start : system.stop].tobytes(), each)
    volatile = sum(each.miss is not None and each.miss.cause == "volatile_text" for each in members)
    if len(versions) < 2 or 2 * volatile >= len(versions) - 1:
        return None
    texts = [_instructions_text(each) for each in list(versions.values())[:_COMPARED_VARIANTS]]
    everywhere = set.intersection(*(set(sentences(text)) for text in texts))
    shared = [sentence for sentence in sentences(texts[0]) if sentence in everywhere]
    start = min(common_length(texts[0], text) for text in texts)
    share = sum(map(len, shared)) / max(1, sum(map(len, sentences(texts[0]))))
    if share < 0.5:
        return None
    own = (next((s for s in sentences(text) if s not in everywhere), "") for text in texts)
    return Variants(
        count=len(versions),
        length=len(texts[0]),
        shared=max(start, round(share * len(texts[0]))),
        common_start=start,
        shared_excerpt=shortened(masked(" … ".join(shared[:3])), _EXCERPT_LENGTH),
        differing_excerpts=[shortened(masked(text), _EXCERPT_LENGTH) for text in dict.fromkeys(own) if text],
    )


def _name(members: list[Judged], taken: set[str]) -> str:
    """The log's label, else the first line that is free and common to the first and last requests."""
    call = members[0].call
    if call.label or call.observation is None:
        return call.label or f"{call.producer}: {call.model or 'unnamed model'}"
    first, last = (sentences(_instructions_text(each)) for each in (members[0], members[-1]))
    common = set(last)
    lines = [line for line in first if line in common and len(line.split()) > 1] or first
    names = (shortened(masked(line).lstrip("#-* "), _NAME_LENGTH) for line in lines)
    return next((name for name in names if name not in taken), f"template {len(taken) + 1}")


def _instructions_text(judged: Judged) -> str:
    """The system prompt, else the first message."""
    if judged.call.observation is None:
        return ""
    segments = reread(judged.call.origin).segments
    system = [segment for segment in segments if segment.section == "system"]
    opening = [segment for segment in segments if segment.section == "messages"][:1]
    return "\n".join(map(content_text, system or opening))


def _spread(values: list[float]) -> Spread | None:
    values.sort()
    return (
        Spread(values[(len(values) - 1) // 2], values[math.ceil(len(values) * 0.9) - 1]) if values else None
    )
