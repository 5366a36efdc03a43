"""One HTTP request from its arrival to its line in the log: who sent it, its body, and the answer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeVar

from aiohttp import web

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError, PromptTooLongError, ReprefixError
from reprefix.formats import encode
from reprefix.formats.serving import Api, Reply
from reprefix.logs.record import TEMPLATE_HEADER, VERSION, Record
from reprefix.web.limits import decode_document, patiently, read_body
from reprefix.web.running import url_of
from reprefix.web.statuses import status_of

Parsed = TypeVar("Parsed")

CLIENT_LEFT = 499
MAX_CONTAINERS = 100_000  # each message or block is read and rendered in Python

_ANTHROPIC_OVERLOADED = 529


class Exchange:
    def __init__(self, request: web.Request, api: Api, now: float, *, is_logged: bool) -> None:
        self.request = request
        self.api = api
        self.arrived = now
        self.tenant = ""
        self.body: Document = {}
        self.status = CLIENT_LEFT  # until the answer is whole
        self.ttft_s: float | None = None
        self.response: web.StreamResponse = web.Response(status=CLIENT_LEFT)
        self._origin = url_of(request.get_extra_info("sockname") or ("127.0.0.1", 0))
        self._start = time.perf_counter()
        self._streamed: Reply | None = None
        self._document: Document | None = None
        self._chunks: list[bytes] | None = [] if is_logged else None

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._start

    async def read(self, parse: Callable[[Document], Parsed]) -> Parsed:
        """Decode the body and `parse` it on another thread, so that streams go on meanwhile."""
        raw = await read_body(self.request)

        def decode_and_parse() -> Parsed:
            self.body = decode_document(raw, MAX_CONTAINERS)
            return parse(self.body)

        return await asyncio.to_thread(decode_and_parse)

    async def answer(self, document: Document, status: int = 200) -> None:
        self._document = document
        retry = {"retry-after": "1"} if status > 500 else None
        self.response = web.Response(
            body=encode(document), status=status, content_type="application/json", headers=retry
        )
        await self.response.prepare(self.request)
        await self._finish(status)

    async def begin_stream(self, reply: Reply) -> None:
        headers = {"content-type": reply.content_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        self.response, self._streamed = web.StreamResponse(headers=headers), reply
        await self.response.prepare(self.request)

    async def send(self, chunk: bytes) -> None:
        if chunk:
            if self._chunks is not None:
                self._chunks.append(chunk)
            await patiently(self.request, self.response.write(chunk))

    async def end_stream(self, chunk: bytes, status: int = 200) -> None:
        if self._streamed and self._chunks is not None:
            self._document = self._streamed.document()  # it has the usage, which a stream may leave out
        await self.send(chunk)
        await self._finish(status)

    async def refuse(self, error: Exception) -> None:
        status, message = self._explain(error)
        if self._streamed:
            await self.end_stream(self._streamed.fail(status, message), status)
        else:
            path = error.path if isinstance(error, InvalidInputError) else None
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            await self.answer(self.api.error(status, message, path, code), status)

    async def _finish(self, status: int) -> None:
        await patiently(self.request, self.response.write_eof())
        self.status = status

    def _explain(self, error: Exception) -> tuple[int, str]:
        if not isinstance(error, ReprefixError):
            logging.getLogger(__name__).error("a request failed", exc_info=error)
            return 500, "the server failed; its standard error says why"
        status = status_of(error)
        if status == 503 and self.api.name == "anthropic":
            status = _ANTHROPIC_OVERLOADED
        # Agents look for these words, to know that they should shorten their history.
        return status, f"prompt is too long: {error}" if isinstance(error, PromptTooLongError) else str(error)

    def record(self) -> Record:
        request = self.request
        return Record(
            reprefix=VERSION,
            time=datetime.fromtimestamp(self.arrived, UTC),
            method=request.method,
            url=self._origin + request.rel_url.raw_path_qs,
            request=self.body or None,
            status=self.status,
            response=self._document,
            sse=b"".join(self._chunks).decode() if self._chunks else None,
            beta=request.headers.get("anthropic-beta"),
            ttft_s=self.ttft_s and round(self.ttft_s, 4),
            duration_s=round(self.elapsed_s, 4),
            tenant=self.tenant,
            template=request.headers.get(TEMPLATE_HEADER),
        )


Handler = Callable[[Exchange], Awaitable[None]]
