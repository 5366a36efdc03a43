"""Starts the engine and the app, and stops them again."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web

from reprefix.engine.job import EVERYONE
from reprefix.engine.options import EngineOptions
from reprefix.errors import needing
from reprefix.logs.record import Log
from reprefix.server.app import build_app
from reprefix.server.relay import Relay
from reprefix.server.service import Service
from reprefix.server.shelf import Shelf
from reprefix.server.warming import read_warm_file, warm
from reprefix.web.gate import Gate
from reprefix.web.running import GRACE_S

if TYPE_CHECKING:
    from reprefix.engine.worker import Worker


@dataclass(frozen=True, slots=True)
class ServerOptions:
    engine: EngineOptions
    host: str = "127.0.0.1"
    keys: tuple[str, ...] = ()
    warm: Path | None = None
    log: Path | None = None


@contextmanager
def launch(
    options: ServerOptions, say: Callable[[str], None], clock: Callable[[], float] = time.time
) -> Iterator[web.Application]:
    """Whatever can be wrong with the options' files is found before the model loads."""
    with ExitStack() as stack:
        warmings = read_warm_file(options.warm) if options.warm else []
        log = stack.enter_context(closing(Log(options.log))) if options.log else None
        folder = options.engine.cache_dir
        named = Shelf(folder.expanduser() / "named") if folder else {}
        say(f"Loading {options.engine.model}")
        worker = stack.enter_context(closing(_load(options.engine)))
        say(f"Running on {worker.summary}")
        service = Service(worker, options.engine.model, named, clock)
        relay, gate = Relay(), Gate(options.host, options.keys)

        async def start(app: web.Application) -> None:
            if warmings:
                tokens = await warm(service, relay, warmings, gate.tenants or (EVERYONE,))
                say(f"Warmed {len(warmings)} prompts of {tokens:,} tokens in all")

        app = build_app(service, relay, gate, log)
        app.on_startup.append(start)
        app.on_shutdown.append(lambda app: _drain(worker))
        yield app


def _load(options: EngineOptions) -> "Worker":
    with needing("engine"):
        from reprefix.engine.worker import Worker
    return Worker(options)


async def _drain(worker: "Worker") -> None:
    """Short requests may finish. The rest then get their API's error, rather than a broken connection."""
    deadline = time.monotonic() + GRACE_S
    while (stats := worker.stats()).running + stats.waiting and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    await asyncio.to_thread(worker.close)
