"""What a tenant may lose on first writes, across all its models and shapes of prompt.

The unit is one whole request written in vain, which costs a quarter more than it had to.
"""

from collections.abc import Mapping

from reprefix.providers import Chain
from reprefix.providers.recent import Recent

_MOST = 9.0
_REFILL = 1 / 40  # by each request; so sixty lose at most 10.5 units, which is 4.4%


class Allowance:
    def __init__(self) -> None:
        self._left: Recent[float] = Recent(8_000)
        self._open: Recent[float] = Recent(24_000)  # the stake on each prefix that has not been read yet

    def earn(self, tenant: str, chain: Chain, hit: int) -> bool:
        """Count a request that reads up to `hit`, and say whether it may write on hope alone."""
        rules, left = chain.rules, self._left.get(tenant)
        left = _MOST if left is None else left + _REFILL
        if hit >= 0 and (won := self._open.get(chain.names[hit])):
            self._open.store((chain.names[hit],), 0.0)
            premium = rules.default.write - 1
            left += won * (rules.default.write - rules.read) / premium if premium > 0 else _MOST
        self._left.store((tenant,), min(left, _MOST))
        return left >= 1

    def spend(self, tenant: str, stakes: Mapping[int, float]) -> None:
        """`stakes` gives, for each prefix written, the share of the request that is at risk up to there."""
        for name, share in stakes.items():
            self._open.store((name,), share)
        left = (self._left.get(tenant) or 0.0) - max(stakes.values(), default=0.0)
        self._left.store((tenant,), max(0.0, left))
