"""A request as a server sees it: what to generate, checked and free of any API's spelling.

A `ttl_s` on a tool or a part asks that the prompt up to its end stay cached for that long.
"""

from dataclasses import dataclass, field
from typing import Literal

from reprefix.chat.request import Document
from reprefix.chat.sampling import Sampling

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    ttl_s: int | None = None


@dataclass(frozen=True, slots=True)
class Image:
    data: bytes  # an encoded file
    ttl_s: int | None = None


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    ttl_s: int | None = None


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str  # may be empty in Gemini's format
    name: str
    arguments: str  # JSON text, though OpenAI's formats let a client send any text
    ttl_s: int | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    id: str  # the call's
    content: tuple[Text | Image, ...]
    name: str = ""  # the tool's, where the API repeats it
    is_error: bool = False
    ttl_s: int | None = None


Part = Text | Image | Reasoning | ToolCall | ToolResult


@dataclass(frozen=True, slots=True)
class Turn:
    """A tool turn holds exactly one result. Only an assistant turn holds reasoning and calls."""

    role: Role
    parts: tuple[Part, ...]
    name: str = ""  # the speaker's


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Document  # a JSON schema
    strict: bool = False
    ttl_s: int | None = None


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    allowed: tuple[str, ...] | None = None  # None allows every tool; a forced call is "required" and one name
    parallel: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    model: str
    turns: tuple[Turn, ...] = ()
    prompts: tuple[str | tuple[int, ...], ...] = ()  # instead of turns: raw texts or token ids
    prefill: bool = False  # the reply continues the last turn, which is the assistant's
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    schema: Document | None = None  # the JSON schema that the reply's text must follow
    sampling: Sampling = field(default_factory=Sampling)  # with max_tokens 0, the request only warms
    thinking: bool | None = None  # None leaves it to the model's template
    thinking_tokens: int | None = None  # a budget for reasoning
    effort: str | None = None
    stream: bool = False
    salt: str = ""
    cache_key: str = ""
    ttl_s: int | None = None  # asks that the whole prompt stay cached
    instructions: str = ""  # Responses: a system turn ahead of all others, not inherited by later requests
    previous_response_id: str | None = None
    store: bool = False
    cached_content: str | None = None  # "cachedContents/<id>"
