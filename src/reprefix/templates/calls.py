"""How a model spells a tool call: learned from its own template, or ours if it has none that we can read."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from reprefix.errors import InvalidInputError
from reprefix.templates.sandbox import ChatTemplate


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """Calls read `before NAME between {ARGUMENTS} (separator NAME between {ARGUMENTS})* after`."""

    before: str
    between: str
    after: str
    separator: str | None  # None if the model makes one call at a time
    marker: str | None  # the start of `before`, if that tells a call from prose; else calls open the reply

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        spelled = (name + self.between + json.dumps(value, ensure_ascii=False) for name, value in calls)
        return self.before + (self.separator or "").join(spelled) + self.after


# Inside a second JSON object, arguments would end in "}}". Models write that as two tokens and tokenizers as
# one, so the next request's reuse would end there.
GENERIC = CallSyntax(
    before="<tool_call>\n",
    between="\n",
    after="\n</tool_call>",
    separator="\n</tool_call>\n<tool_call>\n",
    marker="<tool_call>",
)

_NAME, _ARGUMENTS, _WORDS = "probe_tool", {"probe_key": "probe value"}, "probe words"
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "a key"}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "a tool", "parameters": _SCHEMA}}]
_CALL = {"id": "000000001", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_QUESTION = {"role": "user", "content": "a question"}
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


def learn_syntax(template: ChatTemplate, turn_ends: Collection[str]) -> CallSyntax | None:
    """None unless the template shows tools to the model and spells a call as a name, then JSON arguments."""
    one = _spelling(template, 1, turn_ends)
    if one is None:
        return None
    before, between, after = one
    two = _spelling(template, 2, turn_ends)
    marker = _MARKER.match(before)
    return CallSyntax(before, between, after, two[2] if two else None, marker[0] if marker else None)


def _spelling(template: ChatTemplate, calls: int, turn_ends: Collection[str]) -> list[str] | None:
    """What the template writes around the names and arguments of so many calls."""
    answer = {"role": "assistant", "content": _WORDS}
    calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * calls}
    try:
        head, _, foot = template.render([_QUESTION, answer], _TOOLS, reply=False).partition(_WORDS)
        text = template.render([_QUESTION, calling], _TOOLS, reply=False)
    except InvalidInputError:
        return None
    if _NAME not in head or not text.startswith(head.rstrip()):
        return None
    turn = text.removeprefix(head.rstrip()).removesuffix(foot).strip()
    for end in turn_ends:
        turn = turn.partition(end)[0]
    call = f"{_NAME}(.*?){re.escape(json.dumps(_ARGUMENTS))}(.*?)"
    match = re.fullmatch(f"(.+?){call * calls}", turn, re.DOTALL)
    return list(match.groups()) if match else None
