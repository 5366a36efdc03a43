"""What counts and times alone can prove about a conversation whose prompts are not in the log."""

from collections.abc import Mapping
from functools import partial

from msgspec import Struct

from reprefix.audit.calls import Call
from reprefix.chat.usage import Usage
from reprefix.diagnosis import Cause, Miss
from reprefix.diagnosis.entries import expiry
from reprefix.providers import Rules

_LEAST_LOST, _LEAST_SHARE = 1024, 0.1

_VERDICTS: Mapping[str, Cause] = {
    "model_changed": "model_changed",
    "tools_changed": "tools_changed",
    "system_changed": "content_changed",
    "messages_changed": "history_rewritten",
    "input_changed": "history_rewritten",
    "context_compacted": "history_rewritten",
    "prompt_cache_key_changed": "routed_elsewhere",
    "text_format_changed": "setting_changed",
    "reasoning_effort_changed": "setting_changed",
    "verbosity_changed": "setting_changed",
    "service_tier_changed": "setting_changed",
}


class Step(Struct, frozen=True, gc=False):
    """From one call of a conversation to the next."""

    pause_s: float | None = None
    miss: Miss | None = None
    undiagnosed_tokens: int = 0


class _Turn(Struct, frozen=True, gc=False):
    index: int
    call: Call
    cached: int
    ttl_s: float


class Sessions:
    def __init__(self) -> None:
        self._last: dict[str, _Turn] = {}

    def step(self, index: int, call: Call, rules: Rules) -> Step:
        usage = call.usage
        if not call.chain or usage is None or usage.read is None:
            return Step()
        last = self._last.get(call.chain)
        ttl_s = (rules.longest if usage.written_long else rules.default).seconds
        cached = usage.prompt if rules.matching == "prefix" else usage.read + usage.all_written
        self._last[call.chain] = _Turn(
            index, call, cached, last.ttl_s if last and not usage.all_written else ttl_s
        )
        if last is None:
            return Step()
        pause_s = None if call.start is None or last.call.start is None else call.start - last.call.start
        lost = _lost(call, usage, last)
        if lost < max(_LEAST_LOST, _LEAST_SHARE * usage.prompt):
            return Step(pause_s)
        miss = _proven(call, last, lost, pause_s, rules)
        return Step(pause_s, miss, 0 if miss else lost)


def _lost(call: Call, usage: Usage, last: _Turn) -> int:
    """A prompt that was summarized, or has shrunk, is not known to repeat the last one."""
    lost = min(last.cached, usage.prompt) - (usage.read or 0)
    if call.verdict and call.verdict.reason in _VERDICTS and call.verdict.missed_tokens:
        return 0 if call.compacted else min(lost, call.verdict.missed_tokens)
    return 0 if call.compacted or usage.prompt < (1 - _LEAST_SHARE) * last.cached else lost


def _proven(call: Call, last: _Turn, lost: int, pause_s: float | None, rules: Rules) -> Miss | None:
    miss = partial(Miss, lost_tokens=lost, earlier=last.index)
    if pause_s is not None and pause_s > last.ttl_s:
        return expiry(lost, last.index, pause_s, last.ttl_s, rules)
    if call.model != last.call.model:
        return miss(cause="model_changed", path="model", before=last.call.model, after=call.model)
    if call.verdict and call.verdict.reason in _VERDICTS:
        return miss(cause=_VERDICTS[call.verdict.reason], detail=f"The provider says {call.verdict.reason}.")
    return None
