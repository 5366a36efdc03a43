"""Requests as application code holds them: a body, or the keyword arguments of an official SDK's call."""

from collections.abc import Mapping
from typing import Any

import msgspec

from reprefix.chat.request import Request
from reprefix.errors import InvalidInputError
from reprefix.formats.documents import without
from reprefix.formats.registry import detect

_FOR_THE_CLIENT = ("extra_body", "extra_headers", "extra_query", "timeout", "http_options", "config")


def parse_arguments(arguments: Mapping[str, Any]) -> Request:
    if not isinstance(arguments, Mapping):
        raise InvalidInputError(f"a request is a dict, not a {type(arguments).__name__}")
    fields = {**arguments, **_plain(arguments.get("config") or {}), **(arguments.get("extra_body") or {})}
    body = _plain(without(fields, *_FOR_THE_CLIENT))
    for key in body.keys() & {"contents", "system_instruction"}:
        body[key] = _as_content(body[key])
    if (format := detect(body=body)) is None:
        raise InvalidInputError("the request has no messages, input, contents or prompt")
    return format.parse(body)


def _plain(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=_dump)


def _dump(value: Any) -> Any:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    raise InvalidInputError(f"the request holds a {type(value).__name__}, which is not JSON")


def _as_content(value: Any) -> Any:
    """Gemini's SDK takes a bare text wherever the API takes a content."""
    if isinstance(value, list):
        return [_as_content(each) for each in value]
    return {"parts": [{"text": value}]} if isinstance(value, str) else value
