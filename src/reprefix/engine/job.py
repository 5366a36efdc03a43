"""What callers hand to the engine, and what they hear back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from reprefix.chat.sampling import Sampling

EVERYONE = "*"
"""The tenant whose prefixes every other tenant may read. Only the operator's own prompts go there."""


@dataclass(frozen=True, slots=True)
class Lease:
    """Asks that the prompt's first `tokens` stay cached. A lease that does not fit its budget is skipped.

    An unnamed lease is renewed by each hit. A named one is not, and fails the job if it does not fit.
    """

    tokens: int  # in a job an image counts as its one placeholder, and in `Started` as all its tokens
    ttl_s: float  # may be infinite
    name: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A tokenized prompt. Jobs share KV only if tenant, salt and adapter are all equal."""

    tokens: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    tenant: str = ""
    salt: str = ""
    adapter: str | None = None
    leases: tuple[Lease, ...] = ()
    grammar: str | None = None  # in llguidance's form: Lark text or its JSON
    images: tuple[bytes, ...] = ()  # encoded files, one for each image placeholder among the tokens


@dataclass(frozen=True, slots=True)
class Started:
    """The prompt is computed. This comes once, before any other event."""

    prompt_tokens: int  # with each image's tokens
    cached_tokens: int
    leased: tuple[Lease, ...]  # those granted, shortest first


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    piece: bytes  # the token's own bytes, which may be part of a character
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    """One generated token. `text` is what became final with it: whole characters, and never a stop string."""

    sample: int
    token: int
    text: str
    logprob: Logprob | None = None
    alternatives: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class Finished:
    """A sample has ended. The job is over when each of its `n` samples has."""

    sample: int
    reason: Literal["end", "stop", "length"]  # the model's own end, a stop string, or a limit
    output_tokens: int
    stop: str | None = None


@dataclass(frozen=True, slots=True)
class Failed:
    """The job is over, with no further events."""

    error: Exception


Event = Started | Token | Finished | Failed
Listener = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Stats:
    """Counts since start, and gauges."""

    tokens_reused: int
    tokens_from_disk: int
    tokens_computed: int
    tokens_generated: int
    tokens_evicted: int
    image_tiles_encoded: int
    preemptions: int
    pages_total: int
    pages_used: int
    pages_leased: int
    running: int
    waiting: int
