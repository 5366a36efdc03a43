"""The replies of OpenAI's Responses API."""

from itertools import count
from typing import Any

from reprefix.chat.generation import Generation
from reprefix.chat.request import Document
from reprefix.formats.documents import dig
from reprefix.formats.serving import openai
from reprefix.formats.serving.replies import Block, Reply, Sample, event

_ECHOED: Document = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    "truncation": "disabled",
}
"""The request's fields that a response repeats, with their defaults."""


def count_reply(tokens: int) -> Document:
    return {"object": "response.input_tokens", "input_tokens": tokens}


class Response(Reply):
    id_prefix = "resp_"

    def __init__(self, generation: Generation, body: Document, url: str, now: float) -> None:
        super().__init__(generation, body, url, now)
        self._sequence = count()

    def document(self) -> Document:
        sample = self._samples[0]
        cut = sample.cut and not dig(self._body, "prompt_cache_options", "prewarm")
        given = {name: self._body[name] for name in _ECHOED if self._body.get(name) is not None}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._generation.model,
            "status": "in_progress" if sample.end is None else "incomplete" if cut else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(sample, block) for block in sample.blocks],
            "usage": None if sample.end is None else self._usage(),
            **(_ECHOED | given),
        }

    def fail(self, status: int, message: str) -> bytes:
        """SDKs raise at an event that has `error`; other clients wait for the response to fail."""
        code = "server_error" if status >= 500 else "invalid_prompt"
        failed = self.document() | {"status": "failed", "error": {"code": code, "message": message}}
        notice = self._event("error", code=code, message=message, param=None, **openai.error(status, message))
        return notice + self._event("response.failed", response=failed)

    def _usage(self) -> Document:
        usage = self.usage
        lifetimes = {"ttl_30m_tokens": usage.written, "ttl_12h_tokens": usage.written_long}
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {
                "cached_tokens": usage.read,
                "cache_write_tokens": usage.all_written,
                "cache_write_tokens_details": lifetimes,
            },
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt + (usage.output or 0),
        }

    def _item(self, sample: Sample, block: Block, done: bool = True) -> Document:
        cut = sample.cut and block is sample.blocks[-1]
        item = {
            "id": _id(block),
            "status": "in_progress" if not done else "incomplete" if cut else "completed",
        }
        if block.kind == "arguments":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text if done else ""}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if done else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _event(self, kind: str, **fields: Any) -> bytes:
        return event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _about(self, block: Block, kind: str, **fields: Any) -> bytes:
        place = {} if block.kind == "arguments" else {"content_index": 0}
        return self._event(
            f"response.{kind}", item_id=_id(block), output_index=block.index, **place, **fields
        )

    def _begin(self) -> bytes:
        response = self.document()
        return b"".join(
            self._event(f"response.{kind}", response=response) for kind in ("created", "in_progress")
        )

    def _open(self, sample: Sample, block: Block) -> bytes:
        item = self._item(sample, block, done=False)
        added = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind == "arguments":
            return added
        return added + self._about(block, "content_part.added", part=_part(block))

    def _delta(self, sample: Sample, block: Block, text: str) -> bytes:
        if block.kind == "text":
            scores = [openai.spell_score(score) for score in sample.unsent_scores()]
            return self._about(block, "output_text.delta", delta=text, logprobs=scores)
        name = "reasoning_text" if block.kind == "reasoning" else "function_call_arguments"
        return self._about(block, f"{name}.delta", delta=text)

    def _shut(self, sample: Sample, block: Block) -> bytes:
        if block.kind == "arguments":
            events = self._about(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            part = _part(block)
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = self._about(block, f"{part['type']}.done", **whole)
            events += self._about(block, "content_part.done", part=part)
        item = self._item(sample, block)
        return events + self._event("response.output_item.done", output_index=block.index, item=item)

    def _finish(self) -> bytes:
        response = self.document()
        return self._event(f"response.{response['status']}", response=response)


def _id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "arguments": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Document:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    scores = [openai.spell_score(score) for score in block.scores]
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}
