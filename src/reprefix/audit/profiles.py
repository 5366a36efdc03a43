"""Each template's figures: reads against writes, prefix against prompt, pauses against lifetime."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce
from statistics import median_low

from reprefix.audit.clusters import cluster, instructions
from reprefix.audit.excerpts import masked, shortened
from reprefix.audit.replay import Judged
from reprefix.audit.report import Spread, Template, Variants, plus
from reprefix.diagnosis.content import content_text
from reprefix.diagnosis.difference import sentences
from reprefix.logs.reading import reread
from reprefix.prefix import common_length

MAX_TEMPLATES = 50
_REST = "all other prompts"
_COMPARED_VARIANTS = 8
_NAME_LENGTH, _EXCERPT_LENGTH = 48, 80


def group(judged: Sequence[Judged]) -> tuple[list[list[int]], list[Hashable]]:
    """The requests of each template, largest first, and each request's cluster. The smallest go together."""
    clusters = cluster(judged)
    members: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, (each, key) in enumerate(zip(judged, clusters, strict=True)):
        members[each.call.label or key].append(index)
    groups = sorted(members.values(), key=lambda group: -sum(_prompt(judged[index]) for index in group))
    few = len(groups) <= 3
    kept = [group for group in groups if few or len(group) > 1 or judged[group[0]].call.label][:MAX_TEMPLATES]
    firsts = {group[0] for group in kept}
    rest = sorted(index for group in groups if group[0] not in firsts for index in group)
    return [*kept, rest], clusters


def profile(id: int, members: list[Judged], variants: Variants | None, is_rest: bool) -> Template:
    pauses = [each.pause_s for each in members if each.pause_s is not None]
    repeats = [each.repeated_tokens for each in members if each.repeated_tokens is not None]
    usages = [each.usage for each in members if each.usage]
    rules = members[-1].rules
    lifetime_s = (rules.longest if any(usage.written_long for usage in usages) else rules.default).seconds
    timed = [
        (each.read >= _prompt(each) / 2, ttft) for each in members if (ttft := each.call.ttft_s) is not None
    ]
    return Template(
        id=id,
        name=_REST if is_rest else _name(members),
        models=[model for model, _ in Counter(each.call.model for each in members).most_common(5)],
        requests=len(members),
        hit_rate=hit_rate(members),
        prompt_tokens=sum(usage.prompt for usage in usages),
        read_tokens=sum(each.read for each in members),
        written_tokens=sum(usage.all_written for usage in usages),
        unread_written_tokens=sum(each.unread_written for each in members) if repeats else None,
        lost_tokens=sum(each.miss.lost_tokens for each in members if each.miss),
        median_prompt_tokens=median_low([usage.prompt for usage in usages] or [0]),
        median_common_prefix_tokens=median_low(repeats[1:] or repeats) if repeats else None,
        lifetime_s=lifetime_s if lifetime_s < math.inf else None,
        pause_s=_spread(pauses),
        pauses_past_lifetime=sum(pause > lifetime_s for pause in pauses),
        hit_ttft_s=_spread([ttft for hit, ttft in timed if hit]),
        miss_ttft_s=_spread([ttft for hit, ttft in timed if not hit]),
        cost_usd=reduce(plus, (each.cost_usd for each in members), None),
        avoidable_usd=reduce(plus, (each.avoidable_usd for each in members), None),
        variants=variants,
    )


def hit_rate(members: Sequence[Judged]) -> float | None:
    """Of the prompt tokens of the requests that report their reads."""
    reported = [usage for each in members if (usage := each.call.usage) and usage.read is not None]
    prompt = sum(usage.prompt for usage in reported)
    return sum(usage.read or 0 for usage in reported) / prompt if prompt else None


def find_variants(members: list[Judged]) -> Variants | None:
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


def _name(members: list[Judged]) -> str:
    """The log's label, else the first line that the template's first and last requests have in common."""
    call = members[0].call
    if call.label or call.observation is None:
        return call.label or f"{call.producer}: {call.model or 'unnamed model'}"
    first, last = (sentences(_instructions_text(each)) for each in (members[0], members[-1]))
    common = set(last)
    telling = (line for line in first if line in common and len(line.split()) > 1)
    return shortened(
        masked(next(telling, first[0] if first else "no instructions")).lstrip("# "), _NAME_LENGTH
    )


def _instructions_text(judged: Judged) -> str:
    """The system prompt, else the first message."""
    if judged.call.observation is None:
        return ""
    segments = reread(judged.call.origin).segments
    system = [segment for segment in segments if segment.section == "system"]
    opening = [segment for segment in segments if segment.section == "messages"][:1]
    return "\n".join(map(content_text, system or opening))


def _prompt(judged: Judged) -> int:
    return judged.usage.prompt if judged.usage else 0


def _spread(values: list[float]) -> Spread | None:
    values.sort()
    return (
        Spread(values[(len(values) - 1) // 2], values[math.ceil(len(values) * 0.9) - 1]) if values else None
    )
