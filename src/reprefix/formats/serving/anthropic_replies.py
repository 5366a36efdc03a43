"""The replies and errors of Anthropic's Messages API."""

from typing import Any

from reprefix.chat.request import Document
from reprefix.formats.documents import dig
from reprefix.formats.serving.replies import Block, Reply, Sample, event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def count_reply(tokens: int) -> Document:
    return {"input_tokens": tokens}


def error(status: int, message: str, path: str | None = None, code: str | None = None) -> Document:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # At this code, the SDK's tool runner goes on with whole conversations.
    details = {"details": {"error_code": "thread_unsupported_request"}} if path == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}, "request_id": None}


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, kind)


class Message(Reply):
    id_prefix = "msg_"

    def document(self) -> Document:
        usage = self.usage
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
            "content": [self._block(block) for block in self._samples[0].blocks],
            **self._stop(),
            "usage": {
                **self._totals(),
                "cache_creation": {
                    "ephemeral_5m_input_tokens": usage.written,
                    "ephemeral_1h_input_tokens": usage.written_long,
                },
            },
        }

    def fail(self, status: int, message: str) -> bytes:
        return event(error(status, message), "error")

    @property
    def _shows_thinking(self) -> bool:
        return bool(dig(self._body, "thinking", "display") != "omitted")

    def _totals(self) -> Document:
        usage = self.usage
        return {
            "input_tokens": usage.fresh,
            "cache_creation_input_tokens": usage.all_written,
            "cache_read_input_tokens": usage.read,
            "output_tokens": usage.output,
        }

    def _stop(self) -> Document:
        sample = self._samples[0]
        if sample.end is None:
            return {"stop_reason": None, "stop_sequence": None}
        if sample.calls and not sample.cut:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        reason = {"end": "end_turn", "stop": "stop_sequence", "length": "max_tokens"}[sample.end.reason]
        return {"stop_reason": reason, "stop_sequence": sample.end.stop}

    def _block(self, block: Block) -> Document:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":  # clients send back only thinking that has a signature
            return {
                "type": "thinking",
                "thinking": block.text if self._shows_thinking else "",
                "signature": block.id,
            }
        name, arguments = block.name, block.arguments or {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": name, "input": arguments}

    def _begin(self) -> bytes:
        return _event("message_start", message=self.document())

    def _open(self, sample: Sample, block: Block) -> bytes:
        unsigned = {"signature": ""} if block.kind == "reasoning" else {}
        return _event("content_block_start", index=block.index, content_block=self._block(block) | unsigned)

    def _delta(self, sample: Sample, block: Block, text: str) -> bytes:
        if block.kind == "reasoning" and not self._shows_thinking:
            return b""
        kind, field = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "arguments": ("input_json_delta", "partial_json"),
        }[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def _shut(self, sample: Sample, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": block.id}
        return _event("content_block_delta", index=block.index, delta=signature) + stop

    def _finish(self) -> bytes:
        return _event("message_delta", delta=self._stop(), usage=self._totals()) + _event("message_stop")
