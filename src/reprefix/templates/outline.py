"""What a reply may hold. The grammar makes a model keep to it, and the reader relies on that."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from reprefix.chat.generation import Generation
from reprefix.errors import InvalidInputError
from reprefix.templates.calls import GENERIC, CallSyntax
from reprefix.templates.schemas import Schema, narrow

MAX_CALLS = 32

_USUAL_REPLY_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Thought:
    opening: str
    closing: str
    is_open: bool  # the prompt has written the opening already
    budget_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """Perhaps a thought; then prose, JSON, calls, or prose followed by calls."""

    thought: Thought | None = None
    syntax: CallSyntax | None = None  # None if the prompt shows no tools
    tools: Mapping[str, Schema] = field(default_factory=dict)  # those that may be called
    must_call: bool = False
    max_calls: int = 1
    schema: Schema | None = None  # of the answer, in place of prose
    lead: str = ""  # what the template puts ahead of a reply in history, but not in the generation prompt

    @property
    def marker(self) -> str | None:
        """What ends prose and starts calls. Without one, calls can only open the reply."""
        return self.syntax.marker if self.syntax and self.schema is None else None


def outline_reply(
    generation: Generation, syntax: CallSyntax, thought: Thought | None, *, lead: str, is_small: bool
) -> Outline:
    choice = generation.tool_choice
    budget = (generation.sampling.max_tokens or _USUAL_REPLY_TOKENS) if is_small else None
    tools = {
        tool.name: narrow({"type": "object"} | tool.parameters, budget, strict=tool.strict)
        for tool in generation.tools
        if choice.mode != "none" and (choice.allowed is None or tool.name in choice.allowed)
    }
    if choice.mode == "required" and not tools:
        raise InvalidInputError("a tool call is required, but none of the tools may be called")
    return Outline(
        thought=thought,
        syntax=syntax if generation.tools else None,
        tools=tools,
        must_call=choice.mode == "required",
        max_calls=MAX_CALLS if choice.parallel and not (is_small and syntax is GENERIC) else 1,
        schema=None if generation.schema is None else narrow(generation.schema, budget, strict=True),
        lead=lead,
    )
