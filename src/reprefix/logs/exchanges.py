"""Logs that hold calls as they went over the wire: ours, exchanges, HAR, batches, bare bodies and usage."""

import base64
import re
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from reprefix.chat.request import Document
from reprefix.chat.usage import Receipt
from reprefix.errors import InvalidInputError
from reprefix.formats import FORMATS, Meter, detect, mark, read_receipt, read_usage
from reprefix.formats.documents import dig, without
from reprefix.formats.receipts import count
from reprefix.formats.segments import TTLS
from reprefix.logs.entry import FAILED, NO_CALL, Entry, Outcome
from reprefix.logs.fields import document, duration, embedded, label, moment
from reprefix.logs.tool_lists import parse

_CLIENT_LEFT = 499
_HOST = re.compile(r"\w+://(?:[^/?]*@)?([^/?]+)(/openai/deployments/[^/?]+)?")
_COUNTS_TOKENS = re.compile(r"count[_-]?tokens|/input_tokens|/embeddings", re.IGNORECASE)
_NAMED_CACHE = re.compile(r"/(cachedContents(?:/[^/?]+)?)/?(?:\?|$)")
_TIME_FIELDS = ("time", "timestamp", "ts", "created_at", "created")


@lru_cache(maxsize=256)
def host_of(url: str) -> str:
    """The host, and on Azure the deployment. Credentials in the URL are left behind."""
    found = _HOST.match(url)
    return found[1].lower() + (found[2] or "") if found else ""


def receipt_of(reply: Any) -> Receipt:
    """The receipt in a reply, a list of events or the text of a stream."""
    if isinstance(reply, dict):
        return read_receipt(reply)
    meter = Meter()
    if isinstance(reply, str | bytes):
        meter.feed(reply.encode() if isinstance(reply, str) else reply)
    else:
        meter.absorb(reply)
    return meter.receipt


def call(producer: str, url: str, body: Document, receipt: Receipt, status: Any = None) -> Outcome:
    """The entry for one HTTP call, without its times."""
    status = count(status) or None
    failed = status is not None and status >= 400 and status != _CLIENT_LEFT
    if (failed or receipt.error) and receipt.usage is None:
        return FAILED
    found = detect(url, body)
    if found is None and _COUNTS_TOKENS.search(url):
        return NO_CALL
    found = found or detect("", body)  # a gateway may have a path of its own
    if found is None and receipt.usage is None:
        return NO_CALL
    request = parse(found, body, url) if found and body else None
    return Entry(
        producer=producer,
        fidelity="exact" if request else "usage",
        request=request,
        receipt=receipt,
        model=receipt.model or (request.model if request else ""),
        status=status,
        host=host_of(url),
        batch=receipt.service_tier == "batch",
        cache_name=_cache_name(request.settings.get("cachedContent")) if request else "",
    )


def _http_call(producer: str, method: Any, url: str, body: Document, reply: Any, status: Any) -> Outcome:
    method, named = label(method, "POST").upper(), _NAMED_CACHE.search(url)
    if named is None:
        return call(producer, url, body, receipt_of(reply), status) if method == "POST" else NO_CALL
    if method not in ("POST", "PATCH", "DELETE"):
        return NO_CALL
    if (count(status) or 0) >= 400:
        return FAILED
    reply = document(reply)
    request = parse(FORMATS["gemini"], body, url) if method == "POST" else None
    return Entry(
        producer=producer,
        fidelity="exact",
        request=request,
        receipt=read_receipt(reply) if request else Receipt(),
        model=label(reply.get("model"), body.get("model")).rpartition("models/")[2],
        status=count(status),
        host=host_of(url),
        operation="create_cache" if request else "update_cache" if method == "PATCH" else "delete_cache",
        cache_name=_cache_name(reply.get("name") or named[1]),
        cache_ttl_s=None if method == "DELETE" else _cache_lifetime(body, reply),
    )


def _cache_name(name: Any) -> str:
    """Vertex puts a project and a location in front."""
    return "".join(label(name).partition("cachedContents/")[1:])


def _cache_lifetime(body: Document, reply: Document) -> float | None:
    if ttl := re.fullmatch(r"(\d{1,10}(?:\.\d+)?)s", label(body.get("ttl"))):
        return float(ttl[1])
    now, end = moment(reply.get("updateTime")), moment(reply.get("expireTime"))
    return None if now is None or end is None else duration(end - now)


def _time(record: Document) -> float | None:
    for name in _TIME_FIELDS:
        if record.get(name) is not None:
            return moment(record[name])
    return None


