"""The replies of Chat Completions, and of the older completions."""

from abc import abstractmethod
from itertools import accumulate
from typing import ClassVar

from reprefix.chat.generation import Generation
from reprefix.chat.reply import Scored
from reprefix.chat.request import Document
from reprefix.formats.documents import dig
from reprefix.formats.serving import openai
from reprefix.formats.serving.replies import Block, Reply, Sample, event, logprob, token_text


class _Choices(Reply):
    """A reply with a choice for each sample."""

    objects: ClassVar[tuple[str, str]]  # what it calls itself when plain and when streamed

    def document(self) -> Document:
        choices = [self._choice(sample) for sample in self._samples]
        return self._envelope(self.objects[0], choices) | {"usage": self._usage()}

    def fail(self, status: int, message: str) -> bytes:
        return event(openai.error(status, message))

    @abstractmethod
    def _choice(self, sample: Sample) -> Document: ...

    def _envelope(self, kind: str, choices: list[Document]) -> Document:
        model = self._generation.model
        return {"id": self.id, "object": kind, "created": self._created, "model": model, "choices": choices}

    def _usage(self) -> Document:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + (usage.output or 0),
            "prompt_tokens_details": {"cached_tokens": usage.read, "cache_write_tokens": usage.all_written},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _chunk(self, choice: Document) -> bytes:
        return event(self._envelope(self.objects[1], [choice]))

    def _finish(self) -> bytes:
        wanted = dig(self._body, "stream_options", "include_usage")
        usage = event(self._envelope(self.objects[1], []) | {"usage": self._usage()}) if wanted else b""
        return usage + b"data: [DONE]\n\n"


def _reason(sample: Sample) -> str:
    return "length" if sample.cut else "tool_calls" if sample.calls else "stop"


class ChatCompletion(_Choices):
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def _choice(self, sample: Sample) -> Document:
        message: Document = {"role": "assistant", "content": sample.text("text"), "refusal": None}
        if reasoning := sample.text("reasoning"):
            message["reasoning_content"] = reasoning
        if sample.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call(block, block.text) for block in sample.calls]
        scores, reason = self._scores(sample.scores), _reason(sample)
        return {"index": sample.index, "message": message, "logprobs": scores, "finish_reason": reason}

    def _call(self, block: Block, arguments: str) -> Document:
        return {
            "id": block.call_id,
            "type": "function",
            "function": {"name": block.name, "arguments": arguments},
        }

    def _scores(self, scores: list[Scored]) -> Document | None:
        return (
            {"content": [openai.spell_score(score) for score in scores], "refusal": None} if scores else None
        )

    def _change(self, sample: Sample, delta: Document, reason: str | None = None) -> bytes:
        scores = self._scores(sample.unsent_scores())
        return self._chunk(
            {"index": sample.index, "delta": delta, "logprobs": scores, "finish_reason": reason}
        )

    def _begin(self) -> bytes:
        return b"".join(
            self._change(sample, {"role": "assistant", "content": ""}) for sample in self._samples
        )

    def _open(self, sample: Sample, block: Block) -> bytes:
        if block.kind != "arguments":
            return b""
        return self._change(
            sample, {"tool_calls": [{"index": len(sample.calls) - 1, **self._call(block, "")}]}
        )

    def _delta(self, sample: Sample, block: Block, text: str) -> bytes:
        if block.kind == "arguments":
            call = {"index": len(sample.calls) - 1, "function": {"arguments": text}}
            return self._change(sample, {"tool_calls": [call]})
        return self._change(sample, {"content" if block.kind == "text" else "reasoning_content": text})

    def _end(self, sample: Sample) -> bytes:
        return self._change(sample, {}, _reason(sample))


class Completion(_Choices):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def __init__(self, generation: Generation, body: Document, url: str, now: float) -> None:
        super().__init__(generation, body, url, now)
        self._offsets = [0] * len(self._samples)  # of each sample's next streamed token

    def _choice(self, sample: Sample) -> Document:
        scores = self._scores(sample.scores, 0)
        return self._spell(sample, self._echo(sample) + sample.text("text"), scores, _reason(sample))

    def _spell(self, sample: Sample, text: str, scores: Document | None, reason: str | None) -> Document:
        return {"index": sample.index, "text": text, "logprobs": scores, "finish_reason": reason}

    def _echo(self, sample: Sample) -> str:
        prompt = self._generation.prompts[sample.index // self._generation.sampling.n]
        return str(prompt) if self._body.get("echo") else ""

    def _scores(self, scores: list[Scored], offset: int) -> Document | None:
        if not scores:
            return None
        tokens = [token_text(score) for score in scores]
        return {
            "tokens": tokens,
            "token_logprobs": [logprob(score) for score in scores],
            "top_logprobs": [
                {token_text(each): logprob(each) for each in (*score.alternatives, score)} for score in scores
            ],
            "text_offset": list(accumulate(map(len, tokens[:-1]), initial=offset)),
        }

    def _piece(self, sample: Sample, text: str, reason: str | None = None) -> bytes:
        scores = sample.unsent_scores()
        spelled = self._scores(scores, self._offsets[sample.index])
        self._offsets[sample.index] += sum(len(token_text(score)) for score in scores)
        return self._chunk(self._spell(sample, text, spelled, reason))

    def _begin(self) -> bytes:
        return b"".join(self._piece(sample, echo) for sample in self._samples if (echo := self._echo(sample)))

    def _delta(self, sample: Sample, block: Block, text: str) -> bytes:
        return self._piece(sample, text)

    def _end(self, sample: Sample) -> bytes:
        return self._piece(sample, "", _reason(sample))
