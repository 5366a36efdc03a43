"""Takes the calls in order of start, and works out what each read, lost and cost."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from reprefix.audit.calls import Call, Options
from reprefix.audit.costs import avoidable_usd
from reprefix.audit.sessions import Sessions
from reprefix.chat.usage import Usage
from reprefix.diagnosis import Diagnoser, Miss
from reprefix.logs.reading import reread
from reprefix.logs.tool_lists import ToolLists
from reprefix.providers import Price, Rules, find_price
from reprefix.providers.cache import Write
from reprefix.providers.named import NamedCaches

_PROGRESS_STEP = 256


class Judged(Struct, kw_only=True, gc=False):
    """Its counts are as reported, else as predicted."""

    call: Call
    rules: Rules
    template: int = 0
    usage: Usage | None
    prompt: int = 0
    read: int = 0
    written: int = 0
    reports_reads: bool = False
    price: Price | None = None
    cost_usd: float | None = None
    predicted_read: int | None = None
    repeated_tokens: int | None = None
    pause_s: float | None = None
    write: Write | None = None
    miss: Miss | None = None  # its `earlier` is an index among the judged
    avoidable_usd: float | None = None
    undiagnosed_tokens: int = 0

    @property
    def unread_written(self) -> int:
        """Known once the whole log has been replayed."""
        if self.write is None or not self.written:
            return 0
        return max(0, min(self.written, self.read + self.written - self.write.read_to))


class Replay:
    def __init__(self, calls: Sequence[Call], options: Options) -> None:
        self.judged: list[Judged] = []
        self.named = NamedCaches()
        self.creation_usd = 0.0  # of the named caches
        self._calls = calls
        self._rules = cache(options.rules)
        self._shown = array("I")  # for each call with a prompt, its index among the judged
        self._sessions = Sessions()

    def run(self, advance: Callable[[int], object]) -> None:
        tool_lists = ToolLists()
        diagnoser = Diagnoser(
            [call.observation for call in self._calls if call.observation],
            lambda index: reread(self.judged[self._shown[index]].call.origin, tool_lists),
        )
        for count, call in enumerate(self._calls, 1):
            if count % _PROGRESS_STEP == 0:
                advance(_PROGRESS_STEP)
            rules = self._rules(call.model, call.host)
            if call.operation != "generate":
                self._manage_cache(call, rules)
                continue
            judged = Judged(call=call, rules=rules, usage=call.usage)
            self.judged.append(judged)
            if call.observation:
                self._with_prompt(judged, diagnoser)
            else:
                self._without_prompt(judged)
            if judged.usage:
                self._account(judged, judged.usage)

    def _with_prompt(self, judged: Judged, diagnoser: Diagnoser) -> None:
        self._shown.append(len(self.judged) - 1)
        found = diagnoser.diagnose(len(self._shown) - 1, judged.rules)
        judged.usage = judged.usage or found.predicted
        judged.predicted_read, judged.repeated_tokens = found.predicted.read, found.repeated_tokens
        judged.pause_s, judged.write = found.pause_s, found.write
        if found.miss:
            judged.miss = replace(found.miss, earlier=self._shown[found.miss.earlier])

    def _without_prompt(self, judged: Judged) -> None:
        call = judged.call
        if call.cache_name:
            judged.predicted_read = self.named.tokens(call.cache_name)
            return
        step = self._sessions.step(len(self.judged) - 1, call, judged.rules)
        judged.pause_s, judged.miss = step.pause_s, step.miss
        judged.undiagnosed_tokens = step.undiagnosed_tokens

    def _account(self, judged: Judged, usage: Usage) -> None:
        call, miss = judged.call, judged.miss
        judged.prompt, judged.written = usage.prompt, usage.all_written
        judged.read = (judged.predicted_read or 0) if usage.read is None else usage.read
        judged.reports_reads = usage is call.usage and usage.read is not None
        judged.price = price = _price_of(call, judged.rules, judged.prompt)
        judged.cost_usd = price.cost(usage) if price else None
        if miss and price:
            earlier = self.judged[miss.earlier]
            pause_s = miss.pause_s or (call.start or 0) - (earlier.call.start or call.start or 0)
            unwritten = max(0, judged.read + miss.lost_tokens - (earlier.repeated_tokens or 0))
            unwritten = 0 if earlier.miss and earlier.miss.path else unwritten
            judged.avoidable_usd = avoidable_usd(miss, usage, price, judged.rules, pause_s, unwritten)

    def _manage_cache(self, call: Call, rules: Rules) -> None:
        now = call.start or 0.0
        if call.operation != "create_cache":
            ttl_s = 0.0 if call.operation == "delete_cache" else call.cache_ttl_s
            self.named.keep(call.cache_name, now, ttl_s)
        elif call.usage:
            self.named.create(call.cache_name, call.usage.prompt, rules, now, call.cache_ttl_s)
            price = _price_of(call, rules, call.usage.prompt)
            self.creation_usd += call.usage.prompt * price.input if price else 0.0


def _price_of(call: Call, rules: Rules, prompt: int) -> Price | None:
    return find_price(call.model, rules, host=call.host, at=call.start, prompt_tokens=prompt, tier=call.tier)
