"""The shapes of traffic. Each is built from `draw(tokens)`, which gives fresh material of that length."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Generic, TypeVar

Text = TypeVar("Text")


@dataclass(frozen=True)
class Conversation(Generic[Text]):
    system: Text | None
    turns: list[Text]


@dataclass(frozen=True)
class Workload:
    prefixes: int  # distinct system prompts; with none, nothing is shared
    prefix_tokens: int
    conversations: int
    turns: int
    turn_tokens: int
    clients: int
    output_tokens: int
    options: dict[str, Any] = field(default_factory=dict)  # added to each request

    def build(self, draw: Callable[[int], Text], random: Random) -> list[Conversation[Text]]:
        systems = [draw(self.prefix_tokens) for _ in range(self.prefixes)] or [None]
        conversations = [
            Conversation(systems[index % len(systems)], [draw(self.turn_tokens) for _ in range(self.turns)])
            for index in range(self.conversations)
        ]
        random.shuffle(conversations)
        return conversations


HEADLINE = {
    "burst": Workload(1, 2000, 32, 1, 45, clients=16, output_tokens=32),
    "agents": Workload(1, 1950, 8, 4, 90, clients=8, output_tokens=32),
    "documents": Workload(4, 1450, 32, 1, 30, clients=8, output_tokens=16),
    "chat": Workload(1, 1950, 1, 6, 50, clients=1, output_tokens=48),
    "unshared": Workload(0, 0, 8, 1, 525, clients=4, output_tokens=32),
}
_LIST = {"type": "array", "items": {"type": "string"}, "minItems": 40}  # no reply gets to its end
SCHEMA = {
    "type": "object",
    "properties": {"points": _LIST},
    "required": ["points"],
    "additionalProperties": False,
}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA, "strict": True}}
WORKLOADS = HEADLINE | {
    "short": Workload(1, 170, 32, 1, 30, clients=16, output_tokens=32),
    "long": Workload(1, 7000, 16, 1, 45, clients=8, output_tokens=32),
    "crowd": Workload(1, 2000, 128, 1, 45, clients=64, output_tokens=32),
    "top-p": replace(HEADLINE["burst"], options={"temperature": 0.8, "top_p": 0.9}),
    "grammar": replace(HEADLINE["burst"], options={"response_format": _FORMAT}),
}
