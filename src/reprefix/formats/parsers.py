"""Splits each format's request into segments, in the order that the model reads them.

Parsing is lenient: it needs only the outline of the prompt, and keeps blocks that it does not know as opaque
segments. Whether a server can run the request is for `formats.serving` to say.
"""

import re
from collections.abc import Mapping
from typing import Any

from reprefix.chat.request import Document, Kind, Location, Section
from reprefix.formats.documents import dig, encode, expect, without
from reprefix.formats.segments import BlockTypes, Splitter, flattened

Parsed = tuple[Splitter, Document]
"""The segments and markers, and the settings."""

_ANTHROPIC: BlockTypes = {
    "tool": ("tool", True),
    "text": ("text", True),
    "image": ("image", True),
    "document": ("document", True),
    "search_result": ("document", True),
    "thinking": ("thinking", False),
    "redacted_thinking": ("thinking", False),
    "tool_use": ("tool_call", True),
    "tool_result": ("tool_result", True),
    **dict.fromkeys(
        (
            "server_tool_use",
            "mcp_tool_use",
            "mcp_tool_result",
            "web_search_tool_result",
            "web_fetch_tool_result",
            "code_execution_tool_result",
            "bash_code_execution_tool_result",
            "text_editor_code_execution_tool_result",
            "tool_search_tool_result",
            "container_upload",
            "compaction",
        ),
        ("opaque", True),
    ),
}
_CHAT: BlockTypes = {
    "text": ("text", True),
    "image_url": ("image", True),
    "file": ("document", True),
    "input_audio": ("document", True),
    "thinking": ("thinking", False),
}
_RESPONSES: BlockTypes = {
    "input_text": ("text", True),
    "output_text": ("text", False),
    "input_image": ("image", True),
    "input_file": ("document", True),
}
_ITEMS: Mapping[str, tuple[str, Kind]] = {
    "reasoning": ("assistant", "thinking"),
    "function_call": ("assistant", "tool_call"),
    "custom_tool_call": ("assistant", "tool_call"),
    "function_call_output": ("tool", "tool_result"),
    "custom_tool_call_output": ("tool", "tool_result"),
}
_KEYED_PARTS: Mapping[str, Kind] = {
    "text": "text",
    "functionCall": "tool_call",
    "function_call": "tool_call",
    "functionResponse": "tool_result",
    "function_response": "tool_result",
    "inlineData": "image",
    "inline_data": "image",
    "fileData": "document",
    "file_data": "document",
    "toolSpec": "tool",
    "toolUse": "tool_call",
    "toolResult": "tool_result",
    "reasoningContent": "thinking",
    "image": "image",
    "document": "document",
    "video": "document",
}
"""Gemini and Converse name a part by its key."""


def camel(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name) if "_" in name else name


def _role(message: Any, at: Location) -> str:
    role = message.get("role") if type(message) is dict else expect(message, dict, at).get("role")
    return role if type(role) is str else expect(role, str, (*at, "role"))


def _section(split: Splitter, role: str) -> Section:
    """OpenAI's system prompt is the opening run of system and developer messages."""
    opening = not split.segments or split.segments[-1].section != "messages"
    return "system" if opening and role in ("system", "developer") else "messages"


def anthropic(body: Document) -> Parsed:
    split = Splitter(body, _ANTHROPIC)
    split.tools(body.get("tools"), ("tools",))
    split.content("system", "system", ("system",), body.get("system") or [])
    for index, message in enumerate(expect(body.get("messages"), list, ("messages",))):
        role = _role(message, ("messages", index))
        split.content("messages", role, ("messages", index, "content"), message.get("content"))
    split.mark_automatically()
    return split, without(body, "tools", "system", "messages")


def chat(body: Document) -> Parsed:
    split = Splitter(body, _CHAT)
    split.tools(body.get("tools"), ("tools",))
    split.tools(body.get("functions"), ("functions",))
    for index, message in enumerate(expect(body.get("messages"), list, ("messages",))):
        _chat_message(split, message, ("messages", index))
    split.mark_automatically()
    return split, without(body, "tools", "functions", "messages")


def _chat_message(split: Splitter, message: Any, at: Location) -> None:
    role = _role(message, at)
    section, content = _section(split, role), message.get("content")
    if len(message) == 2 and content is not None:
        split.content(section, role, (*at, "content"), content, b"[]")
        return
    if reasoning := message.get("reasoning_content"):
        split.whole(section, role, "thinking", (*at, "reasoning_content"), reasoning)
    if content or (content is not None and role != "assistant"):
        speaker = [value for value in (message.get("name"), message.get("tool_call_id")) if value]
        split.content(section, role, (*at, "content"), content, encode(speaker))
    calls = message.get("tool_calls")
    for index, call in enumerate(expect(calls, list, (*at, "tool_calls")) if calls else ()):
        where = (*at, "tool_calls", index)
        split.whole(section, role, "tool_call", where, split.unmarked(expect(call, dict, where), where))
    if call := message.get("function_call"):
        split.whole(section, role, "tool_call", (*at, "function_call"), call)
    if "cache_control" in message:  # LiteLLM's spelling, for the message's last block
        split.mark(len(split.segments) - 1, "cache_control", message["cache_control"], (*at, "cache_control"))


