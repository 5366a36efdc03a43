"""Sorts generated text, as it streams, into reasoning, prose and tool calls."""

from collections.abc import Callable
from typing import Literal

from reprefix.chat.reply import CallBegan, Delta, ReplyEvent, Scored
from reprefix.templates.outline import Outline

Kind = Literal["text", "reasoning", "arguments"]


class ReplyReader:
    """Reads one sample. Text that might still turn out to be markup is held back until that is settled.

    Each state takes what it can from `_held`, and returns whether the next should look at the rest.
    """

    def __init__(self, outline: Outline, sample: int = 0) -> None:
        self._outline = outline
        self._sample = sample
        self._held = ""
        self._events: list[ReplyEvent] = []
        self._state: Callable[[], bool] = self._opening
        self._is_over = False
        self._arguments = _JsonObject()
        self.reasoning_tokens = 0

    def read(self, text: str, scores: tuple[Scored, ...] = ()) -> list[ReplyEvent]:
        """Take one token's text. Its scores are passed on if it belongs to the answer."""
        if self._state == self._prose and not self._outline.marker and not self._held:
            return [Delta(self._sample, "text", text, scores)] if text or scores else []
        self._held += text
        self._events = []
        while self._state():
            pass
        self.reasoning_tokens += self._state in (self._thought_start, self._thought) and not self._is_over
        if scores and self._state in (self._opening, self._answer_start, self._prose):
            self._events.append(Delta(self._sample, "text", "", scores))
        return self._events

    def finish(self) -> list[ReplyEvent]:
        """Whatever was held back in vain."""
        self._is_over = True
        return self.read("")

    def _opening(self) -> bool:
        thought = self._outline.thought
        if not self._held:
            return False
        if thought and (thought.is_open or self._held.startswith(thought.opening)):
            self._held = self._held.removeprefix(thought.opening)
            return self._enter(self._thought_start)
        if thought and self._awaits(thought.opening):
            return False
        self._held = self._held.removeprefix(self._outline.lead)
        return self._enter(self._answer_start)

    def _thought_start(self) -> bool:
        return self._skip_newlines(self._thought)

    def _thought(self) -> bool:
        assert self._outline.thought
        if not self._emit_until(self._outline.thought.closing, "reasoning"):
            return False
        self._held = self._held.removeprefix(self._outline.thought.closing)
        return self._enter(self._thought_end)

    def _thought_end(self) -> bool:
        return self._skip_newlines(self._answer_start)

    def _answer_start(self) -> bool:
        syntax = self._outline.syntax
        if syntax and self._outline.tools and self._held.startswith(syntax.before):
            return self._enter(self._call_head)
        if syntax and self._outline.tools and self._awaits(syntax.before):
            return False
        return self._enter(self._prose)

    def _prose(self) -> bool:
        return self._emit_until(self._outline.marker, "text") and self._enter(self._call_head)

    def _call_head(self) -> bool:
        """Everything from the end of the prose or of the last arguments, through the next name."""
        assert self._outline.syntax
        head, found, rest = self._held.partition(self._outline.syntax.between + "{")
        names = [name for name in self._outline.tools if head.endswith(name)] if found else []
        if not names:
            return False
        self._events.append(CallBegan(self._sample, max(names, key=len)))
        self._held, self._arguments = "{" + rest, _JsonObject()
        return self._enter(self._call_arguments)

    def _call_arguments(self) -> bool:
        end = self._arguments.find_end(self._held)
        self._emit("arguments", len(self._held) if end is None else end)
        return end is not None and self._enter(self._call_head)

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _skip_newlines(self, state: Callable[[], bool]) -> bool:
        self._held = self._held.lstrip("\n")
        return bool(self._held) and self._enter(state)

    def _awaits(self, markup: str) -> bool:
        return markup.startswith(self._held) and not self._is_over

    def _emit_until(self, marker: str | None, kind: Kind) -> bool:
        """Say whether the marker has come. The newlines just before it belong to the markup."""
        held = self._held
        if marker and (start := held.find(marker)) >= 0:
            self._emit(kind, len(held[:start].rstrip("\n")))
            self._held = held[start:]
            return True
        if marker and not self._is_over:
            starts = range(max(0, len(held) - len(marker)), len(held) + 1)
            held = held[: next(start for start in starts if marker.startswith(held[start:]))].rstrip("\n")
        self._emit(kind, len(held))
        return False

    def _emit(self, kind: Kind, length: int) -> None:
        if length:
            self._events.append(Delta(self._sample, kind, self._held[:length]))
            self._held = self._held[length:]


class _JsonObject:
    """Follows a JSON object through the pieces that it comes in."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, piece: str) -> int | None:
        for index, character in enumerate(piece):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None
