"""The figures for the whole log, and over time."""

import math
from collections.abc import Sequence

from reprefix.audit.costs import paid_usd
from reprefix.audit.replay import Judged, Replay
from reprefix.audit.report import Period, Summary, total_usd

_PERIODS = 60
_STEPS_S = (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 7 * 86400)


def summarize(replay: Replay) -> Summary:
    judged = replay.judged
    logged = [each for each in judged if each.call.usage]
    observed = [each.call.observation for each in judged if each.call.observation]
    predicted = [each for each in judged if each.predicted_read is not None]
    predicted_prompt = sum(each.prompt for each in predicted)
    overhead = replay.named.storage_usd + replay.creation_usd
    times = _times(judged)
    return Summary(
        requests=len(judged),
        hit_rate=hit_rate(judged),
        predicted_hit_rate=sum(each.predicted_read or 0 for each in predicted) / predicted_prompt
        if predicted_prompt
        else None,
        spent_usd=total_usd([overhead or None, *(each.cost_usd for each in logged)]),
        saved_usd=total_usd([-overhead or None, *map(_saved_usd, logged)]),
        avoidable_usd=total_usd(each.avoidable_usd or 0.0 for each in judged if each.price),
        estimated_usd=total_usd(each.cost_usd for each in judged if not each.call.usage),
        storage_usd=replay.named.storage_usd,
        prompt_tokens=sum(each.prompt for each in logged),
        read_tokens=sum(each.read for each in logged if each.reports_reads),
        written_tokens=sum(each.written for each in logged),
        output_tokens=sum(each.usage.output or 0 for each in logged if each.usage),
        lost_tokens=sum(each.miss.lost_tokens for each in judged if each.miss),
        undiagnosed_tokens=sum(each.undiagnosed_tokens for each in logged),
        undiagnosed_usd=total_usd(_undiagnosed_usd(each) for each in logged if each.undiagnosed_tokens),
        requests_tokenized=sum(1 for seen in observed if seen.outline.tokens),
        requests_without_prompt=len(judged) - len(observed),
        requests_without_usage=len(judged) - len(logged),
        requests_without_reads=sum(1 for each in logged if not each.reports_reads),
        unpriced_models=sorted({each.call.model for each in judged if each.usage and not each.price}),
        first_time=min(times, default=None),
        last_time=max(times, default=None),
    )


def hit_rate(members: Sequence[Judged]) -> float | None:
    """Of the prompt tokens of the requests that report their reads."""
    prompt = sum(each.prompt for each in members if each.reports_reads)
    return sum(each.read for each in members if each.reports_reads) / prompt if prompt else None


def timeline(judged: Sequence[Judged]) -> list[Period]:
    """Equal stretches of time, or of requests where the log has no times."""
    times = _times(judged)
    if times:
        least = (max(times) - min(times)) / _PERIODS
        step = next((step for step in _STEPS_S if step >= least), math.ceil(least / 86400) * 86400)
        origin = min(times) // step * step
        places = ((each.call.start, each) for each in judged if each.call.start is not None)
    else:
        step, origin = max(1, math.ceil(len(judged) / _PERIODS)), 1
        places = ((number, each) for number, each in enumerate(judged, 1))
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


def _saved_usd(judged: Judged) -> float | None:
    price, usage = judged.price, judged.usage
    if not (price and usage and judged.reports_reads):
        return None
    return judged.prompt * price.input - price.input_cost(usage)


def _undiagnosed_usd(judged: Judged) -> float | None:
    lost, price, usage = judged.undiagnosed_tokens, judged.price, judged.usage
    return paid_usd(lost, usage, price) - lost * price.read if price and usage else None
