"""Passes WebSockets, such as OpenAI's Realtime and Gemini's Live, message by message and unread."""

import asyncio

import aiohttp
from aiohttp import ClientWebSocketResponse, WSMsgType, web

from reprefix.proxy.relay import UPSTREAM_ERRORS
from reprefix.proxy.upstream import Origin, end_to_end, failure_of
from reprefix.web.limits import MAX_BODY_BYTES
from reprefix.web.statuses import RefusedError

_Socket = web.WebSocketResponse | ClientWebSocketResponse


async def tunnel(client: web.BaseRequest, origin: Origin) -> web.StreamResponse:
    headers = end_to_end(client.headers)
    offered = [each.strip() for each in headers.get("sec-websocket-protocol", "").split(",") if each.strip()]
    for name in [name for name in headers if name.lower().startswith("sec-websocket-")]:
        headers.popall(name, None)
    try:
        upstream = await origin.connect(client.rel_url.raw_path_qs, headers, offered, MAX_BODY_BYTES)
    except aiohttp.WSServerHandshakeError as error:
        status = error.status if error.status >= 400 else 502
        raise RefusedError(
            status, f"the upstream answered the WebSocket's handshake with {error.status}"
        ) from None
    except UPSTREAM_ERRORS as error:
        raise failure_of(error) from None
    async with upstream:
        chosen = [upstream.protocol] if upstream.protocol else []
        downstream = web.WebSocketResponse(protocols=chosen, compress=False, max_msg_size=MAX_BODY_BYTES)
        await downstream.prepare(client)
        await asyncio.gather(_pump(downstream, upstream), _pump(upstream, downstream), return_exceptions=True)
    return downstream


async def _pump(source: _Socket, sink: _Socket) -> None:
    code, reason = int(aiohttp.WSCloseCode.BAD_GATEWAY), ""
    try:
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            is_text = message.type == WSMsgType.TEXT
            await (sink.send_str(message.data) if is_text else sink.send_bytes(message.data))
        if message.type == WSMsgType.CLOSE:
            code, reason = message.data or aiohttp.WSCloseCode.OK, message.extra or ""
    finally:
        await sink.close(code=code, message=reason.encode())
