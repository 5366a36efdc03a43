"""Passes an upstream's reply to the client as it arrives, and its failures as what they are."""

from collections.abc import Callable

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from reprefix.proxy.exchange import Exchange
from reprefix.proxy.upstream import end_to_end
from reprefix.web.limits import patiently

UPSTREAM_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)
_MAX_REFUSAL_BYTES = 2**16


async def read_refusal(reply: aiohttp.ClientResponse) -> bytes:
    """The start of an error's body, which is all of any real one."""
    body = b""
    while len(body) < _MAX_REFUSAL_BYTES and (chunk := await reply.content.readany()):
        body += chunk
    return body


async def relay(
    client: web.BaseRequest,
    reply: aiohttp.ClientResponse,
    exchange: Exchange,
    on_first_byte: Callable[[], None],
    taken: bytes = b"",
) -> web.StreamResponse:
    """`taken` is the part of the body that has been read already."""
    response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=end_to_end(reply.headers))
    await response.prepare(client)
    is_first = True
    while True:
        try:
            chunk, taken = taken or await reply.content.readany(), b""
        except UPSTREAM_ERRORS:
            exchange.status, exchange.notes["cut"] = 502, True
            if client.transport:
                client.transport.close()  # without the last chunk, which would pass the reply off as whole
            return response
        if not chunk:
            exchange.status = reply.status
            return response
        if exchange.reading:
            exchange.reading.feed(chunk)
        # A client that has the whole body may leave, or send its next request, before we run again.
        if reply.content.at_eof():
            exchange.status = reply.status
        if is_first:
            is_first = False
            on_first_byte()
        try:
            await patiently(client, response.write(chunk))
        except ConnectionError:
            return response
