"""Gemini's replies and errors."""

from typing import Any

from reprefix.chat.generation import Generation
from reprefix.chat.reply import Scored
from reprefix.chat.request import Document
from reprefix.formats.documents import encode
from reprefix.formats.serving.fields import Fields
from reprefix.formats.serving.replies import Block, Reply, Sample, event, logprob, token_text

_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def count_reply(tokens: int) -> Document:
    return {"totalTokens": tokens}


def error(status: int, message: str, path: str | None = None, code: str | None = None) -> Document:
    name = _STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
    return {"error": {"code": status, "message": message, "status": name}}


class Content(Reply):
    """Without `alt=sse`, a stream is one JSON list that arrives a chunk at a time."""

    id_prefix = ""

    def __init__(self, generation: Generation, body: Document, url: str, now: float) -> None:
        super().__init__(generation, body, url, now)
        self._separator = None if "alt=sse" in url else b"["
        self.content_type = "application/json" if self._separator else self.content_type
        thinking = Fields(body, either_case=True).child("generationConfig").child("thinkingConfig")
        self._shows_thoughts = thinking.any("includeThoughts")

    def document(self) -> Document:
        candidates = []
        for sample in self._samples:
            parts = [part for block in sample.blocks for part in self._parts(block, block.text)]
            candidates.append(self._candidate(sample, parts, sample.scores) | _finish_reason(sample))
        return self._envelope(candidates) | {"usageMetadata": self._usage()}

    def fail(self, status: int, message: str) -> bytes:
        return self._send(error(status, message)) + self._tail()

    def _envelope(self, candidates: list[Document]) -> Document:
        return {"candidates": candidates, "modelVersion": self._generation.model, "responseId": self.id}

    def _usage(self) -> Document:
        usage, thoughts = self.usage, self._reasoning_tokens
        counts = {
            "promptTokenCount": usage.prompt,
            "cachedContentTokenCount": usage.read,
            "candidatesTokenCount": (usage.output or 0) - thoughts,
            "thoughtsTokenCount": thoughts,
            "totalTokenCount": usage.prompt + (usage.output or 0),
        }
        return {name: tokens for name, tokens in counts.items() if tokens}

    def _parts(self, block: Block, text: str) -> list[Document]:
        if block.kind == "arguments":
            call = {"id": block.call_id, "name": block.name, "args": block.arguments}
            return [] if call["args"] is None else [{"functionCall": call}]
        if block.kind == "reasoning":
            return [{"text": text, "thought": True}] if self._shows_thoughts else []
        return [{"text": text}]

    def _candidate(self, sample: Sample, parts: list[Document], scores: list[Scored]) -> Document:
        candidate: Document = {
            "content": {"role": "model", "parts": parts or [{"text": ""}]},
            "index": sample.index,
        }
        if scores:
            candidate["logprobsResult"] = {
                "chosenCandidates": [_score(score) for score in scores],
                "topCandidates": [{"candidates": list(map(_score, score.alternatives))} for score in scores],
            }
        return candidate

    def _send(self, chunk: Any) -> bytes:
        if self._separator is None:
            return event(chunk)
        separator, self._separator = self._separator, b",\r\n"
        return separator + encode(chunk)

    def _tail(self) -> bytes:
        return b"" if self._separator is None else b"]"

    def _send_parts(self, sample: Sample, parts: list[Document]) -> bytes:
        if not parts:
            return b""
        return self._send(self._envelope([self._candidate(sample, parts, sample.unsent_scores())]))

    def _delta(self, sample: Sample, block: Block, text: str) -> bytes:
        return b"" if block.kind == "arguments" else self._send_parts(sample, self._parts(block, text))

    def _shut(self, sample: Sample, block: Block) -> bytes:
        """A call is sent whole."""
        return self._send_parts(sample, self._parts(block, "")) if block.kind == "arguments" else b""

    def _finish(self) -> bytes:
        ends = [
            self._candidate(each, [], each.unsent_scores()) | _finish_reason(each) for each in self._samples
        ]
        return self._send(self._envelope(ends) | {"usageMetadata": self._usage()}) + self._tail()


def _finish_reason(sample: Sample) -> Document:
    return {"finishReason": "MAX_TOKENS" if sample.cut else "STOP"}


def _score(score: Scored) -> Document:
    return {"token": token_text(score), "tokenId": score.token, "logProbability": logprob(score)}
