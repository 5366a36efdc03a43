"""What every log reader yields, whatever wrote the log."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from reprefix.chat.request import Request
from reprefix.chat.usage import Receipt, Usage

MAX_NAMED_PROBLEMS = 20

Fidelity = Literal["exact", "normalized", "truncated", "usage"]
"""How much of the request survives: the body as sent; its content, perhaps without markers or key order;
content with long strings cut, so that prompts which look equal may not be; or nothing."""


class Origin(Struct, frozen=True, gc=False):
    """Where an entry stands in its log, and where `reread` finds its request again."""

    file: str
    line: int  # from 1; where records share a line or an envelope, the record's number
    store: str = ""
    offset: int = 0
    length: int = 0


class Entry(Struct, frozen=True, kw_only=True):
    """One call to a model. Anything that the log does not say is None or empty."""

    origin: Origin = Origin("", 0)
    producer: str  # "exchange", "litellm", "claude-code" and so on
    fidelity: Fidelity
    request: Request | None = None
    original: Request | None = None  # what the client sent, where our proxy made `request` of it
    is_ping: bool = False  # our proxy sent it, to keep an entry warm
    markers_lost: bool = False  # the request may have had markers that the log does not show
    receipt: Receipt = Receipt()
    model: str = ""  # as the reply names it, else as the request does
    provider: str = ""  # as the log names it: "anthropic", "bedrock", "openai"
    start: float | None = None  # seconds since the epoch
    ttft_s: float | None = None
    status: int | None = None
    host: str = ""  # the host, deployment or region: different hosts have different caches
    tenant: str = ""
    template: str = ""
    call_id: str = ""  # set where the producer may log one call several times
    chain: str = ""  # the conversation or sub-agent, where the log names one
    compacted: bool = False  # the log says that the chain's history was summarized just before this call
    batch: bool = False
    operation: Literal["generate", "create_cache", "update_cache", "delete_cache"] = "generate"
    cache_name: str = ""  # the Gemini `cachedContents/…` that the call creates, changes or uses
    cache_ttl_s: float | None = None  # the lifetime, from this call on, that it was given

    @property
    def usage(self) -> Usage | None:
        return self.receipt.usage


Outcome = Entry | str
"""What a reader makes of a record: an entry, or the reason for skipping it."""

NO_CALL = "not a model call"
FAILED = "failed call"


@dataclass(slots=True)
class Tally:
    """What became of every record: `records` is the sum of entries, merged, skipped and bad."""

    files: int = 0
    records: int = 0
    entries: int = 0
    merged: int = 0  # further records of a call that is counted once
    bad: int = 0
    truncated: int = 0  # entries whose prompts the producer cut
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    producers: Counter[str] = field(default_factory=Counter)  # entries by producer
    unread_files: int = 0
    other_files: int = 0  # in folders, and passed over because their names are not those of logs
    problems: list[str] = field(default_factory=list)  # the first few bad lines and unread files, with causes

    def name(self, problem: str) -> None:
        if len(self.problems) < MAX_NAMED_PROBLEMS:
            self.problems.append(problem)

    def add(self, other: "Tally") -> None:
        self.files += other.files
        self.records += other.records
        self.entries += other.entries
        self.merged += other.merged
        self.bad += other.bad
        self.truncated += other.truncated
        self.skipped += other.skipped
        self.producers += other.producers
        self.unread_files += other.unread_files
        self.other_files += other.other_files
        for problem in other.problems:
            self.name(problem)
