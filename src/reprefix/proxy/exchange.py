"""What became of one call, gathered as it happens."""

from dataclasses import dataclass, field
from typing import Any

from aiohttp import ClientResponse

from reprefix.providers import Rules
from reprefix.proxy.abridging import Abridged
from reprefix.proxy.reading import Reading
from reprefix.proxy.upstream import Call

CLIENT_LEFT = 499


@dataclass(slots=True)
class Exchange:
    call: Call  # as the client made it
    started_at: float
    url: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    is_metered: bool = False  # it sends a prompt to be computed
    abridged: Abridged | None = None  # if set, `call.request` may lack the middle of its conversation
    rules: Rules | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # what we changed or decided
    expects_hit: bool = False  # by the rules, from a marker of ours
    status: int = CLIENT_LEFT
    ttft_s: float | None = None
    reading: Reading | None = None

    def begin(self, reply: ClientResponse, keep: bool) -> None:
        self.url = str(reply.url)
        if self.is_metered:
            self.reading = Reading(reply.headers, keep)
