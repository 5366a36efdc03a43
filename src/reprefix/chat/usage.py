"""What a provider says that a request used."""

from msgspec import Struct


class Usage(Struct, frozen=True, kw_only=True, gc=False):
    """Disjoint token counts. None is "not reported", which is not zero."""

    fresh: int  # input that was neither read from the cache nor written to it
    read: int | None = None
    written: int | None = None  # for the default lifetime, or for one that the reply does not name
    written_long: int | None = None  # for the longer lifetime: Anthropic's 1h, OpenAI's 12h
    output: int | None = None  # with reasoning

    @property
    def all_written(self) -> int:
        return (self.written or 0) + (self.written_long or 0)

    @property
    def prompt(self) -> int:
        return self.fresh + (self.read or 0) + self.all_written


class Verdict(Struct, frozen=True, gc=False):
    """The provider's own account of a miss, in its words: "system_changed", "tools_changed" and so on."""

    reason: str
    missed_tokens: int | None = None


class Receipt(Struct, frozen=True, kw_only=True, gc=False):
    """What a reply or a stream says about itself, apart from its content."""

    id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    verdict: Verdict | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    error: str | None = None  # the provider's message, from an error body or an error event

    @property
    def output_tokens(self) -> int:
        return (self.usage and self.usage.output) or 0
