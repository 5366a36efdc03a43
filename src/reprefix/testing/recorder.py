"""Stands in for the providers on a loopback port, and keeps what real SDK clients send."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from unittest.mock import patch

from reprefix.chat.generation import Generation
from reprefix.chat.reply import Began, CallBegan, Delta, Ended, ReplyEvent
from reprefix.chat.request import Request
from reprefix.chat.usage import Usage
from reprefix.errors import InvalidInputError
from reprefix.formats import check_markers, decode, detect, encode
from reprefix.formats.serving import APIS

Scripted = str | tuple[str, Mapping[str, Any]]
"""A text, or a tool's name and arguments."""

_ENVIRONMENT = {
    **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY"), "recorded"),
    **dict.fromkeys(("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE"), "false"),
    "no_proxy": "*",
}


class Recording:
    """Iterating gives the requests so far, in the form that the assertions take. Headers are never kept."""

    def __init__(self, replies: Iterable[Scripted]) -> None:
        self.url = ""
        self._requests: list[Request] = []
        self._replies = iter(replies)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    @property
    def bodies(self) -> list[dict[str, Any]]:
        return [request.body for request in self._requests]

    def _answer(self, target: str, raw: bytes) -> tuple[int, str, bytes]:
        format = detect(target)
        if target.partition("?")[0].endswith("/cachedContents"):
            return _without_caches(creates=bool(raw))
        if format is None or format.name not in APIS or not raw:
            refusal = APIS["chat"].error(404, "the recorder answers only calls that generate a reply")
            return 404, "application/json", encode(refusal)
        api = APIS[format.name]
        try:
            request = format.parse(decode(raw), target)
            check_markers(request)
        except InvalidInputError as error:
            return 400, "application/json", encode(api.error(400, str(error), error.path))
        self._requests.append(request)
        reply = api.reply(
            Generation(model=request.model, stream=request.stream), request.body, target, time.time()
        )
        events = _events(next(self._replies, f"This is reply {len(self._requests)}."))
        return 200, reply.content_type, b"".join(map(reply.add, events)) + reply.close()


def _without_caches(creates: bool) -> tuple[int, str, bytes]:
    """`GeminiCaches` then sends the whole prompt, which is what the assertions need to see."""
    refusal = APIS["gemini"].error(400, "the recorder keeps no explicit caches: to it, all are too small")
    return (400, "application/json", encode(refusal)) if creates else (200, "application/json", b"{}")


def _events(reply: Scripted) -> list[ReplyEvent]:
    said: list[ReplyEvent]
    if isinstance(reply, str):
        said = [Delta(0, "text", reply)]
    else:
        said = [CallBegan(0, reply[0]), Delta(0, "arguments", encode(reply[1]).decode())]
    return [Began(Usage(fresh=0)), *said, Ended(0, "end", output_tokens=0)]


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, recording: Recording, *connection: Any) -> None:
        self._recording = recording
        super().__init__(*connection)

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content_type, body = self._recording._answer(self.path, raw)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """Say nothing: a URL can hold a key."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024  # an application may fan out


@contextmanager
def record(*clients: Any, replies: Iterable[Scripted] = ()) -> Iterator[Recording]:
    """Inside the block, new SDK clients talk to the recorder, as do the Anthropic and OpenAI `clients` given.

    It answers with `replies` in turn, and then with a short text.
    """
    recording = Recording(replies)
    with ExitStack() as stack:
        server = stack.enter_context(_Server(("127.0.0.1", 0), partial(_Handler, recording)))
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        stack.callback(server.shutdown)
        url = recording.url = f"http://127.0.0.1:{server.server_port}"
        urls = {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1", "GOOGLE_GEMINI_BASE_URL": url}
        stack.enter_context(patch.dict(os.environ, urls | _ENVIRONMENT))
        for client in clients:
            if not hasattr(client, "base_url"):
                raise InvalidInputError(
                    f"a {type(client).__name__} cannot be redirected: make it inside record()"
                )
            stack.callback(setattr, client, "base_url", client.base_url)
            client.base_url = url
        yield recording
