"""The placement policy, as the proxy and the forecast both run it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from math import isfinite

from msgspec.structs import replace

from reprefix.chat.request import Document, Request
from reprefix.formats.documents import dig
from reprefix.placement.allowance import Allowance
from reprefix.placement.keys import Keys
from reprefix.placement.markers import Chooser, Terms, longest_lasting
from reprefix.placement.prewarm import is_prewarm
from reprefix.placement.reuse import Hope, Reuse, Stake
from reprefix.providers import Cache, Chain, Lifetime, Markers
from reprefix.providers.cache import breakpoints
from reprefix.providers.recent import Recent

MAX_ENTRIES = 60_000
_WORTH_WAITING_TOKENS = 512

Listener = Callable[[Chain, Markers, float], None]


@dataclass(frozen=True, slots=True)
class Placement:
    chain: Chain
    markers: Markers  # the client's and ours
    stakes: Sequence[Stake] = ()
    added: Mapping[int, Lifetime] = field(default_factory=dict)
    fields: Document = field(default_factory=dict)  # to set at the top of the body
    hit: int = -1  # the position that its markers should read


class Placer:
    """`cache` is what we believe the providers hold. `listeners` hear what another proxy can `replay`."""

    def __init__(self) -> None:
        self.cache = Cache(MAX_ENTRIES)
        self.listeners: list[Listener] = []
        self._reuse = Reuse()
        self._allowance = Allowance()
        self._keys = Keys()
        self._unanswered: Recent[Sequence[Stake]] = Recent(2_000)

    def place(self, request: Request, chain: Chain, tenant: str, now: float) -> Placement:
        """Decide for a request that is about to leave, and learn from it."""
        rules = chain.rules
        untouched = Placement(chain, chain.markers)
        # Of a prompt that continues stored state we see only the tail; a client's own ping is not reuse.
        if not len(chain) or chain.outline.stored_state or is_prewarm(request):
            return untouched
        if request.format in rules.marker_formats:
            return self._mark(request, chain, tenant, now)
        takes_key = rules.key == "routes" and isfinite(rules.overflow_per_minute)
        takes_key &= request.format in ("chat", "responses") and "prompt_cache_key" not in request.settings
        if takes_key and chain.total >= rules.minimum_tokens:
            return Placement(
                chain, {}, fields={"prompt_cache_key": self._keys.choose(request, chain, tenant, now)}
            )
        return untouched

    def cold_writes(self, placement: Placement, now: float) -> list[int]:
        """The prefixes that this request writes and that another would do well to wait for."""
        chain = placement.chain
        warm = self.cache.peek(chain, now, placement.markers).read or 0
        names, tokens = chain.finest
        first = bisect_left(tokens, max(warm + _WORTH_WAITING_TOKENS, chain.rules.minimum_tokens))
        if chain.rules.matching == "prefix":
            return [] if chain.outline.stored_state else names[first:]
        return [names[at] for at in breakpoints(chain, placement.markers) if at >= first]

    def confirm(self, placement: Placement, sent_at: float) -> None:
        """The provider has begun to answer, so what the request wrote can be read."""
        self.cache.send(placement.chain, sent_at, placement.markers, readable_after_s=0)
        for listener in self.listeners:
            listener(placement.chain, placement.markers, sent_at)

    def abandon(self, placement: Placement) -> None:
        """The request failed before its response began, so sending it again is no sign of reuse."""
        if placement.stakes:
            self._unanswered.store(placement.chain.names[-1:], placement.stakes)

    def replay(self, chain: Chain, markers: Markers, sent_at: float) -> None:
        """Learn from a request that another proxy sent."""
        if chain.rules.marker_formats and len(chain) and not chain.outline.stored_state:
            self._reuse.see(chain, sent_at)
        self.cache.send(chain, sent_at, markers, readable_after_s=0)

    def _mark(self, request: Request, chain: Chain, tenant: str, now: float) -> Placement:
        options = dig(request.body, "prompt_cache_options") or {}
        automatic = chain.outline.message_ends[-1:]
        hit = self.cache.longest(chain, now)
        hope: Hope = "all" if self._allowance.earn(tenant, chain, hit) else "conversations"
        if request.markers and not automatic:
            hope = "none"  # the client knows its traffic: past its markers, only evidence makes us write
        stakes = self._take_unanswered(chain) or self._reuse.see(chain, now, hope)
        opted_out = options.get("mode") == "explicit" and not request.markers
        if not stakes or opted_out:
            return Placement(chain, chain.markers)
        asked = dict.fromkeys(automatic if options.keys() & {"mode", "ttl"} else (), chain.outline.ttl_s)
        rules = chain.rules
        longest = rules.default if request.format == "chat" else rules.longest
        terms = Terms(asked | chain.markers, rules.max_markers - len(request.markers), longest)
        choice = Chooser(chain, stakes, terms, hit, longest_lasting(chain, self.cache, now)).choose()
        written = {*choice.added, *(automatic if choice.automatic else ())}
        self._allowance.spend(tenant, _bets(chain, stakes, written, max((hit, *terms.fixed))))

        fields = {}
        if automatic and not choice.automatic:
            fields["prompt_cache_options"] = options | {"mode": "explicit"}
            chain = in_explicit_mode(chain)
        markers = chain.markers | {at: lifetime.seconds for at, lifetime in choice.added.items()}
        return Placement(chain, markers, stakes, choice.added, fields, hit)

    def _take_unanswered(self, chain: Chain) -> Sequence[Stake] | None:
        if stakes := self._unanswered.get(chain.names[-1]):
            self._unanswered.store(chain.names[-1:], ())
        return stakes


def _bets(chain: Chain, stakes: Sequence[Stake], written: set[int], covered: int) -> dict[int, float]:
    """The new prefixes that we write without proof, each with its share of the request's cost."""
    start = chain.tokens[covered] if covered >= 0 else 0
    cost = chain.total - start * (1 - chain.rules.read)
    unproven = (stake.position for stake in stakes if not stake.proven and stake.position > covered)
    return {chain.names[at]: (chain.tokens[at] - start) / cost for at in unproven if at in written}


def in_explicit_mode(chain: Chain) -> Chain:
    """The same prompt without the marker that OpenAI places by itself."""
    chain = copy(chain)
    chain.outline = replace(chain.outline, message_ends=())
    return chain
