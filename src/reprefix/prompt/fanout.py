"""Sends many requests so that one warms their shared prefix before the rest."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from reprefix.dispatch.holdback import DEFAULT_WAIT_S, HoldBack
from reprefix.formats.arguments import parse_arguments
from reprefix.prompt.builder import RULES
from reprefix.providers import Chain
from reprefix.providers.cache import breakpoints

Reply = TypeVar("Reply")


async def fan_out(
    send: Callable[..., Awaitable[Reply]],
    requests: Iterable[Mapping[str, Any]],
    *,
    max_wait_s: float = DEFAULT_WAIT_S,
) -> list[Reply]:
    """Await `send(**request)` for each request, and give the replies in order.

    Of the requests on one prefix, the first goes alone. The rest follow when its `send` returns or fails, or
    after `max_wait_s`. If one fails, the others are cancelled and its error is raised.
    """
    requests = list(requests)
    written = [_written_prefixes(request) for request in requests]
    uses = Counter(prefix for prefixes in written for prefix in prefixes)
    hold, warm = HoldBack(max_wait_s), set()

    async def one(request: Mapping[str, Any], prefixes: list[Any]) -> Reply:
        shared = [prefix for prefix in prefixes if uses[prefix] > 1]
        await hold.wait(shared)
        with hold.lead(prefix for prefix in shared if prefix not in warm) as begun:
            reply = await send(**request)
            warm.update(shared)
            begun()
        return reply

    tasks = [asyncio.ensure_future(one(*each)) for each in zip(requests, written, strict=True)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _written_prefixes(arguments: Mapping[str, Any]) -> list[int]:
    request = parse_arguments(arguments)
    chain = Chain.of(request, RULES.find(request.model) or RULES.named("self-hosted"))
    if chain.rules.matching != "prefix":
        return [chain.names[position] for position in sorted(breakpoints(chain, chain.markers))]
    least = max(chain.rules.minimum_tokens, 256)  # a shorter prefix is not worth a wait
    return [name for name, tokens in zip(*chain.finest, strict=True) if tokens >= least]
