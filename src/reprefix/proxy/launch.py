"""Puts a proxy together from the command's options."""

import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path

from reprefix.errors import InvalidInputError
from reprefix.logs.record import Log
from reprefix.providers import priced_models
from reprefix.proxy.forwarding import Options, Proxy
from reprefix.proxy.upstream import Origin, Vendors, open_session, parse_base_url

_OPEN_FILES = 10_240  # two for each stream; a common default is 1,024


@asynccontextmanager
async def launch(
    urls: Sequence[str], options: Options, log_path: Path | None, say: Callable[[str], None]
) -> AsyncIterator[Proxy]:
    """With no `urls`, calls go to the vendors. `say` gets the summary at the end."""
    hosts = [parse_base_url(url).host or "" for url in urls]
    if len(urls) > 1:
        raise InvalidInputError("give one --upstream")
    _allow_open_files()
    priced_models()  # loads the prices now, not in the first request
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        log = stack.enter_context(closing(Log(log_path))) if log_path else None
        upstream = Origin(session, urls[0]) if urls else Vendors(session)
        proxy = Proxy(upstream, replace(options, upstream_host=hosts[0] if hosts else ""), log)
        yield proxy
        say(proxy.accounts.summary())


def _allow_open_files() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with suppress(ValueError, OSError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard)
                )
