"""The figures for the whole log, and over time."""

import math
from collections.abc import Sequence

from reprefix.audit.profiles import hit_rate
from reprefix.audit.replay import Judged, Replay
from reprefix.audit.report import Period, Summary, plus

_PERIODS = 60
_STEPS_S = (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 7 * 86400)


def summarize(replay: Replay) -> Summary:
    judged = replay.judged
    total = Summary(requests=len(judged), hit_rate=hit_rate(judged), storage_usd=replay.named.storage_usd)
    for each in judged:
        _add(total, each)
    if overhead := total.storage_usd + replay.creation_usd:
        total.spent_usd, total.saved_usd = plus(total.spent_usd, overhead), plus(total.saved_usd, -overhead)
    if total.avoidable_usd is None and any(each.price for each in judged):
        total.avoidable_usd = 0.0
    predicted = [
        (each.predicted_read, each.usage.prompt)
        for each in judged
        if each.usage and each.predicted_read is not None
    ]
    if prompt := sum(prompt for _, prompt in predicted):
        total.predicted_hit_rate = sum(read for read, _ in predicted) / prompt
    total.unpriced_models = sorted({each.call.model for each in judged if each.usage and not each.price})
    times = _times(judged)
    total.first_time, total.last_time = min(times, default=None), max(times, default=None)
    return total


def timeline(judged: Sequence[Judged]) -> list[Period]:
    """Equal stretches of time, or of requests where the log has no times."""
    times = _times(judged)
    if times:
        least = (max(times) - min(times)) / _PERIODS
        step = next((step for step in _STEPS_S if step >= least), math.ceil(least / 86400) * 86400)
        origin = min(times) // step * step
        places = [(each.call.start, each) for each in judged if each.call.start is not None]
    else:
        step, origin = max(1, math.ceil(len(judged) / _PERIODS)), 1
        places = list(enumerate(judged, 1))
    groups: dict[int, list[Judged]] = {}
    for place, each in places:
        groups.setdefault(int((place - origin) // step), []).append(each)
    return [_period(origin + n * step, groups.get(n, [])) for n in range(max(groups, default=-1) + 1)]


def _times(judged: Sequence[Judged]) -> list[float]:
    return [each.call.start for each in judged if each.call.start is not None]


def _period(start: float, members: list[Judged]) -> Period:
    return Period(
        start=start,
        requests=len(members),
        hit_rate=hit_rate(members),
        cost_usd=sum(each.cost_usd or 0.0 for each in members),
        avoidable_usd=sum(each.avoidable_usd or 0.0 for each in members),
    )


def _add(total: Summary, judged: Judged) -> None:
    usage, price = judged.call.usage, judged.price
    seen = judged.call.observation
    total.requests_without_prompt += seen is None
    total.requests_tokenized += bool(seen and seen.outline.tokens)
    total.undiagnosed_tokens += judged.undiagnosed_tokens
    total.lost_tokens += judged.miss.lost_tokens if judged.miss else 0
    total.avoidable_usd = plus(total.avoidable_usd, judged.avoidable_usd)
    if usage is None:
        total.requests_without_usage += 1
        total.estimated_usd = plus(total.estimated_usd, judged.cost_usd)
        return
    prompt = usage.prompt
    total.requests_without_reads += usage.read is None
    total.prompt_tokens += prompt
    total.read_tokens += usage.read or 0
    total.written_tokens += usage.all_written
    total.output_tokens += usage.output or 0
    total.spent_usd = plus(total.spent_usd, judged.cost_usd)
    if price and usage.read is not None:
        total.saved_usd = plus(total.saved_usd, prompt * price.input - price.input_cost(usage))
