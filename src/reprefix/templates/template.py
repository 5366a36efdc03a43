"""From a request to its tokens."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprefix.chat.generation import Generation, Image, Part, Text, Tool, ToolResult, Turn
from reprefix.errors import InvalidInputError, PromptTooLongError, UnsupportedError
from reprefix.prefix import common_length
from reprefix.sizes import format_bytes
from reprefix.templates.calls import GENERIC, learn_syntax
from reprefix.templates.files import read_text_files
from reprefix.templates.grammar import write_grammar
from reprefix.templates.messages import (
    GENERIC_RESULT,
    Transcriber,
    alternating,
    characters,
    leaves,
    plain_turn,
)
from reprefix.templates.outline import Outline, Thought, outline_reply
from reprefix.templates.sandbox import ChatTemplate
from reprefix.templates.vocabulary import Vocabulary

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = ("\n\nUser:", "\n\nSystem:", "\n\nAssistant:")
SCHEMA_NOTE = "Reply with JSON that fits this schema: "
MAX_MARKS = 4
MAX_IMAGES = 100
MAX_IMAGE_BYTES = 20 * 2**20

_THOUGHT_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True, slots=True)
class Rendered:
    tokens: tuple[int, ...]
    marks: tuple[tuple[int, int], ...] = ()  # a prefix's length in tokens, and the seconds to keep it
    images: tuple[bytes, ...] = ()
    outline: Outline = Outline()  # noqa: RUF009
    grammar: str | None = None
    stops: tuple[str, ...] = ()  # for a model that has no token to end its turn with


class Template:
    """A model's tokenizer and chat template. It keeps nothing between calls, and any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._files = files = read_text_files(folder)
        source = files.chat_template or PLAIN_TEMPLATE
        markup = [source, files.tool_template or "", GENERIC.separator or "", *GENERIC_RESULT]
        self._thought_tags = next(
            (tags for tags in _THOUGHT_TAGS if any(tag in source for tag in tags)), None
        )
        self._vocabulary = Vocabulary(folder, "".join([*markup, *(self._thought_tags or ())]))
        self._chat = ChatTemplate(source, files.named_tokens)
        self._tool_chat = (
            ChatTemplate(files.tool_template, files.named_tokens) if files.tool_template else self._chat
        )
        own_end = self._vocabulary.controls.get(files.named_tokens.get("eos_token", ""))
        self.end_tokens = files.end_tokens | ({own_end} if own_end is not None else set())
        self._syntax = learn_syntax(self._tool_chat, [self.decode([token]) for token in self.end_tokens])

    def encode(self, text: str, max_characters: int = sys.maxsize) -> list[int]:
        """A whole raw prompt. Its author may spell control tokens."""
        _limit(len(text), max_characters)
        return self._vocabulary.encode(text, framed=True)

    def render_messages(self, messages: Sequence[Mapping[str, Any]]) -> Rendered:
        """Plain `{"role", "content"}` messages, followed by the opening of a reply."""
        return self.render(Generation(model="", turns=tuple(map(plain_turn, messages))))

    def count(self, text: str) -> int:
        """The tokens that a text takes inside a message."""
        return len(self._vocabulary.encode(self._vocabulary.escape(text)))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(tokens)

    def render(self, generation: Generation, max_characters: int = sys.maxsize) -> Rendered:
        parts = leaves(generation.turns)
        images = tuple(part.data for part in parts if isinstance(part, Image))
        self._refuse_the_impossible(generation, images)
        generation = _with_schema_note(generation)
        _limit(characters(generation.turns, generation.tools), max_characters)
        text = self._text(generation)
        # A block ends where the text would first differ if the block were longer, whatever the template does.
        marked = [(block, block.ttl_s) for block in (*generation.tools, *parts) if block.ttl_s][-MAX_MARKS:]
        offsets = [common_length(text, self._text(generation, block)) for block, _ in marked]
        tokens, lengths = self._vocabulary.encode_and_locate(text, offsets)
        outline = outline_reply(
            generation,
            self._syntax or GENERIC,
            self._thought(generation, text),
            lead="" if generation.prefill or not text.endswith(":") else " ",
            is_small=self._files.is_small,
        )
        return Rendered(
            tuple(tokens),
            tuple((length, ttl_s) for length, (_, ttl_s) in zip(lengths, marked, strict=True)),
            images,
            outline,
            write_grammar(outline, self._vocabulary),
            () if self._files.chat_template else PLAIN_STOPS,
        )

    def render_start(self, generation: Generation, max_characters: int = sys.maxsize) -> Rendered:
        """The prompt up to the end of its last block, which any request that goes on from there shares."""
        turns = [turn for turn in generation.turns if turn.parts]
        tools = generation.tools
        if turns:
            *others, last = turns[-1].parts
            turns[-1] = replace(turns[-1], parts=(*others, replace(last, ttl_s=1)))
        elif tools:
            tools = (*tools[:-1], replace(tools[-1], ttl_s=1))
        else:
            raise InvalidInputError("there is nothing to cache")
        if not turns or turns[-1].role in ("system", "assistant"):
            turns.append(Turn("user", (Text("?"),)))  # many templates refuse a conversation without one
        start = Generation(
            model="", turns=tuple(turns), tools=tools, thinking=generation.thinking, effort=generation.effort
        )
        whole = self.render(start, max_characters)
        return Rendered(whole.tokens[: max(length for length, _ in whole.marks)], images=whole.images)

    def render_history(self, generation: Generation, reply: Turn) -> Rendered:
        """A request and its reply of tool calls, as they will stand ahead of the calls' results."""
        result = Turn("tool", (ToolResult("", (Text("", ttl_s=1),)),))
        whole = self.render(replace(generation, turns=(*generation.turns, reply, result)))
        tokens = whole.tokens[: whole.marks[-1][0]]
        ends = [length for length, token in enumerate(tokens, 1) if token in self.end_tokens]
        return Rendered(tokens[: max(ends, default=None)], images=whole.images)

    def _refuse_the_impossible(self, generation: Generation, images: Sequence[bytes]) -> None:
        if not generation.turns:
            raise InvalidInputError("there must be at least one message")
        if images and not self._files.takes_images:
            raise UnsupportedError("this model takes no images")
        if len(images) > MAX_IMAGES or any(len(image) > MAX_IMAGE_BYTES for image in images):
            raise InvalidInputError(
                f"a request may hold {MAX_IMAGES} images of up to {format_bytes(MAX_IMAGE_BYTES)} each"
            )
        if generation.thinking and not self._thought_tags:
            raise UnsupportedError("thinking is not supported: this model does not reason before it answers")
        closing = self._thought_tags and self._thought_tags[1]
        if generation.thinking_tokens and closing not in self._vocabulary.controls:
            raise UnsupportedError(
                "a budget for thinking is not supported: no one token ends this model's thoughts"
            )
        if generation.prefill and (
            generation.schema is not None or generation.tool_choice.mode == "required"
        ):
            raise UnsupportedError("a prefilled reply cannot be held to a schema or a forced tool call")

    def _text(self, generation: Generation, probe: Part | Tool | None = None) -> str:
        secret = self._vocabulary.secret
        transcriber = Transcriber(self._vocabulary, self._files, bool(self._syntax), probe)
        messages, tools = transcriber.transcribe(generation.turns, generation.tools)
        if generation.prefill:
            messages[-1]["content"] += (
                [{"type": "text", "text": secret}] if self._files.takes_images else secret
            )
        settings = {"enable_thinking": generation.thinking, "reasoning_effort": generation.effort}
        options = {
            name: self._vocabulary.escape(value) for name, value in settings.items() if value is not None
        }
        chat = self._tool_chat if tools else self._chat
        try:
            text = chat.render(messages, tools, reply=not generation.prefill, **options)
        except InvalidInputError:
            text = chat.render(alternating(messages), tools, reply=not generation.prefill, **options)
        if generation.prefill and secret not in text:
            raise UnsupportedError("this model's chat template cannot continue a prefilled reply")
        return text.rpartition(secret)[0] if generation.prefill else text

    def _thought(self, generation: Generation, text: str) -> Thought | None:
        if not self._thought_tags or generation.prefill:
            return None
        opening, closing = self._thought_tags
        if text.rstrip().endswith(closing):
            return None
        return Thought(opening, closing, text.rstrip().endswith(opening), generation.thinking_tokens)


def _limit(length: int, max_characters: int) -> None:
    if length > max_characters:
        raise PromptTooLongError(f"the prompt has {length:,} characters, and {max_characters:,} is the most")


def _with_schema_note(generation: Generation) -> Generation:
    """The note ends the last user turn, so that requests for other schemas share all before it."""
    turns = list(generation.turns)
    asking = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not asking or not generation.schema or generation.schema == {"type": "object"}:
        return generation
    note = Text(SCHEMA_NOTE + json.dumps(generation.schema, ensure_ascii=False))
    turns[asking[-1]] = replace(turns[asking[-1]], parts=(*turns[asking[-1]].parts, note))
    return replace(generation, turns=tuple(turns))
