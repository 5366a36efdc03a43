"""Coding agents' transcripts, which hold usage and times but not the prompt as it was sent.

A line is stamped when it is logged, so a call's start is the time of the last input before it.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from reprefix.chat.request import Document
from reprefix.chat.usage import Receipt
from reprefix.formats import read_receipt, read_usage
from reprefix.formats.documents import dig
from reprefix.formats.receipts import count, exclusive_usage
from reprefix.logs.entry import FAILED, NO_CALL, Entry, Outcome
from reprefix.logs.fields import document, label, moment

_REPLAY_GAP_S = 0.5  # copied lines follow each other faster than any model answers


@dataclass(slots=True)
class _Chain:
    asked: float | None = None
    compacted: bool = False
    last: Entry | None = None


class ClaudeCode:
    """It writes a line for each block of a reply. Each gives the call as known so far, under one id."""

    def __init__(self) -> None:
        self._chains: dict[str, _Chain] = {}
        self._unnamed_agent = ""

    def read(self, record: Document) -> Outcome:
        name = self._chain_name(record)
        chain = self._chains.setdefault(name, _Chain())
        chain.compacted |= (
            record.get("subtype") == "compact_boundary" or record.get("isCompactSummary") is True
        )
        if record.get("type") == "user":
            chain.asked = moment(record.get("timestamp"))
        if record.get("type") != "assistant":
            return NO_CALL
        receipt = read_receipt(document(record.get("message")))
        if receipt.usage is None or receipt.model == "<synthetic>":
            return FAILED if record.get("isApiErrorMessage") else NO_CALL
        call_id = label(receipt.id, record.get("requestId"))
        if call_id and chain.last and chain.last.call_id == call_id:
            verdict = receipt.verdict or chain.last.receipt.verdict
            fullest = max(receipt, chain.last.receipt, key=lambda each: each.output_tokens)
            chain.last = replace(chain.last, receipt=replace(fullest, verdict=verdict))
            return chain.last
        entry = Entry(
            producer="claude-code",
            fidelity="usage",
            receipt=receipt,
            model=receipt.model or "",
            start=chain.asked or moment(record.get("timestamp")),
            call_id=call_id,
            chain=name,
            compacted=chain.compacted,
        )
        self._chains[name] = _Chain(last=entry)
        return entry

    def _chain_name(self, record: Document) -> str:
        session = label(record.get("sessionId"))
        if not record.get("isSidechain"):
            return session
        if record.get("parentUuid") is None:  # older versions name a sub-agent only by its first line
            self._unnamed_agent = label(record.get("uuid"))
        return f"{session}/{label(record.get('agentId'), self._unnamed_agent)}"


class Codex:
    """A fork opens with a copy of its parent's lines, stamped with the time of the fork."""

    def __init__(self) -> None:
        self._session = self._family = self._model = self._provider = ""
        self._chain = _Chain()
        self._total: object = None
        self._time: float | None = None
        self._replaying = False

    def read(self, record: Document) -> Outcome:
        payload, kind = document(record["payload"]), record.get("type")
        time = moment(record.get("timestamp"))
        if time is not None and self._time is not None and time - self._time >= _REPLAY_GAP_S:
            self._replaying = False
        self._time = time
        event = label(payload.get("type"))
        if kind == "session_meta":
            self._open(payload)
        elif kind == "turn_context":
            self._model = label(payload.get("model"), self._model)
        elif kind == "compacted":
            self._chain.compacted = True
        elif kind == "response_item" and (event.endswith("_output") or payload.get("role") == "user"):
            self._chain.asked = time
        elif event == "token_count":
            return self._call(document(payload.get("info")))
        return NO_CALL

    def _open(self, meta: Document) -> None:
        parent = label(meta.get("forked_from_id"))
        self._replaying = self._time is not None and bool(parent or self._session)
        self._session = self._session or label(meta.get("id"))
        self._family = label(parent, meta.get("id"))
        self._provider = label(meta.get("model_provider"))

    def _call(self, info: Document) -> Outcome:
        usage, total = read_usage(info.get("last_token_usage")), info.get("total_token_usage")
        if usage is None or not usage.prompt:
            return NO_CALL
        repeated, self._total = total is not None and total == self._total, total
        if repeated:
            return "repeated count"
        chain, self._chain = self._chain, _Chain()
        if self._replaying:
            return "copied from a parent session"
        # The running total names a call within a family of forks, however slowly the copy was written.
        so_far = read_usage(total)
        return Entry(
            producer="codex",
            fidelity="usage",
            receipt=Receipt(usage=usage),
            model=self._model,
            provider=self._provider,
            start=chain.asked or self._time,
            call_id=f"{self._family}:{so_far.prompt}:{so_far.output}" if so_far and self._family else "",
            chain=self._session,
            compacted=chain.compacted,
        )


class Pi:
    def __init__(self) -> None:
        self._session = ""
        self._compacted = False

    def read(self, record: Document) -> Outcome:
        if record["type"] == "session":
            self._session = label(record.get("id"))
        self._compacted |= record["type"] == "compaction"
        message = document(record.get("message"))
        if message.get("role") != "assistant":
            return NO_CALL
        fresh, read, written, long, output = (
            count(dig(message, "usage", name))
            for name in ("input", "cacheRead", "cacheWrite", "cacheWrite1h", "output")
        )
        usage = exclusive_usage(fresh, read, written, long, output)
        if usage is None or not usage.prompt:
            return FAILED
        compacted, self._compacted = self._compacted, False
        return Entry(
            producer="pi",
            fidelity="usage",
            receipt=Receipt(usage=usage),
            model=label(message.get("model")),
            provider=label(message.get("provider")),
            start=moment(message.get("timestamp")),
            chain=self._session,
            compacted=compacted,
        )
