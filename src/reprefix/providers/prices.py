"""What tokens cost: published prices from genai-prices, completed by the rules' multipliers."""

import re
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from reprefix.chat.usage import Receipt, Usage
from reprefix.providers.rules import Rules

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_STEP_S = 1800  # published prices change on the hour or the half hour
_TIER_TOKENS = 1000  # and long-context tiers start at whole thousands
_BATCH_DISCOUNT = 0.5  # where genai-prices has no batch price for the date
_US_ONLY_PREMIUM = 1.1


@dataclass(frozen=True, slots=True)
class Price:
    """Dollars for one token."""

    input: float
    output: float
    read: float
    write: float
    write_long: float

    @classmethod
    def from_rules(cls, rules: Rules, input: float = 1.0, output: float = 0.0) -> "Price":
        """Cache prices as the rules' multiples of `input`. By default, costs come out in uncached tokens."""
        return cls(
            input, output, input * rules.read, input * rules.default.write, input * rules.longest.write
        )

    def input_cost(self, usage: Usage) -> float:
        return (
            usage.fresh * self.input
            + (usage.read or 0) * self.read
            + (usage.written or 0) * self.write
            + (usage.written_long or 0) * self.write_long
        )

    def cost(self, usage: Usage) -> float:
        return self.input_cost(usage) + (usage.output or 0) * self.output


def find_price(
    model: str,
    rules: Rules,
    *,
    host: str = "",
    at: float | None = None,
    prompt_tokens: int = 0,
    tier: str | None = None,
) -> Price | None:
    """The price at epoch time `at` (by default now), or None for a model without a published one.

    `tier` is words, as `tier_of` gives them: "batch", "fast", "us" or a service tier such as "flex".
    """
    step = int((time.time() if at is None else at) // _STEP_S)
    return _price(model, rules, host, step, -(-prompt_tokens // _TIER_TOKENS), tier)


def tier_of(receipt: Receipt, batch: bool = False) -> str:
    """All that a reply says about its price. "us" is Anthropic's US-only inference."""
    return _words("batch" if batch else receipt.service_tier, receipt.speed, receipt.inference_geo)


@lru_cache(maxsize=64)
def _words(*words: str | None) -> str:
    return " ".join(filter(None, words))


def priced_models() -> list[str]:
    """The names of the first-party models that have a price, for suggestions."""
    from genai_prices.data_snapshot import get_snapshot

    vendors = ("anthropic", "openai", "google", "deepseek")
    return sorted(
        {m.id for vendor in get_snapshot().providers if vendor.id in vendors for m in vendor.models}
    )


@lru_cache(maxsize=4096)
def _price(model: str, rules: Rules, host: str, step: int, thousands: int, tier: str | None) -> Price | None:
    words = (tier or "").split()
    scale = 1e-6 * (_US_ONLY_PREMIUM if "us" in words else 1)
    if listed := rules.usd_per_million:
        return Price.from_rules(rules, listed.input * scale, listed.output * scale)
    info = _model_info(model, host, by_name=rules.provider != "self-hosted")
    if info is None:
        return None
    when = datetime.fromtimestamp(step * _STEP_S, UTC)
    standard = info.get_prices(when)
    context = {"processing" if word == "batch" else "service_tier": word for word in words[:1]}
    prices = info.get_prices(when, context | ({"speed": "fast"} if "fast" in words else {}))
    if "batch" in words and prices == standard:
        scale *= _BATCH_DISCOUNT

    def published(field: str) -> float | None:
        price = getattr(prices, field)
        return None if price is None else _at_length(price, thousands * _TIER_TOKENS) * scale

    input = published("input_mtok")
    if input is None:
        return None
    price = Price.from_rules(rules, input, published("output_mtok") or 0.0)
    # A host that publishes no price for reads, for a model without rules, gives no discount that we know of.
    read = published("cache_read_mtok") or (input if rules.provider == "self-hosted" else price.read)
    if not rules.marker_formats:  # a published "write" price is then for storage, or for another API
        return replace(price, read=read)
    write = published("cache_write_mtok") or price.write
    return replace(
        price, read=read, write=write, write_long=published("cache_write_1h_mtok") or price.write_long
    )


def _at_length(price: Any, prompt_tokens: int) -> float:
    passed = [tier.price for tier in getattr(price, "tiers", ()) if prompt_tokens > tier.start]
    return float(passed[-1] if passed else getattr(price, "base", price))


@lru_cache(maxsize=1024)
def _model_info(model: str, host: str, by_name: bool) -> "ModelInfo | None":
    """Ask the host's price list first. Behind a gateway, the model's name tells the vendor."""
    from genai_prices.data_snapshot import get_snapshot  # takes 0.1 s

    bare = model.rpartition("/")[2]
    attempts: list[tuple[str, str | None, str | None]] = [
        (name, None, f"https://{host}/") for name in (model, bare)
    ]
    if by_name:
        vendor = "aws" if re.search(r"\b(anthropic|amazon)\.", bare) else None
        attempts += [(bare, vendor, None), (bare.replace(".", "-").replace("@", "-"), None, None)]
    for name, provider, url in attempts:
        try:
            return get_snapshot().find_provider_model(name, None, provider, url)[1]
        except LookupError:
            continue
    return None