def responses(body: Document) -> Parsed:
    split = Splitter(body, _RESPONSES)
    split.tools(body.get("tools"), ("tools",))
    if instructions := body.get("instructions"):
        split.content("system", "system", ("instructions",), instructions, b"[]")
        split.forbid_marker()
    items = body.get("input") or []
    if isinstance(items, str):
        split.content("messages", "user", ("input",), items, b"[]")
    else:
        for index, item in enumerate(expect(items, list, ("input",))):
            _responses_item(split, expect(item, dict, ("input", index)), ("input", index))
    return split, without(body, "tools", "instructions", "input")


def _responses_item(split: Splitter, item: Document, at: Location) -> None:
    if "role" in item and "content" in item:
        role = _role(item, at)
        split.content(_section(split, role), role, (*at, "content"), item["content"], b"[]")
        if role == "assistant" and isinstance(item["content"], str):
            split.forbid_marker()  # as a part it would be `output_text`, which takes none
        return
    name = str(item.get("type"))
    role, kind = _ITEMS.get(name, ("tool" if name.endswith("_output") else "assistant", "opaque"))
    plain = item
    if isinstance(item.get("output"), list):
        item = split.nested(item, "output", at)
        plain = flattened(item, "output")
    if kind != "opaque" and ("id" in plain or "status" in plain):
        plain = without(plain, "id", "status")  # bookkeeping that the model never reads
    markable = kind == "tool_result" and isinstance(item.get("output"), str | list) and bool(item["output"])
    split.whole("messages", role, kind, at, item, markable, plain)


def completions(body: Document) -> Parsed:
    """A batch of prompts has no common order, so its first stands for it."""
    split, prompt = Splitter(body, {}), body.get("prompt")
    at: Location = ("prompt",)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt, at = prompt[0], ("prompt", 0)
    if isinstance(prompt, list):
        split.whole("messages", "user", "opaque", at, prompt)
    else:
        split.content("messages", "user", at, expect(prompt, str, at))
        split.forbid_marker()
    return split, without(body, "prompt")


def gemini(body: Document) -> Parsed:
    split = Splitter(body, {})
    for at, tool in _one_or_many(body.get("tools"), ("tools",)):
        for name, value in expect(tool, dict, at).items():
            declared = camel(name) == "functionDeclarations"
            for where, each in _one_or_many(value, (*at, name)) if declared else [((*at, name), value)]:
                if each is not None:
                    definition = expect(each, dict, where)
                    split.whole(
                        "tools", "", "tool", where, definition, plain=None if declared else {name: each}
                    )
    for name in ("systemInstruction", "system_instruction"):
        if body.get(name):
            _gemini_content(split, "system", body[name], (name,))
    for at, content in _one_or_many(body.get("contents"), ("contents",)):
        _gemini_content(split, "messages", content, at)
    settings = {camel(name): value for name, value in body.items() if value is not None}
    return split, without(settings, "tools", "systemInstruction", "contents")


def _one_or_many(value: Any, at: Location) -> list[tuple[Location, Any]]:
    """Gemini takes a lone value wherever it takes a list."""
    if isinstance(value, list):
        return [((*at, index), each) for index, each in enumerate(value)]
    return [] if value is None else [(at, value)]


def _gemini_content(split: Splitter, section: Section, content: Any, at: Location) -> None:
    speaker = "assistant" if expect(content, dict, at).get("role") == "model" else "user"
    role = "system" if section == "system" else speaker
    for where, part in _one_or_many(content.get("parts"), (*at, "parts")):
        kind = "thinking" if dig(part, "thought") and "text" in part else _keyed_kind(part, where)
        plain = part["text"] if kind == "text" else part
        split.whole(section, role, kind, where, part, plain=plain)


def _keyed_kind(part: Any, at: Location) -> Kind:
    for name, value in expect(part, dict, at).items():
        if value is not None and name in _KEYED_PARTS:
            return _KEYED_PARTS[name]
    return "opaque"


def converse(body: Document) -> Parsed:
    split = Splitter(body, {})
    config = expect(body.get("toolConfig") or {}, dict, ("toolConfig",))
    _converse_blocks(split, "tools", "", config.get("tools"), ("toolConfig", "tools"))
    _converse_blocks(split, "system", "system", body.get("system"), ("system",))
    for index, message in enumerate(expect(body.get("messages"), list, ("messages",))):
        role = _role(message, ("messages", index))
        _converse_blocks(split, "messages", role, message.get("content"), ("messages", index, "content"))
    settings = without(body, "toolConfig", "system", "messages")
    if "toolChoice" in config:
        settings["toolConfig.toolChoice"] = config["toolChoice"]
    return split, settings


def _converse_blocks(split: Splitter, section: Section, role: str, blocks: Any, at: Location) -> None:
    for index, block in enumerate(expect(blocks or [], list, at)):
        where = (*at, index)
        kind = _keyed_kind(block, where)
        marker = block.get("cachePoint")
        # Converse gives the marker an element of its own; Nova's native form puts it in the block.
        if block := without(block, "cachePoint") if "cachePoint" in block else block:
            split.whole(section, role, kind, where, block, kind != "thinking" and block.get("text") != "")
        split.mark(len(split.segments) - 1, "cachePoint", marker, (*where, "cachePoint"))
