"""Why a prefix that the same cache had been sent before was not read from it."""

from functools import partial

from reprefix.diagnosis.causes import Miss, format_duration
from reprefix.diagnosis.history import Known, Visit
from reprefix.providers import Cache, Chain, Rules
from reprefix.providers.cache import Entry, breakpoints

LEAST_TOKENS = 100  # a smaller loss is within the error of the estimates
_LEAST_SHORT = 256  # shorter instructions were never meant to be cached
_PINGED_LIFETIMES = 10  # past about this many, pings cost more than a new write
_LEAST_UNMARKED = 512  # a tail that is left unmarked behind a hit is a fault from this length on
_TOO_EARLY = "The reply to the request that was writing it had not begun."


def is_material(lost: int, chain: Chain, share: float = 0.02, least: int = LEAST_TOKENS) -> bool:
    rounding = 2 * chain.rules.block_tokens if chain.outline.blocks else 0
    return lost >= max(least + rounding, share * chain.total)


def unread_prefix(cache: Cache, chain: Chain, visit: Visit, known: Known, read: int) -> Miss | None:
    """Call this before the request is sent to the cache."""
    if known.earlier is None or known.tokens - read < LEAST_TOKENS:
        return None
    rules, pause_s = chain.rules, visit.time - known.earlier.time
    miss = partial(Miss, lost_tokens=known.tokens - read, earlier=known.earlier.index)
    asked = bool(chain.markers or chain.outline.message_ends)
    if known.tokens < rules.minimum_tokens:
        detail = f"About {known.tokens:,} tokens repeat, and this model caches from {rules.minimum_tokens:,}."
        return miss(cause="below_minimum", detail=detail) if _meant_to_be_cached(chain, known) else None
    if not is_material(known.tokens - read, chain):
        return None
    if not asked and not chain.outline.blocks:
        return miss(cause="no_breakpoint", detail="The request has no cache marker.")
    position, entry = _nearest_entry(cache, chain, known)
    if entry and is_material(lost := min(entry.tokens, known.tokens) - read, chain):
        if entry.expires_at < visit.time:
            pause_s = visit.time - entry.expires_at + entry.ttl_s
            return expiry(lost, known.earlier.index, pause_s, entry.ttl_s, rules)
        if visit.time < entry.write.readable_at:
            return miss(cause="concurrent_write", lost_tokens=lost, detail=_TOO_EARLY)
        if not cache.is_live(chain.finest[0][position], visit.time):
            return miss(
                cause="evicted", lost_tokens=lost, detail="More was stored since than the cache holds."
            )
        if later := [at for at in breakpoints(chain, chain.markers) if at > position]:
            gap = min(later) - position
            detail = f"It lies {gap} blocks before the next marker, which checks {rules.lookback}."
            return miss(cause="lookback_exceeded", lost_tokens=lost, detail=detail)
    if chain.outline.blocks or pause_s > rules.longest.seconds:
        return None
    if read and not is_material(known.tokens - read, chain, 0.1, _LEAST_UNMARKED):
        return None
    return miss(
        cause="breakpoint_misplaced",
        detail=f"About {known.tokens:,} tokens repeat, with no entry at their end.",
    )


def refused_hit(
    chain: Chain, visit: Visit, known: Known, predicted: int, read: int, per_minute: int
) -> Miss | None:
    """The model of the cache gave a hit that the provider did not."""
    rules, lost = chain.rules, min(predicted, known.tokens) - read
    share = 0.1 if not read else 0.5 if rules.best_effort else 0.25  # a hit that is a little short is no miss
    if known.earlier is None or not is_material(lost, chain, share):
        return None
    miss = partial(Miss, lost_tokens=lost, earlier=known.earlier.index)
    if rules.shares_in_flight and _overlaps(visit, known.earlier) and not _had_read(known):
        return miss(cause="concurrent_write", detail=_TOO_EARLY)
    if per_minute > rules.overflow_per_minute:
        return miss(
            cause="routed_elsewhere",
            detail=f"Past about {rules.overflow_per_minute:g} requests a minute on one prefix and key, "
            "the provider spreads them over more machines.",
            remedy="Spread this prefix over several values of prompt_cache_key. `reprefix proxy` does so.",
        )
    if rules.provider == "self-hosted" and (others := visit.index - known.earlier.index - 1):
        return miss(cause="evicted", detail=f"Requests in between: {others:,}.")
    return miss(cause="unexplained")


def overtook(visit: Visit, known: Known) -> bool:
    """Whether it came just behind another and was served first, so that the other read what it wrote."""
    earlier = known.earlier
    return earlier is not None and _overlaps(visit, earlier) and earlier.read_unwritten and _had_read(known)


def _overlaps(visit: Visit, earlier: Visit) -> bool:
    timed = visit.observation.start is not None
    return timed and visit.time < earlier.time + earlier.observation.first_token_s


def _had_read(known: Known) -> bool:
    usage = known.earlier and known.earlier.observation.usage
    return bool(usage and (usage.read or 0) >= 0.9 * known.tokens)


def expiry(lost: int, earlier: int, pause_s: float, ttl_s: float, rules: Rules) -> Miss:
    detail = f"It was last used {format_duration(pause_s)} before, and lasts {format_duration(ttl_s)}."
    remedy = _longer_life(pause_s, rules)
    return Miss(
        cause="expired", lost_tokens=lost, earlier=earlier, detail=detail, pause_s=pause_s, remedy=remedy
    )


def _longer_life(pause_s: float, rules: Rules) -> str:
    longest = rules.longest
    if pause_s <= longest.seconds:
        field = "prompt_cache_retention" if rules.matching == "prefix" else "the marker's ttl"
        return f'Set {field} to "{longest.name}", or let `reprefix proxy` choose lifetimes.'
    if rules.explicit_caches:
        return "Keep the stable part in an explicit cache (cachedContents), which lasts as long as you ask."
    if rules.marker_formats and pause_s <= _PINGED_LIFETIMES * longest.seconds:
        return "Renew the entry through the pause, as `reprefix proxy --keep-warm USD_PER_DAY` does."
    return ""


def _meant_to_be_cached(chain: Chain, known: Known) -> bool:
    """A short prompt asks for caching, or its instructions repeat whole and are not far too short."""
    minimum, messages = chain.rules.minimum_tokens, chain.outline.segments.starts[2]
    if chain.markers and chain.total < minimum:
        return True
    return known.tokens >= max(
        min(minimum / 4, _LEAST_SHORT), 0.9 * chain.tokens[messages - 1] if messages else 0
    )


def _nearest_entry(cache: Cache, chain: Chain, known: Known) -> tuple[int, Entry | None]:
    names = chain.finest[0]
    entries = ((at, cache.entry(names[at])) for at in range(known.position, -1, -1))
    return next((found for found in entries if found[1]), (-1, None))
