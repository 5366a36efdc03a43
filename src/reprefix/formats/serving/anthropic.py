"""The requests of Anthropic's Messages API."""

from collections.abc import Iterator

from reprefix.chat.generation import (
    Generation,
    Image,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
    ToolResult,
)
from reprefix.chat.request import Document
from reprefix.formats.documents import dig, encode
from reprefix.formats.segments import is_billing_line
from reprefix.formats.serving.common import (
    Marks,
    checked_choice,
    into_turns,
    read_marks,
    read_sampling,
    read_tool,
)
from reprefix.formats.serving.fields import Fields

_ROLES: tuple[Role, ...] = ("user", "assistant", "system")
_HARMLESS = ("metadata", "service_tier", "inference_geo", "speed", "user_profile_id", "workspace_id")
_BLOCK_ROLES = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


def read(body: Document, url: str) -> Generation:
    generation = read_count(body, url)
    fields = Fields(body)
    if fields.need("max_tokens", int) == 0:
        conflicts = {
            "stream": generation.stream,
            "thinking": dig(body, "thinking", "type") == "enabled",
            "output_config.format": generation.schema is not None,
            "a forced tool_choice": generation.tool_choice.mode == "required",
        }
        if conflict := next((name for name, present in conflicts.items() if present), None):
            raise fields.invalid("max_tokens", f"0 only warms the cache, and cannot go with {conflict}")
    return generation


def read_count(body: Document, url: str) -> Generation:
    fields, marks = Fields(body), read_marks("anthropic", body)
    fields.only("thread")
    if not fields.need("messages", list):
        raise fields.invalid("messages", "at least one message is required")
    turns = tuple(into_turns(_parts(fields, marks)))
    tools = tuple(_tool(tool, marks) for tool in fields.children("tools"))
    output = fields.child("output_config")
    thinking = fields.child("thinking").word("type", ("enabled", "adaptive", "disabled"), "disabled")
    generation = Generation(
        model=fields.need("model", str),
        turns=turns,
        prefill=bool(turns) and turns[-1].role == "assistant",
        tools=tools,
        tool_choice=checked_choice(_tool_choice(fields.child("tool_choice")), tools, ("tool_choice",)),
        schema=_schema(output, "format") or _schema(fields, "output_format"),
        sampling=read_sampling(fields, {"stop": "stop_sequences"}, stop=fields.strings("stop_sequences")),
        thinking=None if thinking == "adaptive" else thinking == "enabled",
        thinking_tokens=_budget(fields.child("thinking")) if thinking == "enabled" else None,
        effort=output.get("effort", str),
        stream=bool(fields.get("stream", bool)),
        salt=fields.get("cache_salt", str) or "",
    )
    for edit in fields.child("context_management").children("edits"):
        if edit.any("keep") not in ("all", {"type": "all"}):  # Claude Code sends an edit that clears nothing
            raise edit.unsupported("type", "editing the context")
    fields.child("diagnostics").only("previous_message_id")
    output.finish()
    fields.finish("system", "cache_control", *_HARMLESS)
    return generation


def _budget(thinking: Fields) -> int:
    if (tokens := thinking.need("budget_tokens", int)) < 1:
        raise thinking.invalid("budget_tokens", "must be positive")
    return tokens


def _parts(fields: Fields, marks: Marks) -> Iterator[tuple[Role, Part]]:
    for part in _content(fields, "system", "system", marks):
        if not (isinstance(part, Text) and is_billing_line(part.text)):
            yield "system", part
    for message in fields.children("messages"):
        role = message.word("role", _ROLES)
        yield from ((role, part) for part in _content(message, "content", role, marks))
        message.finish()


def _content(fields: Fields, name: str, role: Role, marks: Marks) -> Iterator[Part]:
    if isinstance(text := fields.any(name), str):
        yield Text(text, marks.get(fields.where(name)))
        return
    for block in fields.children(name):
        kind, ttl_s = block.need("type", str), marks.get(block.at)
        if _BLOCK_ROLES.get(kind, role) != role:
            raise block.invalid("type", f"a {kind} block belongs in a message of role {_BLOCK_ROLES[kind]}")
        if kind != "redacted_thinking":  # sealed by another model, and of no use to this one
            yield _block(block, kind, ttl_s)


def _block(block: Fields, kind: str, ttl_s: int | None) -> Part:
    match kind:
        case "text":
            return Text(block.need("text", str), ttl_s)
        case "thinking":
            return Reasoning(block.need("thinking", str))
        case "tool_use":
            arguments = encode(block.need("input", dict)).decode()
            return ToolCall(block.need("id", str), block.need("name", str), arguments, ttl_s)
        case "tool_result":
            parts = _content(block, "content", "tool", {})
            content = tuple(part for part in parts if isinstance(part, Text | Image))
            failed = bool(block.get("is_error", bool))
            return ToolResult(block.need("tool_use_id", str), content, is_error=failed, ttl_s=ttl_s)
        case "image" | "document":
            return _source(block, kind, ttl_s)
    raise block.unsupported("type", f"a block of type {kind}")


def _source(block: Fields, kind: str, ttl_s: int | None) -> Text | Image:
    source = block.child("source")
    form = source.need("type", str)
    if (kind, form) == ("image", "base64"):
        return Image(source.binary("data"), ttl_s)
    if (kind, form) != ("document", "text"):
        raise source.unsupported("type", f"a source of type {form} for this {kind}")
    block.child("citations").only("enabled", False)
    lines = (block.get("title", str), block.get("context", str), source.need("data", str))
    return Text("\n".join(line for line in lines if line), ttl_s)


def _tool(tool: Fields, marks: Marks) -> Tool:
    if (kind := tool.get("type", str)) not in (None, "custom"):
        raise tool.unsupported("type", f"the built-in tool {kind}")
    tool.only("input_examples", [])
    return read_tool(tool, tool.need("input_schema", dict), marks.get(tool.at))


def _tool_choice(choice: Fields) -> ToolChoice:
    kind = choice.word("type", ("auto", "any", "tool", "none"), "auto")
    return ToolChoice(
        "auto" if kind == "auto" else "none" if kind == "none" else "required",
        (choice.need("name", str),) if kind == "tool" else None,
        not choice.get("disable_parallel_tool_use", bool),
    )


def _schema(fields: Fields, name: str) -> Document | None:
    if name not in fields:
        return None
    fields.child(name).word("type", ("json_schema",))
    return fields.child(name).need("schema", dict)
