"""Taking a port, and running an app on it until told to stop."""

import asyncio
import errno
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from reprefix.errors import InvalidInputError

GRACE_S = 3.0


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, ahead of any slow start-up. Port 0 is any free one."""
    host = host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidInputError(f"port {port} is in use; choose another with --port") from error
        raise InvalidInputError(f"cannot listen on {host} port {port}: {error.strerror}") from error


def url_of(address: tuple[Any, ...]) -> str:
    """Where a client on this machine reaches a socket's address."""
    host, port, *_ = address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(app: web.Application, listener: socket.socket, **options: Any) -> AsyncIterator[str]:
    """Serve inside the block, and give the URL. A disconnect cancels its handler at once.

    Open requests get GRACE_S to end afterwards. `options` go to aiohttp's request handler.
    """
    logger = logging.getLogger(__name__)
    logger.addFilter(_is_our_fault)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=GRACE_S,
        access_log=None,  # a URL can hold a key
        logger=logger,
        **options,
    )
    with listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=1024).start()
            yield url_of(listener.getsockname())
        finally:
            await runner.cleanup()


def run(
    app: web.Application, listener: socket.socket, on_ready: Callable[[str], None], **options: Any
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` gets the URL once the app's start-up hooks have run."""

    async def until_signalled() -> None:
        stop = asyncio.Event()
        async with serving(app, listener, **options) as url:
            for number in (signal.SIGINT, signal.SIGTERM):
                with suppress(NotImplementedError):  # on Windows, Ctrl-C cancels this task instead
                    asyncio.get_running_loop().add_signal_handler(number, stop.set)
            on_ready(url)
            await stop.wait()

    asyncio.run(until_signalled())


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a client's malformed HTTP by quoting it, keys included."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
