"""The audit's result. These fields are the `--json` output, so later versions only add to them.

None is "not known": not reported by the provider, not shown by the log, or without a price.
"""

from collections.abc import Iterable

from msgspec import Struct

VERSION = 1


class RequestRow(Struct, kw_only=True, gc=False):
    file: str
    line: int
    time: float | None  # seconds since the epoch
    model: str
    template: int = 0  # the id of a `Template`
    prompt_tokens: int | None
    estimated: bool  # the log has no usage for it, so its tokens and cost come from the rules
    read_tokens: int | None
    written_tokens: int | None
    predicted_read_tokens: int | None
    cost_usd: float | None
    cause: str | None = None
    path: str | None = None
    offset: int | None = None
    before: str | None = None
    after: str | None = None
    lost_tokens: int = 0
    avoidable_usd: float | None = None
    earlier_file: str | None = None
    earlier_line: int | None = None
    provider_reason: str | None = None


class Example(Struct, frozen=True, kw_only=True):
    cause: str
    title: str
    file: str
    line: int
    earlier_file: str | None = None
    earlier_line: int | None = None
    path: str | None = None
    offset: int | None = None
    before: str | None = None
    after: str | None = None
    detail: str = ""
    prompt_tokens: int = 0
    read_tokens: int = 0
    lost_tokens: int = 0
    break_tokens: int | None = None  # how far into the prompt the difference lies


class Finding(Struct, frozen=True, kw_only=True):
    cause: str
    title: str
    place: str | None
    templates: list[int]  # their ids, the costliest first
    requests: int
    lost_tokens: int
    avoidable_usd: float | None
    fix: str
    example: Example  # the costliest of the first template


class Spread(Struct, frozen=True):
    median: float
    p90: float


class Variants(Struct, frozen=True, kw_only=True):
    """Versions of one system prompt, in characters."""

    count: int
    length: int
    shared: int  # anywhere in them
    common_start: int
    shared_excerpt: str
    differing_excerpts: list[str]


class Template(Struct, frozen=True, kw_only=True):
    id: int
    name: str
    models: list[str]
    requests: int
    hit_rate: float | None
    prompt_tokens: int
    read_tokens: int  # as reported, else as predicted; so are the writes
    written_tokens: int
    unread_written_tokens: int | None
    lost_tokens: int
    median_prompt_tokens: int
    median_common_prefix_tokens: int | None
    lifetime_s: float | None
    pause_s: Spread | None
    pauses_past_lifetime: int
    hit_ttft_s: Spread | None
    miss_ttft_s: Spread | None
    cost_usd: float | None
    avoidable_usd: float | None
    variants: Variants | None
    misses: list[Example]  # the costliest of each of its three costliest kinds


class Period(Struct, frozen=True, kw_only=True):
    start: float  # seconds since the epoch; the request's number, from 1, in a log without times
    requests: int = 0
    hit_rate: float | None = None
    cost_usd: float = 0.0
    avoidable_usd: float = 0.0


class Summary(Struct, frozen=True, kw_only=True):
    requests: int = 0
    hit_rate: float | None = None  # of the prompt tokens of the requests that report reads
    predicted_hit_rate: float | None = None
    spent_usd: float | None = None
    saved_usd: float | None = None  # against no caching, net of write premiums and storage
    avoidable_usd: float | None = None
    estimated_usd: float | None = None  # the input cost of the requests without usage
    storage_usd: float = 0.0  # part of what was spent
    prompt_tokens: int = 0
    read_tokens: int = 0
    written_tokens: int = 0
    output_tokens: int = 0
    lost_tokens: int = 0
    undiagnosed_tokens: int = 0  # paid for again, for a reason that only the prompts would show
    undiagnosed_usd: float | None = None  # what they cost beyond a read; no part of what was avoidable
    requests_tokenized: int = 0  # matched token by token
    requests_without_prompt: int = 0
    requests_without_usage: int = 0
    requests_without_reads: int = 0  # with usage that does not say what was read
    unpriced_models: list[str] = []
    first_time: float | None = None
    last_time: float | None = None


class Input(Struct, frozen=True, kw_only=True):
    files: int
    records: int
    merged: int
    bad: int
    truncated: int
    skipped: dict[str, int]
    formats: dict[str, int]
    unread_files: int
    other_files: int
    problems: list[str]


class Scenario(Struct, frozen=True):
    name: str
    options: str
    input_usd: float | None
    input_tokens: float  # what it costs, in uncached tokens


class Report(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    summary: Summary
    findings: list[Finding]
    templates: list[Template]
    timeline: list[Period]
    forecast: list[Scenario] | None
    input: Input
    requests: list[RequestRow]


def total_usd(amounts: Iterable[float | None]) -> float | None:
    """The sum of the amounts that are known, if any is."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None
