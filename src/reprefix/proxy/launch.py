"""Puts a proxy together from the command's options."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path

from prometheus_client import Gauge

from reprefix.dispatch.shared import Feed, SharedBudget, connect
from reprefix.logs.record import Log
from reprefix.providers import priced_models
from reprefix.proxy.fleet import Fleet
from reprefix.proxy.fleet_state import share_placement
from reprefix.proxy.forwarding import Options, Proxy
from reprefix.proxy.upstream import Origin, Vendors, open_session, parse_base_url

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_OPEN_FILES = 10_240  # two for each stream; a common default is 1,024


@asynccontextmanager
async def launch(
    urls: Sequence[str],
    options: Options,
    log_path: Path | None,
    say: Callable[[str], None],
    state_url: str | None = None,
) -> AsyncIterator[Proxy]:
    """With no `urls`, calls go to the vendors. `say` gets the summary at the end."""
    hosts = [parse_base_url(url).host or "" for url in urls]
    options = replace(options, upstream_host=hosts[0] if hosts else "", shares_state=bool(state_url))
    priced_models()  # loads the prices now, not in the first request
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        log = stack.enter_context(closing(Log(log_path))) if log_path else None
        redis = await stack.enter_async_context(aclosing(connect(state_url))) if state_url else None
        budget = SharedBudget(options.keep_warm_usd_per_day, redis) if redis else None
        fleet = None
        if len(urls) > 1 or (urls and options.provider == "self-hosted"):
            fleet = Fleet(session, urls, lambda model: proxy.rules_for(model))
        proxy: Proxy = Proxy(
            fleet or (Origin(session, urls[0]) if urls else Vendors(session)), options, log, budget
        )
        if fleet:
            proxy.accounts.registry.register(fleet)
            await stack.enter_async_context(_running(fleet.watch()))
        if redis:
            await stack.enter_async_context(_running(_sharing(Feed(redis), proxy, fleet).run()))
        yield proxy
        say(proxy.accounts.summary())


def _sharing(feed: Feed, proxy: Proxy, fleet: Fleet | None) -> Feed:
    share_placement(proxy.placer, feed, proxy.keep_warm.schedule if proxy.keep_warm else None)
    if fleet:
        fleet.knowledge.share(feed)
    connected = Gauge(
        "reprefix_proxy_state_connected", "1 while Redis answers", registry=proxy.accounts.registry
    )
    connected.set_function(lambda: bool(feed.is_connected))
    return feed


@asynccontextmanager
async def _running(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def tune_process() -> None:
    """For a process that does nothing but run the proxy, once it has started."""
    # A request is thousands of objects without cycles, which would set off several collections.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with suppress(ValueError, OSError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard)
                )