def exchange(record: Document) -> Outcome:
    """A request beside its response. Our own log adds to this form, and later versions add more."""
    outcome = _http_call(
        "reprefix" if "reprefix" in record else "exchange",
        record.get("method"),
        label(record.get("url")),
        document(record["request"]),
        _reply(record),
        record.get("status"),
    )
    if isinstance(outcome, str):
        return outcome
    entry = replace(
        outcome,
        start=_time(record),
        ttft_s=duration(record.get("ttft_s")),
        tenant=label(record.get("tenant")),
        template=label(record.get("template")),
    )
    return _as_forwarded(entry, document(record["proxy"])) if "proxy" in record else entry


def _reply(record: Document) -> Any:
    """Our server logs a stream's plain form too, which has usage even where the client asked for none."""
    response = record.get("response")
    return response if dig(response, "usage") else record.get("sse") or response or without(record, "request")


def _as_forwarded(entry: Entry, notes: Document) -> Entry:
    """Our proxy logs the client's request and what it changed. The provider's cache met the changed one."""
    if (held_s := duration(notes.get("held_s"))) and entry.start is not None:
        entry = replace(
            entry, start=entry.start + held_s, ttft_s=entry.ttft_s and duration(entry.ttft_s - held_s)
        )
    request, entry = entry.request, replace(entry, is_ping="ping" in notes)
    if request is None or not notes.keys() & {"markers", "mode", "prompt_cache_key"}:
        return entry
    form, added = FORMATS[request.format], document(notes.get("markers"))
    lifetimes = TTLS[form.marker_style] if form.marker_style else {}
    ttls_s = {
        index: lifetimes[label(added[path])]
        for index, segment in enumerate(request.segments if added else ())
        if segment.markable and label(added.get(path := segment.path)) in lifetimes
    }
    body = dict(mark(request, ttls_s))
    if "prompt_cache_key" in notes:
        body["prompt_cache_key"] = notes["prompt_cache_key"]
    if "mode" in notes:
        body["prompt_cache_options"] = document(body.get("prompt_cache_options")) | {"mode": notes["mode"]}
    forwarded = replace(form.parse(body), model=request.model, stream=request.stream)
    # A repair moves the paths of the markers.
    return replace(entry, request=forwarded, original=request, markers_lost="repairs" in notes)


def har(record: Document) -> Outcome:
    """An entry of an HTTP archive. Its headers and query string hold keys, and are never read."""
    content = dig(record, "response", "content")
    reply = dig(content, "text")
    if dig(content, "encoding") == "base64" and isinstance(reply, str):
        try:
            reply = base64.b64decode(reply)
        except ValueError:
            raise InvalidInputError("the response is not valid base64") from None
    url, sent = label(dig(record, "request", "url")), dig(record, "request", "postData", "text")
    if detect(url) and sent and not document(sent):
        raise InvalidInputError("the request's body is not JSON")
    method, status = dig(record, "request", "method"), dig(record, "response", "status")
    outcome = _http_call("har", method, url.partition("?")[0], document(sent), embedded(reply), status)
    if isinstance(outcome, str):
        return outcome
    wait = duration(dig(record, "timings", "wait"), 1000)
    # A plain reply's first byte comes after its last token, so it says nothing of the first.
    streamed = outcome.request is not None and outcome.request.stream
    return replace(outcome, start=moment(record["startedDateTime"]), ttft_s=wait if streamed else None)


def batch(record: Document) -> Outcome:
    """A line of a batch's input file, for OpenAI, Anthropic or Gemini."""
    body = document(record.get("body") or record.get("params") or record.get("request"))
    if not body:
        return "a batch's result (give its input file)"
    outcome = call(
        "batch", "/v1/messages" if "params" in record else label(record.get("url")), body, Receipt()
    )
    return outcome if isinstance(outcome, str) else replace(outcome, batch=True)


def bare(record: Document) -> Outcome:
    """A request's body, a reply, or a usage object, with nothing around it."""
    receipt = read_receipt(record)
    if receipt.usage is None:
        receipt = replace(receipt, usage=read_usage(record), error=None)
    body = record if detect("", record) else {}
    if not body and receipt.usage is None:
        if "error" in record:
            return FAILED
        raise InvalidInputError("not a record of any known log")
    outcome = call("body" if body else "usage", "", body, receipt)
    return outcome if isinstance(outcome, str) else replace(outcome, start=_time(record))
