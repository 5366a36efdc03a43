"""Logs that LiteLLM and Bedrock keep of the calls that pass through them."""

import re
from typing import Any

from msgspec.structs import replace

from reprefix.chat.request import Document, Request
from reprefix.chat.usage import Receipt, Usage
from reprefix.formats import detect, read_receipt, read_usage
from reprefix.formats.documents import dig
from reprefix.formats.receipts import count, exclusive_usage
from reprefix.logs.entry import FAILED, NO_CALL, Entry, Fidelity, Outcome
from reprefix.logs.exchanges import host_of, receipt_of
from reprefix.logs.fields import document, elapsed, embedded, label, moment

_OTHER_CALL = re.compile(
    r"embed|image|audio|speech|transcri|moderation|rerank|file|batch|mcp|vector|video", re.I
)
_CUT = re.compile(rb"litellm_truncated|truncated by litellm")
_REDACTED = "redacted-by-litellm"


def is_cut(stored: Any) -> bool:
    """Whether this is JSON that a producer stored as a string, and cut at its limit of length."""
    return isinstance(stored, str) and stored.startswith(("[{", '{"')) and embedded(stored) is stored


def rebuilt_request(prompt: Any, settings: Document) -> Request | None:
    """A request from a prompt that was logged apart from its settings: a body, messages or a string."""
    prompt = embedded(prompt)
    if isinstance(prompt, str) and prompt and not is_cut(prompt):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt:
        items = any(dig(item, "role") is None for item in prompt) or "instructions" in settings
        if not all(dig(item, "role") or dig(item, "type") for item in prompt):
            return None
        prompt = {"contents" if dig(prompt[0], "parts") else "input" if items else "messages": prompt}
    body = settings | prompt if isinstance(prompt, dict) else {}
    found = detect("", body)
    return found.parse(body) if found else None


def litellm(record: Document) -> Outcome:
    """A `StandardLoggingPayload`, or a row of the spend logs."""
    if str(record.get("cache_hit")).lower() == "true":
        return "answered from LiteLLM's response cache"
    metadata = document(record.get("metadata"))
    if "failure" in (record.get("status"), metadata.get("status")):
        return FAILED
    if _OTHER_CALL.search(label(record.get("call_type"))):
        return NO_CALL
    receipt = read_receipt(document(record.get("response")))
    totals = record | document(metadata.get("additional_usage_values"))
    usage = read_usage(metadata.get("usage_object")) or receipt.usage or read_usage(totals)
    request, start = _litellm_request(record), moment(record["startTime"])
    streamed = record.get("completionStartTime") != record.get("endTime")
    host, deployment = host_of(label(record.get("api_base"))), label(record.get("model_id"))
    return Entry(
        producer="litellm",
        fidelity=_litellm_fidelity(request),
        request=request,
        # The gateway may add markers of its own, which only the usage shows.
        markers_lost=bool(request and not request.markers and usage and usage.prompt > usage.fresh),
        receipt=replace(receipt, usage=usage),
        model=label(record.get("model"), receipt.model),
        provider=label(record.get("custom_llm_provider")),
        start=start,
        ttft_s=elapsed(start, record.get("completionStartTime")) if streamed else None,
        host="/".join(filter(None, (host, deployment))),
        call_id=label(record.get("litellm_call_id"), metadata.get("litellm_call_id")),
        chain=label(record.get("session_id")),
    )


def _litellm_request(record: Document) -> Request | None:
    sent = document(record.get("proxy_server_request"))
    prompt = sent.get("body") or sent or record.get("messages")
    settings = {"model": label(record.get("model")), **document(record.get("model_parameters"))}
    request = rebuilt_request(prompt, settings)
    return (
        None if request is None or any(each.text == _REDACTED for each in request.segments[-1:]) else request
    )


def _litellm_fidelity(request: Request | None) -> Fidelity:
    if request is None:
        return "usage"
    return "truncated" if any(_CUT.search(each.identity) for each in request.segments) else "normalized"


def bedrock(record: Document) -> Outcome:
    """A model invocation log. A body of over 100 KB is stored elsewhere, which leaves its usage."""
    if record.get("errorCode"):
        return FAILED
    model, body = label(record.get("modelId")), document(dig(record, "input", "inputBodyJson"))
    if "embed" in model:
        return NO_CALL
    converse = label(record.get("operation")).startswith("Converse")
    url = f"/model/{model}/{'converse' if converse else 'invoke'}"
    found = detect(url, body) if body else None
    receipt = receipt_of(embedded(dig(record, "output", "outputBodyJson")))
    region = label(record.get("inferenceRegion"), record.get("region"))
    return Entry(
        producer="bedrock",
        fidelity="exact" if found else "usage",
        request=found.parse(body, url) if found else None,
        receipt=replace(receipt, usage=_bedrock_usage(record, receipt)),
        model=model.rpartition("/")[2],
        provider="bedrock",
        start=moment(record.get("timestamp")),
        host=f"bedrock-runtime.{region}.amazonaws.com",
        tenant=label(record.get("accountId")),
        call_id=label(record.get("requestId")),
    )


def _bedrock_usage(record: Document, receipt: Receipt) -> Usage | None:
    """The reply's own usage has the lifetimes, so it comes first where it reports the cache."""
    if receipt.usage is not None and receipt.usage.read is not None:
        return receipt.usage
    names = ("inputTokenCount", "cacheReadInputTokenCount", "cacheWriteInputTokenCount")
    fresh, read, written = (count(dig(record, "input", name)) for name in names)
    output = count(dig(record, "output", "outputTokenCount"))
    return exclusive_usage(fresh, read, written, None, output) or receipt.usage
