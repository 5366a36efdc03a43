"""OpenTelemetry's GenAI spans and Langfuse's observations, whose prompts often lack their markers."""

from collections.abc import Iterator
from itertools import count as numbers
from typing import Any

from reprefix.chat.request import Document, Request
from reprefix.chat.usage import Receipt, Usage
from reprefix.formats import FORMATS, encode, read_usage
from reprefix.formats.documents import dig
from reprefix.formats.parsers import camel
from reprefix.formats.receipts import count, exclusive_usage, inclusive_usage
from reprefix.logs.entry import FAILED, NO_CALL, Entry, Fidelity, Outcome
from reprefix.logs.fields import document, documents, duration, elapsed, embedded, label, moment
from reprefix.logs.gateways import is_cut, rebuilt_request

_GENERATING = ("chat", "text_completion", "generate_content", "responses", "LLM")
_SPAN_PROMPTS = (
    "gen_ai.input.messages",
    "gen_ai.system_instructions",
    "gen_ai.tool.definitions",
    "input.value",
)
_SPAN_COUNTS = {
    "input": ("input_tokens", "prompt_tokens"),
    "output": ("output_tokens", "completion_tokens"),
    "read": (
        *("cache_read.input_tokens", "cache_read_input_tokens", "cache_read_tokens", "input_tokens.cached"),
        "prompt_details.cache_read",
    ),
    "written": (
        *("cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens"),
        *("cache_write_tokens", "input_tokens.cache_write", "prompt_details.cache_write"),
    ),
}
"""The names that instrumentations use after `gen_ai.usage.`, or OpenInference after `llm.token_count.`."""

_LANGFUSE_READ = ("input_cached_tokens", "input_cache_read", "cache_read_input_tokens")
_LANGFUSE_WRITTEN = (
    *("input_cache_creation", "input_cache_write", "input_cache_write_tokens"),
    *("cache_creation_input_tokens", "cache_write_input_tokens"),
)


def spans(export: Document) -> Iterator[Document]:
    """The spans and log records in an OTLP export."""
    for signal, items in (("Spans", "spans"), ("Logs", "logRecords")):
        for resource in documents(export.get(f"resource{signal}")):
            for scope in documents(resource.get(f"scope{signal}")):
                yield from ({"attributes": [], "spanId": "", **each} for each in documents(scope.get(items)))


def span(record: Document) -> Outcome:
    """A span in OTLP's JSON, or as the SDK's console exporter prints it."""
    attributes = _attributes(record["attributes"])
    for event in documents(record.get("events")):
        attributes = _attributes(event.get("attributes")) | attributes
    start = moment(record.get("startTimeUnixNano") or record.get("start_time") or record.get("timeUnixNano"))
    if "langfuse.observation.type" in attributes:
        return _langfuse_span(attributes, start)
    model = label(*map(attributes.get, ("gen_ai.response.model", "gen_ai.request.model", "llm.model_name")))
    kind = label(attributes.get("openinference.span.kind"), attributes.get("gen_ai.operation.name"), "chat")
    if not model or kind not in _GENERATING:  # an agent's span repeats the usage of its children
        return NO_CALL
    usage = _span_usage(attributes)
    status = dig(record, "status", "code") or dig(record, "status", "status_code")
    if usage is None and status in (2, "STATUS_CODE_ERROR", "ERROR"):
        return FAILED
    request = _span_request(attributes, model)
    response = label(attributes.get("gen_ai.response.id"), document(attributes.get("output.value")).get("id"))
    return Entry(
        producer="opentelemetry",
        fidelity=_fidelity(request, *map(attributes.get, _SPAN_PROMPTS)),
        request=request,
        markers_lost=request is not None and not request.markers,
        receipt=Receipt(usage=usage),
        model=model,
        provider=label(*map(attributes.get, ("gen_ai.provider.name", "gen_ai.system", "llm.system"))).lower(),
        start=start,
        ttft_s=duration(attributes.get("gen_ai.response.time_to_first_chunk")),
        host=label(attributes.get("server.address")),
        template=label(attributes.get("gen_ai.prompt.name")),
        call_id=response and f"{label(record.get('traceId'), dig(record, 'context', 'trace_id'))}/{response}",
        chain=label(attributes.get("gen_ai.conversation.id"), attributes.get("session.id")),
    )


def _fidelity(request: Request | None, *stored: Any) -> Fidelity:
    return "truncated" if any(map(is_cut, stored)) else "normalized" if request else "usage"


def _attributes(attributes: Any) -> Document:
    if isinstance(attributes, dict):
        return attributes
    return {label(pair.get("key")): _any_value(pair.get("value")) for pair in documents(attributes)}


def _any_value(value: Any) -> Any:
    for kind, inner in document(value).items():
        if kind == "arrayValue":
            return [_any_value(each) for each in documents(dig(inner, "values"))]
        return _attributes(dig(inner, "values")) if kind == "kvlistValue" else inner
    return None


