"""Gemini's named caches, `cachedContents`."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from reprefix.chat.generation import Generation
from reprefix.chat.request import Document
from reprefix.formats.serving.fields import Fields
from reprefix.formats.serving.gemini import read_prompt

DEFAULT_TTL_S = 3600
MAX_DISPLAY_NAME = 128
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


@dataclass(frozen=True, slots=True)
class NewCache:
    generation: Generation
    display_name: str
    expires: float


def read_cache(body: Document, now: float) -> NewCache:
    fields = Fields(body, either_case=True)
    generation = read_prompt(fields, fields.need("model", str).rpartition("models/")[2])
    if not (generation.turns or generation.tools):
        raise fields.invalid("contents", "a cache needs contents, systemInstruction or tools")
    name = fields.get("displayName", str) or ""
    if len(name) > MAX_DISPLAY_NAME:
        raise fields.invalid("displayName", f"must be at most {MAX_DISPLAY_NAME} characters")
    expires = _expiry(fields, now) or now + DEFAULT_TTL_S
    fields.finish()
    return NewCache(generation, name, expires)


def read_expiry(body: Document, now: float) -> float:
    """An update, which can change nothing but the expiry."""
    fields = Fields(body, either_case=True)
    expires = _expiry(fields, now)
    fields.finish("name")
    if expires is None:
        raise fields.invalid("ttl", "either ttl or expireTime is required")
    return expires


def _expiry(fields: Fields, now: float) -> float | None:
    ttl, time = fields.get("ttl", str), fields.get("expireTime", str)
    if ttl is not None and time is not None:
        raise fields.invalid("ttl", "cannot go with expireTime")
    if ttl is not None:
        if not re.fullmatch(r"\d{1,12}(\.\d{1,9})?s", ttl):
            raise fields.invalid("ttl", 'must be seconds, such as "300s"')
        name, expires = "ttl", now + float(ttl[:-1])
    elif time is not None:
        try:
            when = datetime.fromisoformat(time.upper())
        except ValueError:
            when = None
        if when is None or when.tzinfo is None:
            raise fields.invalid("expireTime", 'must be a time with its zone, such as "2030-01-01T00:00:00Z"')
        name, expires = "expireTime", when.timestamp()
    else:
        return None
    if not now < expires < _LATEST:
        raise fields.invalid(name, "must end in the future, and before the year 9999")
    return expires


def describe(
    name: str, model: str, display_name: str, created: float, updated: float, expires: float, tokens: int
) -> Document:
    """What Gemini tells of a cache, which is never its content."""
    times = {"createTime": created, "updateTime": updated, "expireTime": expires}
    return {
        "name": name,
        "model": f"models/{model}",
        "displayName": display_name,
        **{key: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%S.%fZ}" for key, time in times.items()},
        "usageMetadata": {"totalTokenCount": tokens},
    }
