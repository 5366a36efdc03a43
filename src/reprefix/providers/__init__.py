"""Each provider's caching rules and prices, and the model of a cache that applies them."""

from reprefix.providers.cache import Cache, Markers, Outcome
from reprefix.providers.chain import Chain, estimate_tokens
from reprefix.providers.prices import Price, find_price, priced_models, tier_of
from reprefix.providers.rules import Lifetime, Rulebook, Rules

__all__ = [
    "Cache",
    "Chain",
    "Lifetime",
    "Markers",
    "Outcome",
    "Price",
    "Rulebook",
    "Rules",
    "estimate_tokens",
    "find_price",
    "priced_models",
    "tier_of",
]
