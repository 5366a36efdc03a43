"""Gathers a reply's events into blocks. Each API says how to spell them."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from reprefix.chat.generation import Generation, Part, Reasoning, Text, ToolCall, Turn
from reprefix.chat.reply import Began, CallBegan, Delta, Ended, ReplyEvent, Scored
from reprefix.chat.request import Document
from reprefix.chat.usage import Usage
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import decode, encode

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Block:
    """A run of text, a run of reasoning, or one call's arguments."""

    kind: Literal["text", "reasoning", "arguments"]
    index: int
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces) or ("{}" if self.kind == "arguments" else "")

    @property
    def call_id(self) -> str:
        return f"call_{self.id}"

    @property
    def arguments(self) -> Document | None:
        """None if the token limit cut the call short."""
        try:
            return decode(self.text)
        except InvalidInputError:
            return None

    @property
    def part(self) -> Part:
        if self.kind == "arguments":
            return ToolCall(self.call_id, self.name, self.text)
        return Text(self.text) if self.kind == "text" else Reasoning(self.text)


@dataclass(slots=True)
class Sample:
    index: int
    blocks: list[Block] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    scores_sent: int = 0
    end: Ended | None = None

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "arguments"]

    @property
    def cut(self) -> bool:
        return self.end is not None and self.end.reason == "length"

    def text(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def unsent_scores(self) -> list[Scored]:
        scores, self.scores_sent = self.scores[self.scores_sent :], len(self.scores)
        return scores


def event(data: Any, name: str = "") -> bytes:
    """One server-sent event."""
    return b"%bdata: %b\n\n" % (f"event: {name}\n".encode() if name else b"", encode(data))


def token_text(score: Scored) -> str:
    return score.piece.decode(errors="replace")


def logprob(score: Scored) -> float:
    return max(LOWEST_LOGPROB, score.logprob)


class Reply(ABC):
    """Turns one reply's events into the bytes to send. The hooks spell a stream, and may return nothing."""

    id_prefix: ClassVar[str]

    def __init__(self, generation: Generation, body: Document, url: str, now: float) -> None:
        self.id = self.id_prefix + secrets.token_hex(12)
        self.content_type = "text/event-stream" if generation.stream else "application/json"
        self._generation, self._body, self._created = generation, body, int(now)
        self._inputs: list[Usage] = []
        self._samples = [Sample(i) for i in range(generation.sampling.n * max(1, len(generation.prompts)))]

    @property
    def usage(self) -> Usage:
        return Usage(
            fresh=sum(each.fresh for each in self._inputs),
            read=sum(each.read or 0 for each in self._inputs),
            written=sum(each.written or 0 for each in self._inputs),
            written_long=sum(each.written_long or 0 for each in self._inputs),
            output=sum(sample.end.output_tokens for sample in self._samples if sample.end),
        )

    @property
    def turn(self) -> Turn:
        """The first sample, as a later request would repeat it."""
        return Turn("assistant", tuple(block.part for block in self._samples[0].blocks))

    def add(self, happening: ReplyEvent) -> bytes:
        if isinstance(happening, Began):
            self._inputs.append(happening.usage)
            return self._begin() if self._generation.stream and len(self._inputs) == 1 else b""
        sample = self._samples[happening.sample]
        if isinstance(happening, Delta):
            return self._extend(sample, happening)
        if isinstance(happening, CallBegan):
            return self._switch(sample, Block("arguments", len(sample.blocks), happening.name))
        sample.end = happening
        return self._shut_last(sample) + self._end(sample) if self._generation.stream else b""

    def close(self) -> bytes:
        """The end of the stream, or all of a plain reply."""
        return self._finish() if self._generation.stream else encode(self.document())

    @abstractmethod
    def document(self) -> Document:
        """The reply so far, in its plain form."""

    @abstractmethod
    def fail(self, status: int, message: str) -> bytes:
        """What ends a stream that cannot go on."""

    @property
    def _reasoning_tokens(self) -> int:
        return sum(sample.end.reasoning_tokens for sample in self._samples if sample.end)

    def _extend(self, sample: Sample, delta: Delta) -> bytes:
        if not (delta.text or delta.scores):
            return b""
        opening = b""
        if not sample.blocks or sample.blocks[-1].kind != delta.kind:
            opening = self._switch(sample, Block(delta.kind, len(sample.blocks)))
        block = sample.blocks[-1]
        block.pieces.append(delta.text)
        block.scores += delta.scores
        sample.scores += delta.scores
        return opening + self._delta(sample, block, delta.text) if self._generation.stream else b""

    def _switch(self, sample: Sample, block: Block) -> bytes:
        closing = self._shut_last(sample) if self._generation.stream else b""
        sample.blocks.append(block)
        return closing + self._open(sample, block) if self._generation.stream else b""

    def _shut_last(self, sample: Sample) -> bytes:
        if not sample.blocks:
            return b""
        block = sample.blocks[-1]
        # A call without arguments still needs JSON that the client can parse.
        filler = self._delta(sample, block, block.text) if block.text and not any(block.pieces) else b""
        return filler + self._shut(sample, block)

    def _begin(self) -> bytes:
        return b""

    def _open(self, sample: Sample, block: Block) -> bytes:
        return b""

    @abstractmethod
    def _delta(self, sample: Sample, block: Block, text: str) -> bytes: ...

    def _shut(self, sample: Sample, block: Block) -> bytes:
        return b""

    def _end(self, sample: Sample) -> bytes:
        return b""

    @abstractmethod
    def _finish(self) -> bytes: ...
