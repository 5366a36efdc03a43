"""Each API as a server speaks it: requests read strictly, and replies spelled as the official SDKs expect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from reprefix.chat.generation import Generation
from reprefix.chat.request import Document, FormatName
from reprefix.errors import InvalidInputError
from reprefix.formats.serving import (
    anthropic,
    anthropic_replies,
    chat,
    chat_replies,
    gemini,
    gemini_replies,
    openai,
    responses,
    responses_replies,
)
from reprefix.formats.serving.replies import Reply

__all__ = ["APIS", "Api", "Reply"]

_Reader = Callable[[Document, str], Generation]


class _ErrorBody(Protocol):
    def __call__(
        self, status: int, message: str, path: str | None = None, code: str | None = None
    ) -> Document: ...


@dataclass(frozen=True, slots=True)
class Api:
    name: FormatName
    _read: _Reader
    reply: Callable[[Generation, Document, str, float], Reply]  # from the request, its body, URL and time
    error: _ErrorBody
    _read_count: _Reader | None = None
    count_reply: Callable[[int], Document] = anthropic_replies.count_reply

    def read(self, body: Document, url: str = "") -> Generation:
        """What to generate. The error for a request that we cannot honour names the field."""
        return _guarded(self._read, body, url)

    def read_count(self, body: Document, url: str = "") -> Generation:
        """The prompt whose tokens are to be counted."""
        return _guarded(self._read_count or self._read, body, url)


def _guarded(read: _Reader, body: Document, url: str) -> Generation:
    try:
        return read(body, url)
    except RecursionError:
        raise InvalidInputError("the request is nested too deeply") from None


APIS: Mapping[FormatName, Api] = {
    "anthropic": Api(
        "anthropic", anthropic.read, anthropic_replies.Message, anthropic_replies.error, anthropic.read_count
    ),
    "chat": Api("chat", chat.read_chat, chat_replies.ChatCompletion, openai.error),
    "completions": Api("completions", chat.read_completion, chat_replies.Completion, openai.error),
    "responses": Api(
        "responses",
        responses.read,
        responses_replies.Response,
        openai.error,
        count_reply=responses_replies.count_reply,
    ),
    "gemini": Api(
        "gemini",
        gemini.read,
        gemini_replies.Content,
        gemini_replies.error,
        gemini.read_count,
        gemini_replies.count_reply,
    ),
}
