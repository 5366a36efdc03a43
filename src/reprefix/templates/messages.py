"""Turns and tools in the form that chat templates take, with users' text escaped."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec

from reprefix.chat.generation import Image, Part, Reasoning, Text, Tool, ToolCall, ToolResult, Turn
from reprefix.errors import InvalidInputError
from reprefix.prefix import digest
from reprefix.templates.calls import GENERIC
from reprefix.templates.files import TextFiles
from reprefix.templates.vocabulary import Vocabulary

Message = dict[str, Any]
Pieces = list[str | Image]

GENERIC_TOOLS = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n"
    "To call one, write:\n<tool_call>\nits name\nits arguments, as a JSON object\n</tool_call>"
)
GENERIC_RESULT = ("<tool_response>", "</tool_response>")
NUDGE = "What does this result tell us?"  # without it, the smallest models repeat their call for ever

_PORTABLE_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other


@dataclass(frozen=True, slots=True)
class Transcriber:
    """With a `probe`, the result differs from the plain one just after that part or tool."""

    vocabulary: Vocabulary
    files: TextFiles
    knows_tools: bool  # otherwise tools, calls and results are spelled out as text
    probe: Part | Tool | None = None

    def transcribe(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> tuple[list[Message], list[Message]]:
        definitions = [definition for tool in tools for definition in self._definitions(tool)]
        if self.knows_tools:
            return [self._native(turn) for turn in turns], definitions
        return self._generic(turns, definitions), []

    def _definitions(self, tool: Tool) -> list[Message]:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        functions = [self.vocabulary.escape(function)]
        if tool is self.probe:
            functions.append({"name": self.vocabulary.secret, "description": "", "parameters": {}})
        return [{"type": "function", "function": function} for function in functions]

    def _native(self, turn: Turn) -> Message:
        message = self._message(turn, self._pieces(turn.parts))
        for part in turn.parts:
            if isinstance(part, ToolCall):
                function = {"name": self.vocabulary.escape(part.name), "arguments": self._arguments(part)}
                call = {"id": _portable(part.id), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            elif isinstance(part, ToolResult):
                message["tool_call_id"] = _portable(part.id)
                message |= {"name": self.vocabulary.escape(part.name)} if part.name else {}
        return message

    def _generic(self, turns: Sequence[Turn], definitions: list[Message]) -> list[Message]:
        spoken: list[tuple[Turn, Pieces]] = []
        for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
            if are_results:
                opening, closing = GENERIC_RESULT
                results = [piece for turn in run for piece in (opening, *self._pieces(turn.parts), closing)]
                spoken.append((Turn("user", ()), results + [NUDGE] * self.files.is_small))
            else:
                spoken += [(turn, self._pieces(turn.parts) + self._spelled_calls(turn)) for turn in run]
        if definitions:
            if not spoken or spoken[0][0].role != "system":
                spoken.insert(0, (Turn("system", ()), []))
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in definitions)
            spoken[0][1].insert(0, GENERIC_TOOLS.format(tools=listing))
        return [self._message(turn, pieces) for turn, pieces in spoken]

    def _spelled_calls(self, turn: Turn) -> Pieces:
        calls = [part for part in turn.parts if isinstance(part, ToolCall)]
        named = [(self.vocabulary.escape(call.name), self._arguments(call)) for call in calls]
        return [GENERIC.spell(named)] if calls else []

    def _message(self, turn: Turn, pieces: Pieces) -> Message:
        message: Message = {"role": turn.role, "content": self._content(pieces)}
        if turn.name:
            message["name"] = self.vocabulary.escape(turn.name)
        if thoughts := [part.text for part in turn.parts if isinstance(part, Reasoning)]:
            message["reasoning_content"] = message["thinking"] = self.vocabulary.escape("\n".join(thoughts))
        return message

    def _content(self, pieces: Pieces) -> str | list[Message]:
        if not self.files.takes_images:
            return "\n".join(map(str, pieces))
        blocks: list[Message] = []
        for is_text, run in groupby(pieces or [""], lambda piece: isinstance(piece, str)):
            if is_text:
                blocks.append({"type": "text", "text": "\n".join(map(str, run))})
            else:
                blocks += [{"type": "image"} for _ in run]
        return blocks

    def _pieces(self, parts: Sequence[Part]) -> Pieces:
        pieces: Pieces = []
        for part in parts:
            match part:
                case Text() if part.text:
                    pieces.append(self.vocabulary.escape(part.text))
                case Image():
                    pieces.append(part)
                case ToolResult():
                    pieces += ["Error:"] * part.is_error + self._pieces(part.content)
            if part is self.probe and not isinstance(part, ToolCall):
                pieces.append(self.vocabulary.secret)
        return pieces

    def _arguments(self, call: ToolCall) -> Any:
        try:
            arguments = self.vocabulary.escape(msgspec.json.decode(call.arguments or "{}", type=dict))
        except (ValueError, RecursionError):
            return self.vocabulary.escape(call.arguments)
        return arguments | {self.vocabulary.secret: 0} if call is self.probe else arguments


def alternating(messages: Sequence[Message]) -> list[Message]:
    """For templates that take only users and assistants, by turns: the system speaks as the user."""
    merged: list[Message] = []
    for message in messages:
        message = message | {"role": "user"} if message["role"] == "system" else dict(message)
        if merged and merged[-1]["role"] == message["role"] != "tool" and "tool_calls" not in merged[-1]:
            earlier = merged.pop()["content"]
            gap = "\n" if isinstance(earlier, str) else [{"type": "text", "text": "\n"}]
            message["content"] = earlier + gap + message["content"]
        merged.append(message)
    return merged


def plain_turn(message: Mapping[str, Any]) -> Turn:
    """A message as Transformers' examples write it, with an image as the bytes of its file."""
    match message:
        case {"role": "system" | "user" | "assistant" as role, "content": str(text)}:
            return Turn(role, (Text(text),))
        case {"role": "system" | "user" | "assistant" as role, "content": [*blocks]}:
            return Turn(role, tuple(map(_plain_part, blocks)))
    raise InvalidInputError(
        "a message needs a role (system, user or assistant), and a string or list as content"
    )


def _plain_part(block: Any) -> Text | Image:
    match block:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "image", "image": bytes(data)}:
            return Image(data)
    raise InvalidInputError('a block is {"type": "text", "text": ...} or {"type": "image", "image": ...}')


def leaves(turns: Sequence[Turn]) -> list[Part]:
    """Every part in prompt order, each result after its content."""
    parts = (part for turn in turns for part in turn.parts)
    return [
        leaf for part in parts for leaf in (*(part.content if isinstance(part, ToolResult) else ()), part)
    ]


def characters(turns: Sequence[Turn], tools: Sequence[Tool]) -> int:
    """The length of all that a request's author wrote, found without copying the text."""
    values = [getattr(part, name) for part in leaves(turns) for name in part.__match_args__]
    values += [turn.name for turn in turns]
    return sum(len(value) for value in values if type(value) is str) + (len(repr(tools)) if tools else 0)


def _portable(call_id: str) -> str:
    return call_id if _PORTABLE_ID.fullmatch(call_id) else digest(call=call_id).hex()[:9]
