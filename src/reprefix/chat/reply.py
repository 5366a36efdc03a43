"""A reply as it unfolds, free of any API's spelling. `sample` counts across all prompts and samples."""

from dataclasses import dataclass
from typing import Literal

from reprefix.chat.usage import Usage


@dataclass(frozen=True, slots=True)
class Scored:
    """A token with its log probability, and the likeliest tokens at its place."""

    token: int
    piece: bytes
    logprob: float
    alternatives: tuple["Scored", ...] = ()


@dataclass(frozen=True, slots=True)
class Began:
    """A prompt is computed. This comes first, and once more for each further prompt of a completion."""

    usage: Usage  # of the input


@dataclass(frozen=True, slots=True)
class Delta:
    """More text, more reasoning, or more of the arguments of the call that began last."""

    sample: int
    kind: Literal["text", "reasoning", "arguments"]
    text: str
    scores: tuple[Scored, ...] = ()


@dataclass(frozen=True, slots=True)
class CallBegan:
    sample: int
    name: str


@dataclass(frozen=True, slots=True)
class Ended:
    sample: int
    reason: Literal["end", "stop", "length"]  # the model's own end, a stop string, or a limit
    output_tokens: int
    stop: str | None = None
    reasoning_tokens: int = 0  # among the output tokens


ReplyEvent = Began | Delta | CallBegan | Ended
