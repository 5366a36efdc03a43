"""Spells a prompt in each API's format, most stable part first. Markers come afterwards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from reprefix.chat.request import Document
from reprefix.errors import UnsupportedError
from reprefix.formats.documents import without
from reprefix.prompt.turns import UNNAMED_CALL, Turn, chat_content


@dataclass(frozen=True, slots=True)
class Layout:
    tools: Sequence[Document]
    system: Sequence[str]
    turns: Sequence[Turn]
    allowed: Sequence[str] | None = None  # the tools that may be called; None is all
    required: bool = False


def anthropic(layout: Layout) -> Document:
    tools = [_renamed(tool, "input_schema") for tool in layout.tools]
    system = [{"type": "text", "text": text} for text in layout.system]
    messages = _by_role("content", map(_anthropic_blocks, layout.turns))
    return _given(tools=tools, system=system, messages=messages, tool_choice=_anthropic_choice(layout))


def _anthropic_blocks(turn: Turn) -> tuple[str, list[Document]]:
    if turn.role == "tool":
        return "user", [{"type": "tool_result", "tool_use_id": turn.call_id, "content": "".join(turn.texts)}]
    texts = [{"type": "text", "text": text} for text in turn.texts]
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in turn.calls
    ]
    return turn.role, turn.original_in("anthropic") or texts + calls


def _anthropic_choice(layout: Layout) -> Document | None:
    if layout.allowed is None:
        return {"type": "any"} if layout.required else None
    if not layout.allowed:
        return {"type": "none"}
    if layout.required and len(layout.allowed) == 1:
        return {"type": "tool", "name": layout.allowed[0]}
    raise UnsupportedError(
        "Anthropic's tool_choice allows every tool, none, or exactly one with require_tool=True. "
        "For another subset, name it in the turn's context and refuse other calls.",
        "allowed_tools",
    )


def chat(layout: Layout) -> Document:
    tools = [
        {"type": "function", "function": tool} if "parameters" in tool else tool for tool in layout.tools
    ]
    system = [{"role": "system", "content": chat_content(layout.system)}] if layout.system else []
    turns = [turn.original_in("chat") or turn.as_chat() for turn in layout.turns if _says_anything(turn)]
    named = [{"type": "function", "function": {"name": name}} for name in layout.allowed or ()]
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": _mode(layout), "tools": named}}
    return _given(tools=tools, messages=system + turns, tool_choice=_openai_choice(layout, subset))


def responses(layout: Layout) -> Document:
    """The system text is a message, because `instructions` takes no breakpoint."""
    tools = [
        {"type": "function", "strict": False, **tool} if "parameters" in tool else tool
        for tool in layout.tools
    ]
    items = [_input_message("developer", layout.system)] if layout.system else []
    items += [item for turn in layout.turns for item in _responses_items(turn)]
    named = [{"type": "function", "name": name} for name in layout.allowed or ()]
    subset = {"type": "allowed_tools", "mode": _mode(layout), "tools": named}
    return _given(tools=tools, input=items, tool_choice=_openai_choice(layout, subset))


def _responses_items(turn: Turn) -> list[Document]:
    if turn.role == "user":
        return [_input_message("user", turn.texts)]
    if turn.role == "tool":
        return [{"type": "function_call_output", "call_id": turn.call_id, "output": "".join(turn.texts)}]
    texts = [{"role": "assistant", "content": text} for text in turn.texts]
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments_json}
        for call in turn.calls
    ]
    return turn.original_in("responses") or texts + calls


def _input_message(role: str, texts: Sequence[str]) -> Document:
    return {"role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


def _mode(layout: Layout) -> str:
    return "required" if layout.required else "auto"


def _openai_choice(layout: Layout, subset: Document) -> Document | str | None:
    if layout.allowed is None:
        return "required" if layout.required else None
    return subset if layout.allowed else "none"


def gemini(layout: Layout) -> Document:
    """In the SDK's shape, where all but the conversation is under `config`."""
    functions = [_gemini_function(tool) for tool in layout.tools if "parameters" in tool]
    tools = [{"function_declarations": functions}] if functions else []
    tools += [tool for tool in layout.tools if "parameters" not in tool]
    system = _given(parts=[{"text": text} for text in layout.system])
    names = {call.id: call.name for turn in layout.turns for call in turn.calls}
    contents = _by_role("parts", (_gemini_parts(turn, names) for turn in layout.turns))
    config = _given(tools=tools, system_instruction=system, tool_config=_gemini_choice(layout))
    return {"contents": contents, "config": config}


def _gemini_function(tool: Document) -> Document:
    is_geminis_dialect = tool["parameters"].get("type") == "OBJECT"
    return _renamed(without(tool, "strict"), "parameters" if is_geminis_dialect else "parameters_json_schema")


def _gemini_parts(turn: Turn, names: dict[str, str]) -> tuple[str, list[Document]]:
    if turn.role == "tool":
        result = {"name": names[turn.call_id], "response": {"output": "".join(turn.texts)}}
        named = {} if turn.call_id.startswith(UNNAMED_CALL) else {"id": turn.call_id}
        return "user", [{"function_response": named | result}]
    parts: list[Document] = [{"text": text} for text in turn.texts]
    for call in turn.calls:
        named = {} if call.id.startswith(UNNAMED_CALL) else {"id": call.id}
        parts.append({"function_call": named | {"name": call.name, "args": call.arguments}})
    return "user" if turn.role == "user" else "model", turn.original_in("gemini") or parts


def _gemini_choice(layout: Layout) -> Document | None:
    if layout.allowed is None and not layout.required:
        return None
    mode = "ANY" if layout.required else "VALIDATED" if layout.allowed else "NONE"
    return {"function_calling_config": _given(mode=mode, allowed_function_names=layout.allowed)}


def _says_anything(turn: Turn) -> bool:
    return turn.role == "tool" or bool(turn.texts or turn.calls)


def _renamed(tool: Document, schema_key: str) -> Document:
    return {schema_key if key == "parameters" else key: value for key, value in tool.items()}


def _by_role(key: str, turns: Iterable[tuple[str, list[Document]]]) -> list[Document]:
    """One message for each run of a role: the results of parallel calls must share one."""
    runs = groupby((turn for turn in turns if turn[1]), itemgetter(0))
    return [{"role": role, key: [block for _, blocks in run for block in blocks]} for role, run in runs]


def _given(**fields: object) -> Document:
    return {name: value for name, value in fields.items() if value}
