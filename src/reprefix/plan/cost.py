"""What a prefix costs by the day: uncached, under each lifetime, kept warm, stored, or fine-tuned away.

Requests are taken to arrive at random (a Poisson process), and a hit renews its entry. So a request hits
when the one before it came within the lifetime.
"""

import math
from dataclasses import dataclass

from reprefix.errors import InvalidInputError
from reprefix.plan.names import suggestion
from reprefix.providers import Lifetime, Price, Rulebook, Rules, find_price, priced_models

DAYS_A_YEAR = 365
_DAY_S = 86_400
_PING_AFTER = 0.9  # of the lifetime


@dataclass(frozen=True, slots=True)
class Traffic:
    prefix_tokens: int
    requests_per_day: int
    prefixes: int = 1  # the requests fall evenly on this many different prefixes

    def share_of_gaps_under(self, seconds: float) -> float:
        return -math.expm1(-seconds * self.requests_per_day / self.prefixes / _DAY_S)

    def daily(self, usd_per_token: float) -> float:
        return usd_per_token * self.prefix_tokens * self.requests_per_day


@dataclass(frozen=True, slots=True)
class Strategy:
    name: str
    hit_rate: float
    usd_per_day: float
    break_even_hit_rate: float | None = None  # below these, it costs more than no caching
    break_even_requests_per_day: float | None = None
    storage_usd_per_day: float = 0.0  # part of `usd_per_day`


@dataclass(frozen=True, slots=True)
class FineTuning:
    usd_per_day: float  # for the rest of the prefix, cached in the cheapest way
    saved_usd_per_day: float  # beside the cheapest way to cache the whole prefix
    payback_days: float | None  # None: never


@dataclass(frozen=True, slots=True)
class Estimate:
    """The cached figures are those of the first strategy, which is the provider's default."""

    uncached_usd_per_day: float
    cached_usd_per_day: float
    uncached_usd_per_year: float
    cached_usd_per_year: float
    hit_rate: float
    strategies: list[Strategy]
    fine_tuning: FineTuning | None = None

    @property
    def least_usd_per_day(self) -> float:
        return min(self.uncached_usd_per_day, *(strategy.usd_per_day for strategy in self.strategies))


def rules_and_price(
    book: Rulebook, model: str, prefix_tokens: int, usd_per_million: float | None = None
) -> tuple[Rules, Price]:
    """A model's rules and prices. `usd_per_million` replaces its input price, and scales the others."""
    model = "-".join(model.lower().split())
    rules = book.find(model)
    if rules and usd_per_million is not None:
        return rules, Price.from_rules(rules, usd_per_million / 1e6)
    if rules and (price := find_price(model, rules, prompt_tokens=prefix_tokens)):
        return rules, price
    known = [name for name in priced_models() if book.find(name)]
    lack = (
        f"no price is known for {model!r}: give --input-price"
        if rules
        else f"no caching rules are known for {model!r}: add them with --rules"
    )
    raise InvalidInputError(lack + suggestion(model, known))


def estimate(traffic: Traffic, rules: Rules, price: Price, hit_rate: float | None = None) -> Estimate:
    """A measured `hit_rate` replaces the one expected of the provider's default lifetime."""
    found = _strategies(traffic, rules, price, hit_rate)
    uncached, cached = traffic.daily(price.input), found[0].usd_per_day
    return Estimate(uncached, cached, uncached * DAYS_A_YEAR, cached * DAYS_A_YEAR, found[0].hit_rate, found)


def fine_tuning(base: Estimate, tuned: Estimate, training_usd: float) -> FineTuning:
    """Each side is cached in its cheapest way."""
    saved = base.least_usd_per_day - tuned.least_usd_per_day
    return FineTuning(tuned.least_usd_per_day, saved, training_usd / saved if saved > 0 else None)


def _strategies(traffic: Traffic, rules: Rules, price: Price, hit_rate: float | None) -> list[Strategy]:
    if traffic.prefix_tokens < rules.minimum_tokens:
        return [
            Strategy(
                f"none: under the minimum of {rules.minimum_tokens:,} tokens", 0.0, traffic.daily(price.input)
            )
        ]
    default, longest = rules.default, rules.longest
    in_time = traffic.share_of_gaps_under(default.seconds)
    hit_rate = in_time if hit_rate is None else hit_rate
    # What a measured rate loses beyond expiry, no longer life wins back.
    repeating = min(1.0, hit_rate / in_time)
    found = [_with_lifetime(traffic, price, default, price.write, hit_rate)]
    if longest.seconds > default.seconds:
        longer = max(hit_rate, repeating * traffic.share_of_gaps_under(longest.seconds))
        found.append(_with_lifetime(traffic, price, longest, price.write_long, longer))
    if not rules.best_effort and math.isfinite(default.seconds):
        found.append(_kept_warm(traffic, price, default, repeating))
    if rules.explicit_caches:
        found.append(_stored(traffic, price, rules.storage_usd_per_million_hour))
    return found


def _with_lifetime(
    traffic: Traffic, price: Price, lifetime: Lifetime, write: float, hit_rate: float
) -> Strategy:
    name = f"{lifetime.name} entries"
    cost = traffic.daily(hit_rate * price.read + (1 - hit_rate) * write)
    if price.read >= price.input:
        return Strategy(name, hit_rate, cost)
    break_even = max(0.0, write - price.input) / (write - price.read)
    requests = abs(math.log1p(-break_even)) / lifetime.seconds * _DAY_S * traffic.prefixes
    return Strategy(name, hit_rate, cost, break_even, requests)


def _kept_warm(traffic: Traffic, price: Price, lifetime: Lifetime, hit_rate: float) -> Strategy:
    """A ping reads the entry each time that a gap nearly outlasts it."""
    pings_per_request = 1 / traffic.share_of_gaps_under(_PING_AFTER * lifetime.seconds) - 1
    cost = traffic.daily((hit_rate + pings_per_request) * price.read + (1 - hit_rate) * price.write)
    return Strategy(f"{lifetime.name} entries, kept warm", hit_rate, cost)


def _stored(traffic: Traffic, price: Price, usd_per_million_hour: float) -> Strategy:
    storage = traffic.prefixes * traffic.prefix_tokens * usd_per_million_hour * 24 / 1e6
    saving = traffic.prefix_tokens * (price.input - price.read)
    cost = traffic.daily(price.read) + storage
    return Strategy("explicit cache", 1.0, cost, None, storage / saving if saving > 0 else None, storage)
