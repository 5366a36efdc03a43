"""Tells which program wrote a record, and hands the record to that program's reader."""

from collections.abc import Iterator
from typing import Any

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import dig
from reprefix.logs import agents, exchanges, gateways, raw_bodies, traces
from reprefix.logs.entry import NO_CALL, Outcome
from reprefix.logs.fields import embedded

_PI_TYPES = ("session", "message", "compaction", "model_change", "thinking_level_change")


def records(value: Any) -> Iterator[Any]:
    """The records in a value: itself, or those in the envelope that it is."""
    if not isinstance(value, dict):
        yield from value if isinstance(value, list) else [value]
    elif "resourceSpans" in value or "resourceLogs" in value:
        yield from traces.spans(value)
    elif isinstance(inner := dig(value, "log", "entries") or value.get("data"), list):  # HAR; an API's page
        yield from inner
    elif "attributes" not in value and isinstance(
        inner := value.get("logEvents") or value.get("events"), list
    ):
        yield from (embedded(dig(event, "message")) for event in inner)  # CloudWatch
    else:
        yield value


class Reader:
    """Reads the records of one file, in order. A file may mix producers."""

    def __init__(self, file: str, response_file: str | None = None) -> None:
        self._file, self._response_file = file, response_file
        self._claude_code, self._codex, self._pi = agents.ClaudeCode(), agents.Codex(), agents.Pi()

    def read(self, record: Any) -> Outcome:
        if not isinstance(record, dict):
            raise InvalidInputError("not a JSON object")
        if self._file.endswith(raw_bodies.REQUEST) and "messages" in record:
            return raw_bodies.raw_body(record, self._file, self._response_file)
        if "startedDateTime" in record:
            return exchanges.har(record)
        if "custom_id" in record or record.keys() == {"key", "request"}:
            return exchanges.batch(record)
        if "request" in record:
            return exchanges.exchange(record)
        if record.get("schemaType") == "ModelInvocationLog":
            return gateways.bedrock(record)
        if "call_type" in record and "startTime" in record:
            return gateways.litellm(record)
        if "attributes" in record and record.keys() & {"spanId", "span_id", "context"}:
            return traces.span(record)
        if "type" in record:
            return self._typed(record)
        return NO_CALL if "request_file" in record else exchanges.bare(record)

    def _typed(self, record: Document) -> Outcome:
        if "start_time" in record or "startTime" in record:
            return traces.langfuse(record)
        if "payload" in record:
            return self._codex.read(record)
        if "sessionId" in record or record["type"] in ("assistant", "user"):
            return self._claude_code.read(record)
        if record["type"] in _PI_TYPES and "timestamp" in record and "usage" not in record:
            return self._pi.read(record)
        # Agents add kinds of line all the time: summaries, titles, snapshots.
        return exchanges.bare(record) if "usage" in record or "error" in record else NO_CALL
