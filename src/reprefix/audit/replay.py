"""Takes the calls in order of start, and works out what each read, lost and cost."""

from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from reprefix.audit.calls import Call, Options
from reprefix.audit.costs import avoidable_usd
from reprefix.audit.sessions import Sessions
from reprefix.chat.usage import Usage
from reprefix.diagnosis import Diagnoser, Miss
from reprefix.logs.reading import reread
from reprefix.providers import Price, Rules, find_price
from reprefix.providers.cache import Write
from reprefix.providers.named import NamedCaches


class Judged(Struct, kw_only=True, gc=False):
    call: Call
    rules: Rules
    usage: Usage | None  # as logged, else as predicted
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
    def read(self) -> int:
        """As reported, else as predicted."""
        reported = self.call.usage.read if self.call.usage else None
        return (self.predicted_read or 0) if reported is None else reported

    @property
    def unread_written(self) -> int:
        """Known once the whole log has been replayed."""
        if self.write is None or self.usage is None or not self.usage.all_written:
            return 0
        end = (self.usage.read or 0) + self.usage.all_written
        return max(0, min(self.usage.all_written, end - self.write.read_to))


class Replay:
    def __init__(self, calls: Sequence[Call], options: Options) -> None:
        self.judged: list[Judged] = []
        self.named = NamedCaches()
        self.creation_usd = 0.0  # of the named caches
        self._calls = calls
        self._rules = cache(options.rules)
        self._shown: list[int] = []  # for each call with a prompt, its index among the judged
        self._sessions = Sessions()
        self._diagnoser = Diagnoser(
            [call.observation for call in calls if call.observation],
            lambda index: reread(self.judged[self._shown[index]].call.origin),
        )

    def __iter__(self) -> Iterator[Judged]:
        for call in self._calls:
            rules = self._rules(call.model, call.host)
            if call.operation != "generate":
                self._manage_cache(call, rules)
                continue
            judged = Judged(call=call, rules=rules, usage=call.usage)
            self.judged.append(judged)
            (self._with_prompt if call.observation else self._without_prompt)(judged)
            self._price(judged)
            yield judged

    def _with_prompt(self, judged: Judged) -> None:
        self._shown.append(len(self.judged) - 1)
        found = self._diagnoser.diagnose(len(self._shown) - 1, judged.rules)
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
        judged.pause_s, judged.miss, judged.undiagnosed_tokens = (
            step.pause_s,
            step.miss,
            step.undiagnosed_tokens,
        )

    def _price(self, judged: Judged) -> None:
        call, usage, miss = judged.call, judged.usage, judged.miss
        judged.price = price = _price_of(call, judged.rules, usage) if usage else None
        judged.cost_usd = price.cost(usage) if price and usage else None
        if miss and price and usage:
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
            price = _price_of(call, rules, call.usage)
            self.creation_usd += call.usage.prompt * price.input if price else 0.0


def _price_of(call: Call, rules: Rules, usage: Usage) -> Price | None:
    return find_price(
        call.model, rules, host=call.host, at=call.start, prompt_tokens=usage.prompt, tier=call.tier
    )
