"""The requests of OpenAI's Responses API."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from reprefix.chat.generation import Generation, Reasoning, Role, Text, ToolCall, ToolResult, Turn
from reprefix.chat.request import Document
from reprefix.formats.serving import openai
from reprefix.formats.serving.common import Marks, read_marks, read_sampling
from reprefix.formats.serving.fields import Fields

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


def read(body: Document, url: str) -> Generation:
    fields, marks = Fields(body), read_marks("responses", body)
    tools, choice = openai.read_tools(fields, marks)
    text, effort = fields.child("text"), fields.child("reasoning").get("effort", str)
    alternatives = fields.get("top_logprobs", int)
    scored = "message.output_text.logprobs" in fields.strings("include")
    names = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
    sampling = read_sampling(fields, names, logprobs=alternatives or 0 if scored else alternatives or None)
    prewarm = fields.child("prompt_cache_options").get("prewarm", bool)
    generation = Generation(
        model=fields.need("model", str),
        instructions=fields.get("instructions", str) or "",
        turns=_turns(fields, marks),
        tools=tools,
        tool_choice=choice,
        schema=openai.read_schema(text.child("format")),
        sampling=replace(sampling, max_tokens=0) if prewarm else sampling,
        thinking=openai.thinks(effort),
        effort=effort,
        stream=bool(fields.get("stream", bool)),
        previous_response_id=fields.get("previous_response_id", str),
        store=fields.get("store", bool) is not False,
        **openai.read_cache_options(fields, ("30m", "12h"), "prewarm"),
    )
    if not (generation.turns or generation.instructions or generation.previous_response_id):
        raise fields.invalid("input", "is required")
    fields.only("background", False)
    fields.only("truncation", "disabled")
    text.finish("verbosity")
    fields.finish("client_metadata", "max_tool_calls", *openai.HARMLESS)  # the limit is on built-in tools
    return generation


def _turns(fields: Fields, marks: Marks) -> tuple[Turn, ...]:
    """What the model said in one go arrives as several items, and is one turn again."""
    if isinstance(text := fields.any("input"), str):
        return (Turn("user", (Text(text, marks.get(("input",))),)),)
    turns: list[Turn] = []
    items = (_turn(item, marks) for item in fields.children("input"))
    for role, run in groupby(items, lambda turn: turn.role):
        if role == "assistant":
            turns.append(Turn(role, tuple(part for turn in run for part in turn.parts)))
        else:
            turns += run
    return tuple(turns)


def _turn(item: Fields, marks: Marks) -> Turn:
    match kind := item.get("type", str) or "message":
        case "message":
            role = _ROLES[item.word("role", _ROLES)]
            if "content" not in item:
                raise item.invalid("content", "is required")
            return Turn(role, tuple(openai.read_content(item, "content", marks)))
        case "reasoning":
            return Turn("assistant", tuple(_reasoning(item)))
        case "function_call":
            call = ToolCall(item.need("call_id", str), item.need("name", str), item.need("arguments", str))
            return Turn("assistant", (call,))
        case "function_call_output":
            content = tuple(openai.read_content(item, "output", {}))
            return Turn("tool", (ToolResult(item.need("call_id", str), content, ttl_s=marks.get(item.at)),))
    raise item.unsupported("type", f"an item of type {kind}")


def _reasoning(item: Fields) -> Iterator[Reasoning]:
    """`encrypted_content` was sealed by another model, and is of no use to this one."""
    parts = item.children("content" if item.any("content") else "summary")
    if text := "".join(part.need("text", str) for part in parts):
        yield Reasoning(text)
