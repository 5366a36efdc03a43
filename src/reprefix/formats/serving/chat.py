"""The requests of OpenAI's Chat Completions, and of the older completions of raw prompts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reprefix.chat.generation import Generation, Part, Reasoning, Role, ToolCall, ToolResult, Turn
from reprefix.chat.request import Document
from reprefix.chat.sampling import MAX_SAMPLES, Sampling
from reprefix.formats.documents import invalid
from reprefix.formats.serving import openai
from reprefix.formats.serving.common import Marks, read_marks, read_sampling
from reprefix.formats.serving.fields import Fields

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_COMPLETION_TOKENS = 16  # OpenAI's default for a raw prompt


def read_chat(body: Document, url: str) -> Generation:
    fields, marks = Fields(body), read_marks("chat", body)
    if not fields.need("messages", list):
        raise fields.invalid("messages", "at least one message is required")
    turns = tuple(_turn(message, marks) for message in fields.children("messages"))
    tools, choice = openai.read_tools(fields, marks)
    effort, template = fields.get("reasoning_effort", str), fields.child("chat_template_kwargs")
    thinking = template.get("enable_thinking", bool)  # vLLM's switch
    if "thinking" in fields:  # DeepSeek's
        thinking = fields.child("thinking").word("type", ("enabled", "disabled")) == "enabled"
    generation = Generation(
        model=fields.need("model", str),
        turns=turns,
        prefill=bool(fields.get("continue_final_message", bool)) and turns[-1].role == "assistant",
        tools=tools,
        tool_choice=choice,
        schema=openai.read_schema(fields.child("response_format")),
        sampling=_sampling(fields, _chat_logprobs(fields)),
        thinking=openai.thinks(effort) if thinking is None else thinking,
        effort=effort,
        stream=bool(fields.get("stream", bool)),
        **openai.read_cache_options(fields, ("30m",)),
    )
    fields.only("modalities", ["text"])
    fields.only("add_generation_prompt", not generation.prefill)
    template.finish()
    fields.finish("store", "verbosity", "prediction", "cache_prompt", *openai.HARMLESS)
    return generation


def _turn(message: Fields, marks: Marks) -> Turn:
    role, name = _ROLES[message.word("role", _ROLES)], message.get("name", str) or ""
    message.only("function_call")
    message.only("audio")
    if role == "tool":
        content = tuple(openai.read_content(message, "content", {}))
        call = message.need("tool_call_id", str)
        return Turn(role, (ToolResult(call, content, name, ttl_s=marks.get(message.at)),))
    if role == "assistant":
        return Turn(role, tuple(_assistant_parts(message, marks)), name)
    if "content" not in message:
        raise message.invalid("content", "is required")
    return Turn(role, tuple(openai.read_content(message, "content", marks)), name)


def _assistant_parts(message: Fields, marks: Marks) -> Iterator[Part]:
    if reasoning := message.get("reasoning_content", str) or message.get("reasoning", str):
        yield Reasoning(reasoning)
    if message.any("content"):
        yield from openai.read_content(message, "content", marks)
    for call in message.children("tool_calls"):
        call.only("type", "function")
        function = call.child("function")
        name, arguments = function.need("name", str), function.need("arguments", str)
        yield ToolCall(call.need("id", str), name, arguments, marks.get(call.at))


def _chat_logprobs(fields: Fields) -> int | None:
    wanted, alternatives = fields.get("logprobs", bool), fields.get("top_logprobs", int)
    if alternatives and not wanted:
        raise fields.invalid("top_logprobs", "needs logprobs to be true")
    return alternatives or 0 if wanted else None


def _sampling(fields: Fields, logprobs: int | None) -> Sampling:
    biases = fields.child("logit_bias")
    for token in biases.raw:
        if not (token.isdecimal() and len(token) < 10):
            raise fields.invalid("logit_bias", "its keys must be token ids")
    fields.child("stream_options").get("include_usage", bool)
    fields.get("max_tokens", int)
    return read_sampling(
        fields,
        {"max_tokens": "max_completion_tokens"} if "max_completion_tokens" in fields else {},
        stop=fields.strings("stop"),
        n=fields.get("n", int),
        logprobs=logprobs,
        logit_bias={int(token): biases.need(token, float) for token in biases.raw},
    )


def read_completion(body: Document, url: str) -> Generation:
    fields = Fields(body)
    prompts, sampling = _prompts(fields), _sampling(fields, fields.get("logprobs", int))
    if len(prompts) * sampling.n > MAX_SAMPLES:
        raise fields.invalid("prompt", f"the number of prompts times n must be at most {MAX_SAMPLES}")
    if fields.get("echo", bool) and (sampling.logprobs is not None or not isinstance(prompts[0], str)):
        raise fields.unsupported("echo", "echo with logprobs or with token ids")
    generation = Generation(
        model=fields.need("model", str),
        prompts=prompts,
        sampling=replace(sampling, max_tokens=_COMPLETION_TOKENS)
        if sampling.max_tokens is None
        else sampling,
        stream=bool(fields.get("stream", bool)),
        **openai.read_cache_options(fields, ("30m",)),
    )
    fields.only("best_of", sampling.n)
    fields.only("suffix", "")
    fields.finish("cache_prompt", *openai.HARMLESS)
    return generation


def _prompts(fields: Fields) -> tuple[str | tuple[int, ...], ...]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

    prompt = fields.any("prompt")
    batch = prompt if isinstance(prompt, list) and not is_ids(prompt) else [prompt]
    if batch and all(isinstance(each, str) for each in batch):
        return tuple(batch)
    if batch and all(map(is_ids, batch)):
        return tuple(map(tuple, batch))
    raise invalid(("prompt",), "must be a string, a list of token ids, or a list of either")