def _span_usage(attributes: Document) -> Usage | None:
    def tokens(kind: str, *others: str) -> int | None:
        names = (f"{prefix}.{name}" for name in (*_SPAN_COUNTS[kind], *others) for prefix in prefixes)
        return count(*map(attributes.get, names))

    prefixes = ("gen_ai.usage", "llm.token_count")
    total, read, written = tokens("input", "prompt"), tokens("read"), tokens("written")
    # The convention includes the cache in the input, but not every instrumentation follows it.
    usage = exclusive_usage if (read or 0) + (written or 0) > (total or 0) else inclusive_usage
    return usage(total, read, written, None, tokens("output", "completion"))


def _span_request(attributes: Document, model: str) -> Request | None:
    if body := document(attributes.get("input.value")):
        return rebuilt_request(body, {"model": model})
    conversation = documents(attributes.get("gen_ai.input.messages"))
    if not conversation:
        return rebuilt_request(list(_numbered_messages(attributes)), {"model": model})
    system = embedded(attributes.get("gen_ai.system_instructions"))
    opening = [{"role": "system", "parts": system}] if system else []
    messages = [each for message in opening + conversation for each in _chat_messages(message)]
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in documents(attributes.get("gen_ai.tool.definitions"))
    ]
    return FORMATS["chat"].parse({"model": model, "tools": tools, "messages": messages})


def _numbered_messages(attributes: Document) -> Iterator[Document]:
    """OpenLLMetry's older form."""
    for index in numbers():
        role, content = (attributes.get(f"gen_ai.prompt.{index}.{name}") for name in ("role", "content"))
        if role is None:
            return
        yield {"role": label(role), "content": label(content)}


def _chat_messages(message: Document) -> Iterator[Document]:
    """The convention's message, in the Chat format."""
    given = message.get("parts", message.get("content"))
    parts = [{"type": "text", "content": given}] if isinstance(given, str) else documents(given)
    content, calls = [], []
    for part in parts:
        if part.get("type") == "tool_call_response":
            result = part.get("response", part.get("result"))
            text = result if isinstance(result, str) else encode(result).decode()
            yield {"role": "tool", "tool_call_id": label(part.get("id")), "content": text}
        elif part.get("type") == "tool_call":
            calls.append(part)
        else:
            is_text = part.get("type") == "text" and "content" in part
            content.append({"type": "text", "text": part["content"]} if is_text else part)
    if content or calls:
        yield {"role": label(message.get("role"), "user"), "content": content, "tool_calls": calls}


def _langfuse_span(attributes: Document, start: float | None) -> Outcome:
    """The span that Langfuse's SDK sends, before its server has made an observation of it."""
    fields = {
        name.removeprefix("langfuse.observation.").replace(".", "_"): value
        for name, value in attributes.items()
    }
    first = label(fields.get("completion_start_time")).strip('"')
    return langfuse(fields | {"start_time": start, "completion_start_time": first})


def langfuse(record: Document) -> Outcome:
    """An observation from an export, in snake_case, or from the API, in camelCase."""
    fields = {camel(name): value for name, value in record.items()}
    if label(fields.get("type")).upper() != "GENERATION":
        return NO_CALL
    usage = _langfuse_usage(document(fields.get("usageDetails")) or document(fields.get("usage")))
    if usage is None and fields.get("level") == "ERROR":
        return FAILED
    model = label(fields.get("providedModelName"), fields.get("model"), fields.get("modelName"))
    request = rebuilt_request(
        fields.get("input"), {"model": model, **document(fields.get("modelParameters"))}
    )
    start, version = moment(fields.get("startTime")), label(fields.get("promptVersion"))
    template = label(fields.get("promptName"))
    return Entry(
        producer="langfuse",
        fidelity=_fidelity(request, fields.get("input")),
        request=request,
        markers_lost=request is not None and not request.markers,
        receipt=Receipt(usage=usage),
        model=model,
        start=start,
        ttft_s=elapsed(start, fields.get("completionStartTime")),
        template=f"{template} v{version}" if template and version else template,
        call_id=label(fields.get("id")),
        chain=label(fields.get("sessionId")),
    )


def _langfuse_usage(details: Document) -> Usage | None:
    fresh = count(details.get("input"))
    if fresh is None:
        return read_usage(details)
    read, written = (count(*map(details.get, names)) for names in (_LANGFUSE_READ, _LANGFUSE_WRITTEN))
    short, long = (count(details.get(f"input_cache_creation_{ttl}")) for ttl in ("5m", "1h"))
    if short or long:
        written = (short or 0) + (long or 0)
    output = sum(count(tokens) or 0 for name, tokens in details.items() if name.startswith("output"))
    # Integrations subtract the cache from `input` never, once or twice. The total settles it.
    rest = (count(details.get("total")) or -1) - output - (read or 0) - (written or 0)
    return exclusive_usage(rest if rest >= 0 else fresh, read, written, long, output)
