"""Keeps the stable part of prompts in Gemini's explicit caches."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any

from reprefix.chat.request import Document
from reprefix.formats import encode
from reprefix.formats.documents import without
from reprefix.prefix import digest
from reprefix.prompt.builder import RULES, Prompt
from reprefix.providers.recent import Recent

_STORED = ("system_instruction", "tools", "tool_config")  # a request that names a cache may set none of these
_MARGIN_S = 10.0  # a cache this near its end may be gone when the request arrives


@dataclass(frozen=True, slots=True)
class _Cache:
    name: str | None  # None where Gemini found the content too small
    expires_at: float


class GeminiCaches:
    """`client` is a `google.genai.Client`. A cache costs rent until `ttl_s` after it was last renewed."""

    def __init__(self, client: Any, ttl_s: int = 3600, clock: Callable[[], float] = time.time) -> None:
        self._client = client
        self._ttl_s = ttl_s
        self._clock = clock
        self._known: Recent[_Cache] = Recent(10_000)
        self._lock = Lock()

    def request(self, prompt: Prompt, model: str, **options: Any) -> dict[str, Any]:
        """As `prompt.gemini`, but naming a cache, which this finds, creates or renews as needed."""
        arguments = prompt.gemini(model, **options)
        rules, config = RULES.find(model), arguments["config"]
        stored = {key: config[key] for key in _STORED if key in config}
        # The customer's section moves into the conversation, so that all customers share one cache.
        own_parts = []
        if prompt.has_customer:
            *shared_parts, own_part = stored.pop("system_instruction")["parts"]
            own_parts = [own_part]
            stored |= {"system_instruction": {"parts": shared_parts}} if shared_parts else {}
        name = self._name(model, stored) if stored and (rules is None or rules.explicit_caches) else None
        if name is None:
            return arguments
        contents = [{"role": "user", "parts": own_parts}] * len(own_parts) + arguments["contents"]
        return {
            "model": model,
            "contents": contents,
            "config": without(config, *_STORED) | {"cached_content": name},
        }

    def forget(self) -> None:
        """Look every cache up again. Call this if Gemini answers 403 because one was deleted elsewhere."""
        self._known = Recent(10_000)

    def _name(self, model: str, stored: Document) -> str | None:
        label = "reprefix-" + digest(model=model, stored=encode(stored)).hex()[:32]
        with self._lock:
            now = self._clock()
            cache = self._known.get(label) or self._find(label, now)
            if cache and cache.expires_at - now < self._ttl_s / 2:
                cache = self._renew(cache, now)
            cache = cache or self._create(model, stored | {"display_name": label}, now)
            self._known.store([label], cache)
        return cache.name

    def _find(self, label: str, now: float) -> _Cache | None:
        """The label is a digest of the content, so other processes and earlier runs made the same."""
        for found in self._client.caches.list(config={"page_size": 100}):
            if found.display_name == label and found.expire_time.timestamp() > now + _MARGIN_S:
                return _Cache(found.name, found.expire_time.timestamp())
        return None

    def _renew(self, cache: _Cache, now: float) -> _Cache | None:
        try:
            if cache.name:
                self._client.caches.update(name=cache.name, config={"ttl": f"{self._ttl_s}s"})
                return _Cache(cache.name, now + self._ttl_s)
        except Exception as error:  # the SDK is no dependency of ours, so its errors are known by their code
            if getattr(error, "code", None) not in (400, 403, 404):
                raise
        return None

    def _create(self, model: str, config: Document, now: float) -> _Cache:
        try:
            name = self._client.caches.create(model=model, config=config | {"ttl": f"{self._ttl_s}s"}).name
        except Exception as error:
            if not any(words in str(error) for words in ("too small", "minimum token count")):
                raise
            name = None
        return _Cache(name, now + self._ttl_s)
