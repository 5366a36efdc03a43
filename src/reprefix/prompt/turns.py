"""A conversation's turns: read from replies, stored as plain messages, and trimmed."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from reprefix.chat.request import Document, FormatName
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import decode, encode, without

UNNAMED_CALL = "unnamed_call_"  # starts the ids that we make up where Gemini gives none
_KEPT_AFTER_A_CUT = 0.5  # of the budget


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments_json: str

    @property
    def arguments(self) -> Document:
        return decode(self.arguments_json or "{}")

    def as_chat(self) -> Document:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments_json},
        }


class Original(Struct, frozen=True):
    """A reply as its API gave it, with whatever must go back unchanged: thinking, signatures, citations."""

    format: FormatName
    json: str


class Turn(Struct, frozen=True):
    role: Literal["user", "assistant", "tool"]
    texts: tuple[str, ...]
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool turn answers
    original: Original | None = None

    @property
    def size(self) -> int:
        parts = (
            (self.original.json,) if self.original else (*self.texts, *(c.arguments_json for c in self.calls))
        )
        return sum(len(part.encode("utf-8", "replace")) for part in parts)

    def original_in(self, format: FormatName) -> Any:
        given = self.original
        return msgspec.json.decode(given.json) if given and given.format == format else None

    def as_chat(self) -> Document:
        message: Document = {"role": self.role, "content": chat_content(self.texts)}
        if self.calls:
            message["tool_calls"] = [call.as_chat() for call in self.calls]
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message

    def stored(self) -> Document:
        return self.as_chat() | ({"original": msgspec.to_builtins(self.original)} if self.original else {})


def chat_content(texts: Sequence[str]) -> str | list[Document]:
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


class _Text(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    name: str
    arguments: str = "{}"


class _Call(Struct):
    id: str
    function: _Function


class _Message(Struct):
    role: Literal["user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    original: Original | None = None


def from_message(message: Any, path: str) -> Turn:
    """Read a message in the form of OpenAI's chat, which is also the form that `Turn.stored` gives."""
    try:
        read = msgspec.convert(message, _Message)
        if read.original:
            msgspec.json.decode(read.original.json, type=list[Document] | Document)
    except ValueError as error:
        raise InvalidInputError(
            f"{path} is no user, assistant or tool message of text: {error}", path
        ) from None
    texts = [part.text for part in read.content] if isinstance(read.content, list) else [read.content or ""]
    calls = (ToolCall(call.id, call.function.name, call.function.arguments) for call in read.tool_calls or ())
    return Turn(read.role, tuple(filter(None, texts)), tuple(calls), read.tool_call_id, read.original)


def from_reply(reply: Any, number: int) -> Turn:
    """Read the turn of that number from a text, or from a whole reply of any of the four APIs.

    What the SDKs' helpers add to a reply, such as `parsed`, is removed from it, since the APIs refuse it.
    """
    if isinstance(reply, str):
        return Turn("assistant", (reply,) if reply.strip() else ())
    try:
        if "choices" in reply:
            return _from_chat(reply["choices"][0]["message"])
        if "candidates" in reply:
            return _from_gemini(reply["candidates"][0].get("content", {}).get("parts", []), number)
        return _from_responses(reply["output"]) if "output" in reply else _from_anthropic(reply["content"])
    except (LookupError, TypeError, AttributeError):
        raise InvalidInputError("a reply is a text, or a whole response of one of the four APIs") from None


def _from_chat(message: Document) -> Turn:
    message = {
        key: item for key, item in without(message, "annotations", "parsed", "refusal").items() if item
    }
    for call in message.get("tool_calls", ()):
        call.pop("index", None)
        call["function"].pop("parsed_arguments", None)
    return replace(from_message(message, "the reply"), original=Original("chat", encode(message).decode()))


def _from_anthropic(blocks: list[Document]) -> Turn:
    blocks = [without(block, "parsed_output") for block in blocks if block.get("text", "-").strip()]
    uses = (block for block in blocks if block["type"] == "tool_use")
    calls = [ToolCall(use["id"], use["name"], encode(use["input"]).decode()) for use in uses]
    return _reply("anthropic", blocks, [block["text"] for block in blocks if block["type"] == "text"], calls)


def _from_responses(items: list[Document]) -> Turn:
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    for each in (*items, *parts):
        each.pop("parsed_arguments", None), each.pop("parsed", None)
    uses = (item for item in items if item["type"] == "function_call")
    calls = [ToolCall(use["call_id"], use["name"], use["arguments"]) for use in uses]
    return _reply("responses", items, [part["text"] for part in parts if "text" in part], calls)


def _from_gemini(parts: list[Document], number: int) -> Turn:
    uses = filter(None, (part.get("functionCall") or part.get("function_call") for part in parts))
    calls = [
        ToolCall(
            use.get("id") or f"{UNNAMED_CALL}{number}_{index}",
            use["name"],
            encode(use.get("args", {})).decode(),
        )
        for index, use in enumerate(uses)
    ]
    return _reply(
        "gemini", parts, [part["text"] for part in parts if "text" in part and not part.get("thought")], calls
    )


def _reply(format: FormatName, original: list[Document], texts: list[str], calls: list[ToolCall]) -> Turn:
    text = "".join(texts)
    given = Original(format, encode(original).decode())
    return Turn("assistant", (text,) if text.strip() else (), tuple(calls), original=given)


def trimmed(turns: Sequence[Turn], budget_bytes: float) -> list[Turn]:
    """The turns to send. Each cut loses the cache, so a cut takes half of the budget at once.

    Cuts follow from the turns alone: they fall in the same places on every later turn, in any process.
    """
    sizes = [turn.size for turn in turns]
    start = cut_at = held = 0
    for index, turn in enumerate(turns):
        held += sizes[index]
        if turn.role == "user" and held > budget_bytes and start < index:
            cut_at = index
            while start < index and (held > budget_bytes * _KEPT_AFTER_A_CUT or turns[start].role != "user"):
                held -= sizes[start]
                start += 1
    # Thinking is bound to the prompt that produced it, and is refused behind any other.
    return [*(replace(turn, original=None) for turn in turns[start:cut_at]), *turns[cut_at:]]
