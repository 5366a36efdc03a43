"""Reads usage from any provider's reply. The dialects' field names tell them apart."""

from typing import Any

from reprefix.chat.request import Document
from reprefix.chat.usage import Receipt, Usage, Verdict
from reprefix.formats.documents import dig

MAX_COUNT = 2**40


def count(*candidates: Any) -> int | None:
    """The first candidate that is a plausible number of tokens. Some logs write numbers as strings."""
    for value in candidates:
        if isinstance(value, str) and value.isdecimal() and len(value) < 20:
            value = int(value)
        if type(value) in (int, float) and 0 <= value < MAX_COUNT:
            return int(value)
    return None


def text(*candidates: Any) -> str | None:
    """The first candidate that is a string and not empty."""
    for value in candidates:
        if value and isinstance(value, str):
            return value
    return None


def exclusive_usage(
    fresh: int | None, read: int | None, written: int | None, long: int | None, output: int | None
) -> Usage | None:
    """Usage from an input count that leaves out the cache. `long` is the longer-lived part of `written`."""
    if fresh is None:
        return None
    if written is not None and long is not None:
        written = max(written - long, 0)
    return Usage(fresh=fresh, read=read, written=written, written_long=long, output=output)


def inclusive_usage(
    total: int | None, read: int | None, written: int | None, long: int | None, output: int | None
) -> Usage | None:
    """Usage from an input count that ought to include the cache. What cannot fit in it was left out."""
    if total is not None and (read or 0) <= total:
        if read == written and 2 * (read or 0) > total:
            read = 0  # OpenRouter makes a Gemini cache and uses it in one call, and reports both
        total -= read or 0
        total -= written if written and written <= total else 0
    return exclusive_usage(total, read, written, long, output)


def read_usage(usage: Any) -> Usage | None:
    """Normalize a usage object of any API."""
    if not isinstance(usage, dict):
        return None
    if "prompt_tokens" in usage:
        return _chat(usage)
    if "input_tokens_details" in usage or "cached_input_tokens" in usage:
        return _responses(usage)
    if "input_tokens" in usage:
        return _anthropic(usage)
    if "inputTokens" in usage:
        return _converse(usage)
    return _gemini(usage)


def _anthropic(usage: Document) -> Usage | None:
    counts = _anthropic_counts(usage)
    iterations = usage.get("iterations")
    for part in iterations if isinstance(iterations, list) else ():
        if dig(part, "type") == "compaction":  # billed, yet left out of the top-level counts
            more = _anthropic_counts(part)
            counts = [
                (ours or 0) + theirs if theirs else ours for ours, theirs in zip(counts, more, strict=True)
            ]
    return exclusive_usage(*counts)


def _anthropic_counts(usage: Document) -> list[int | None]:
    return [
        count(usage.get("input_tokens")),
        count(usage.get("cache_read_input_tokens")),
        count(usage.get("cache_creation_input_tokens")),
        count(dig(usage.get("cache_creation"), "ephemeral_1h_input_tokens")),
        count(usage.get("output_tokens")),
    ]


def _chat(usage: Document) -> Usage | None:
    """OpenAI's, with the names that DeepSeek, LiteLLM, OpenRouter and vLLM add."""
    details = usage.get("prompt_tokens_details")
    details = details if isinstance(details, dict) else {}
    return inclusive_usage(
        count(usage["prompt_tokens"]),
        count(
            details.get("cached_tokens"),
            usage.get("prompt_cache_hit_tokens"),
            usage.get("cache_read_input_tokens"),
        ),
        count(
            details.get("cache_write_tokens"),
            details.get("cache_creation_tokens"),
            details.get("created_cache_tokens"),
            usage.get("cache_creation_input_tokens"),
        ),
        count(dig(details, "cache_creation_token_details", "ephemeral_1h_input_tokens")),
        count(usage.get("completion_tokens")),
    )


def _responses(usage: Document) -> Usage | None:
    """OpenAI's, and Codex's flattened copy."""
    details = usage.get("input_tokens_details")
    return inclusive_usage(
        count(usage.get("input_tokens")),
        count(dig(details, "cached_tokens"), usage.get("cached_input_tokens")),
        count(dig(details, "cache_write_tokens"), usage.get("cache_write_input_tokens")),
        count(dig(details, "cache_write_tokens_details", "ttl_12h_tokens")),
        count(usage.get("output_tokens")),
    )


def _converse(usage: Document) -> Usage | None:
    details, long = usage.get("cacheDetails"), None
    if isinstance(details, list):
        long = sum(count(part.get("inputTokens")) or 0 for part in details if dig(part, "ttl") == "1h")
    return exclusive_usage(
        count(usage["inputTokens"]),
        count(usage.get("cacheReadInputTokens"), usage.get("cacheReadInputTokenCount")),
        count(usage.get("cacheWriteInputTokens"), usage.get("cacheWriteInputTokenCount")),
        long,
        count(usage.get("outputTokens")),
    )


def _gemini(usage: Document) -> Usage | None:
    """Gemini leaves out every count that is zero, so here alone absent is zero."""

    def tokens(camel: str, snake: str) -> int:
        return count(usage.get(f"{camel}TokenCount"), usage.get(f"{snake}_token_count")) or 0

    if not (prompt := tokens("prompt", "prompt")):
        return None
    output = tokens("candidates", "candidates") + tokens("thoughts", "thoughts")
    return inclusive_usage(prompt, tokens("cachedContent", "cached_content"), None, None, output)


def read_receipt(reply: Document) -> Receipt:
    """What a reply or an error body of any API says about itself."""
    usage = reply.get("usage") or reply.get("usageMetadata") or reply.get("usage_metadata")
    usage = usage if isinstance(usage, dict) else {}
    error = reply.get("error")
    return Receipt(
        id=text(reply.get("id"), reply.get("responseId")),
        model=text(reply.get("model"), reply.get("modelVersion"), reply.get("model_version")),
        usage=_named_cache(reply) or _with_timings(read_usage(usage), reply.get("timings")),
        verdict=_verdict(reply) if "diagnostics" in reply or "prompt_cache_diagnostics" in reply else None,
        service_tier=text(reply.get("service_tier"), usage.get("service_tier"), usage.get("serviceTier")),
        speed=text(usage.get("speed")),
        inference_geo=text(usage.get("inference_geo")),
        error=text(dig(error, "message"), error, dig(error, "type")) if error else text(reply.get("message")),
    )


def _verdict(reply: Document) -> Verdict | None:
    if reason := dig(reply, "diagnostics", "cache_miss_reason"):
        name = text(dig(reason, "type"))
        return Verdict(name, count(reason.get("cache_missed_input_tokens"))) if name else None
    report = reply.get("prompt_cache_diagnostics")
    name = text(dig(report, "reason"))
    return Verdict(name, count(dig(report, "cache_missed_tokens"))) if name else None


def _named_cache(reply: Document) -> Usage | None:
    """Gemini describes a named cache by its size alone. Making it wrote that many tokens."""
    size = count(dig(reply, "usageMetadata", "totalTokenCount")) if "expireTime" in reply else None
    return None if size is None else Usage(fresh=0, read=0, written=size, output=0)


def _with_timings(usage: Usage | None, timings: Any) -> Usage | None:
    """llama.cpp reports reuse among its timings."""
    if timings is None or (usage is not None and usage.read is not None):
        return usage
    fresh, read, output = (count(dig(timings, name)) for name in ("prompt_n", "cache_n", "predicted_n"))
    return usage if read is None else exclusive_usage(fresh, read, None, None, output)
