"""What a miss cost beyond the price of avoiding it."""

import math

from reprefix.chat.usage import Usage
from reprefix.diagnosis import Miss
from reprefix.providers import Price, Rules


def avoidable_usd(
    miss: Miss, usage: Usage, price: Price, rules: Rules, pause_s: float, unwritten: int
) -> float:
    """`pause_s` is the time since the earlier request, and `unwritten` what that one still had to write."""
    lost = miss.lost_tokens
    instead = max(lost, rules.minimum_tokens if miss.cause == "below_minimum" else 0) * price.read
    instead += lost * _holding_price(pause_s, price, rules, bool(usage.written_long))
    if not usage.all_written:
        instead += unwritten * (price.write - price.input)
    return max(0.0, paid_usd(lost, usage, price) - instead)


def paid_usd(lost: int, usage: Usage, price: Price) -> float:
    """Lost tokens are the first that were not read, so they were billed as the request's writes begin."""
    long = min(lost, usage.written_long or 0)
    written = min(lost - long, usage.written or 0)
    return long * price.write_long + written * price.write + (lost - long - written) * price.input


def _holding_price(pause_s: float, price: Price, rules: Rules, already_long: bool) -> float:
    """For one token: renewing the entry through the pause, or the longer lifetime, whichever is cheaper."""
    lifetime = rules.longest if already_long else rules.default
    pings = math.ceil(pause_s / lifetime.seconds) - 1 if pause_s > lifetime.seconds else 0
    longer = price.write_long - price.write if pause_s <= rules.longest.seconds else math.inf
    return min(pings * price.read, longer)
