"""The proxy's routes: two of its own, and every other path forwarded."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import web

from reprefix import formats
from reprefix.chat.request import FormatName
from reprefix.errors import ReprefixError
from reprefix.formats.serving import APIS
from reprefix.proxy.forwarding import Proxy
from reprefix.proxy.upstream import ANTHROPIC, GEMINI, vendor_of
from reprefix.web.gate import Gate
from reprefix.web.metrics import metrics_response
from reprefix.web.statuses import status_of

_PROXY = web.AppKey("proxy", Proxy)
_ERROR_SHAPES: dict[str, FormatName] = {ANTHROPIC: "anthropic", GEMINI: "gemini"}


def build_app(launching: AbstractAsyncContextManager[Proxy], host: str = "127.0.0.1") -> web.Application:
    """`host` is the address that it listens on. A local proxy refuses web pages and foreign Host headers."""
    gate = Gate(host)

    async def handle(request: web.Request) -> web.StreamResponse:
        proxy = request.app[_PROXY]
        try:
            if (request.method, request.path) == ("GET", "/health"):
                return web.json_response({"status": "ok"})
            tenant = gate.admit(request)
            if (request.method, request.path) == ("GET", "/metrics"):
                return metrics_response(proxy.accounts.registry)
            if request.headers.get("upgrade", "").lower() == "websocket":
                return await proxy.tunnel(request)
            return await proxy.forward(request, tenant)
        except ReprefixError as error:
            return _error_response(request, error)

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        async with launching as proxy:
            app[_PROXY] = proxy
            pings = asyncio.create_task(proxy.keep_warm.run()) if proxy.keep_warm else None
            yield
            if pings:
                pings.cancel()
                with suppress(asyncio.CancelledError):
                    await pings

    app = web.Application(handler_args={"auto_decompress": False})  # a compressed body passes as it came
    app.router.add_route("*", "/{path:.*}", handle)
    app.cleanup_ctx.append(lifetime)
    return app


def _error_response(request: web.Request, error: ReprefixError) -> web.Response:
    api = APIS[_ERROR_SHAPES.get(vendor_of(request.rel_url.raw_path_qs, request.headers), "chat")]
    body = formats.encode(api.error(status_of(error), f"reprefix proxy: {error}"))
    return web.Response(status=status_of(error), body=body, content_type="application/json")
