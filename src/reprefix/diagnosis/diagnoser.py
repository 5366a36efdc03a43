"""Replays requests through the model of a cache, and explains what each could have read and did not."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from reprefix.chat.request import Request
from reprefix.chat.usage import Usage
from reprefix.diagnosis.causes import Miss
from reprefix.diagnosis.divergence import Divergences
from reprefix.diagnosis.entries import LEAST_TOKENS, overtook, refused_hit, unread_prefix
from reprefix.diagnosis.history import History, Known, Visit
from reprefix.diagnosis.observation import Observation, sketches
from reprefix.providers import Cache, Chain, Rulebook, Rules
from reprefix.providers.cache import Write
from reprefix.providers.outline import outline
from reprefix.providers.recent import Recent

_SYMPTOMS = ("breakpoint_misplaced", "below_minimum")  # of a change in content, where there is one
_NEED_MARKERS = ("breakpoint_misplaced", "lookback_exceeded", "unexplained")
_CACHE_FAULTS = (*_NEED_MARKERS, "expired", "concurrent_write")


class Diagnosis(Struct, frozen=True, gc=False):
    prompt_tokens: int
    predicted: Usage  # by the rules alone: logged reads and writes play no part in it
    repeated_tokens: int  # the longest prefix that the same cache had been sent before
    pause_s: float | None  # since then
    write: Write
    miss: Miss | None


class Diagnoser:
    """`observations` are in order of start. `load` gives the request of the one at an index."""

    def __init__(self, observations: Sequence[Observation], load: Callable[[int], Request]) -> None:
        self._observations = observations
        self._cache = Cache()
        self._history = History()
        self._divergences = Divergences(observations, load)
        self._rates: Recent[int] = Recent(100_000)
        self._now = 0.0

    def diagnose(self, index: int, rules: Rules) -> Diagnosis:
        """Call this for each index in turn. A request without a time follows the last one's reply at once."""
        seen = self._observations[index]
        timed = seen.start is not None
        self._now = now = self._now if seen.start is None else seen.start
        chain = Chain(
            seen.outline,
            rules,
            (seen.model, seen.tenant, seen.host),
            seen.usage.prompt if seen.usage else None,
        )
        assumed = _assume_markers(chain, seen)
        visit = Visit(index, seen, now, chain.total, len(chain.finest[0]))
        known = self._history.known(chain)
        plan = self._cache.plan(chain, now)
        predicted = _after_whole_prompt(plan.usage, chain, known)
        miss = self._explain(visit, chain, known, predicted.read or 0)
        miss = miss and _as_far_as_shown(miss, seen, rules, assumed)
        readable_after_s = 0.0 if rules.shares_in_flight and seen.ttft_s else seen.first_token_s
        write = self._cache.commit(chain, now, plan, readable_after_s if timed else 0.0)
        self._history.add(visit, chain)
        pause_s = now - known.earlier.time if known.earlier and timed else None
        return Diagnosis(chain.total, predicted, known.tokens, pause_s, write, miss)

    def _explain(self, visit: Visit, chain: Chain, known: Known, predicted: int) -> Miss | None:
        usage = visit.observation.usage
        read = predicted if usage is None or usage.read is None else usage.read
        per_minute = self._count(visit, chain)
        raced = overtook(visit, known)
        visit.read_unwritten = read - known.tokens >= LEAST_TOKENS or (raced and read >= known.tokens / 2)
        if chain.total - read < LEAST_TOKENS or raced:
            return None
        unread = refused_hit(chain, visit, known, predicted, read, per_minute)
        if unread is None:
            unread = unread_prefix(self._cache, chain, visit, known, max(read, predicted))
        if chain.total < chain.rules.minimum_tokens:
            return unread
        if chain.total - known.tokens < LEAST_TOKENS and not (unread and unread.cause in _SYMPTOMS):
            return unread
        first_new = bisect_right(chain.tokens, known.tokens) if chain.outline.blocks else known.position + 1
        likes = self._history.likenesses(visit, first_new, known)
        changed = self._divergences.explain(visit, chain, known, read, likes) if likes else None
        if unread is None or changed is None:
            return unread or changed
        # Of two faults, name the one that lost more. No marker at all would have lost everything.
        if unread.cause in _SYMPTOMS:
            return changed
        if unread.cause == "no_breakpoint" or 2 * unread.lost_tokens >= changed.lost_tokens:
            return unread
        return replace(changed, lost_tokens=changed.lost_tokens - unread.lost_tokens)

    def _count(self, visit: Visit, chain: Chain) -> int:
        """How many requests this minute has had with this one's opening and key, where the provider minds."""
        if chain.rules.key != "routes" or visit.observation.start is None:
            return 0
        key = (*chain.finest[0][1:2], visit.time // 60)
        count = (self._rates.get(key) or 0) + 1
        self._rates.store((key,), count)
        return max(count, self._rates.get((*key[:-1], key[-1] - 1)) or 0)


def diagnose(
    requests: Iterable[Request], *, times: Iterable[float] | None = None, rules: Rules | None = None
) -> list[Diagnosis]:
    """Diagnose requests in the order given. Without `times`, nothing expires and nothing races."""
    requests, book = list(requests), Rulebook()
    ruled = [rules or book.find(request.model) or book.named("self-hosted") for request in requests]
    starts = [None] * len(requests) if times is None else list(times)
    observations = []
    for request, its_rules, start in zip(requests, ruled, starts, strict=True):
        shape = outline(request, its_rules)
        sketched = sketches(request, shape)
        observations.append(Observation(outline=shape, sketches=sketched, model=request.model, start=start))
    diagnoser = Diagnoser(observations, requests.__getitem__)
    return [diagnoser.diagnose(index, its_rules) for index, its_rules in enumerate(ruled)]


def _after_whole_prompt(planned: Usage, chain: Chain, known: Known) -> Usage:
    """A hit on all of an earlier prompt is as long as that one was. Some caches keep its reply too."""
    if not (planned.read and known.extends and known.earlier and chain.outline.blocks):
        return planned
    earlier, outline, rules = known.earlier.observation, chain.outline, chain.rules
    end = len(earlier.outline.segments.ids)
    if (
        rules.unsettled_tokens
        or planned.read + rules.block_tokens <= known.tokens
        or outline.segments.ids[:end] != earlier.outline.segments.ids
    ):
        return planned
    read = known.earlier.tokens
    if rules.caches_replies and outline.replies[end : end + 1] == b"\1":
        last = outline.replies.find(0, end)
        reply = chain.tokens[last - 1 if last > 0 else -1] - chain.tokens[end - 1]
        read += min(2 * reply, (earlier.usage and earlier.usage.output) or reply)  # thinking is not sent back
    read = min(read, chain.total - 1)
    read -= read % rules.block_tokens
    return Usage(fresh=chain.total - read, read=read) if read >= rules.minimum_tokens else planned


def _assume_markers(chain: Chain, seen: Observation) -> bool:
    """Where a log may have dropped the markers, assume the usual two."""
    if seen.markers_kept or chain.markers or chain.outline.blocks:
        return False
    places = (chain.outline.segments.starts[2] - 1, len(chain) - 1)
    chain.markers = {at: chain.rules.default.seconds for at in places if at >= 0}
    return True


def _as_far_as_shown(miss: Miss, seen: Observation, rules: Rules, assumed: bool) -> Miss | None:
    """Drop a verdict that rests on markers or text which the log does not hold."""
    usage = seen.usage
    if assumed and usage and rules.matching == "breakpoints":
        if usage.read == usage.written == usage.all_written == 0 and miss.cause in _CACHE_FAULTS:
            detail = "The provider neither read nor wrote anything."
            return replace(miss, cause="no_breakpoint", detail=detail, pause_s=None)
        if usage.written_long and miss.cause == "expired" and (miss.pause_s or 0) <= rules.longest.seconds:
            return None
    unproven = (assumed and miss.cause in _NEED_MARKERS) or (
        miss.cause == "unexplained" and not seen.text_kept
    )
    return None if unproven else miss
