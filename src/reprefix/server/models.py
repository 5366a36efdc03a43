"""The names that a request may give as its model."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import PurePath

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError
from reprefix.web.statuses import RefusedError


class Models:
    """The base model, by its full name or its last component, and each adapter. Case does not matter."""

    def __init__(self, base: str, adapters: Iterable[str]) -> None:
        self.names = (base, *adapters)
        # Gemini's URLs are read from their last "models/", which a folder's path may hold too.
        aliases = (base, PurePath(base).name, base.rpartition("models/")[2])
        self._known = {alias.lower(): base for alias in aliases}
        for name in self.names[1:]:
            if name.lower() in self._known:
                raise InvalidInputError(f"the adapter {name!r} has the name of the base model")
            self._known[name.lower()] = name

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._known

    def find(self, name: str) -> str:
        if (found := self._known.get(name.lower())) is None:
            raise RefusedError(404, f"there is no model {name[:200]!r} here; use {' or '.join(self.names)}")
        return found

    def adapter(self, name: str) -> str | None:
        return None if (found := self.find(name)) == self.names[0] else found


def describe(name: str, context_tokens: int, created: float) -> Document:
    """OpenAI and Anthropic share `/v1/models`, so an entry has the fields of both."""
    return {
        "id": name,
        "object": "model",
        "created": int(created),
        "owned_by": "reprefix",
        "type": "model",
        "display_name": name,
        "created_at": f"{datetime.fromtimestamp(created, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "max_input_tokens": context_tokens,
    }


def describe_for_gemini(name: str, context_tokens: int) -> Document:
    return {
        "name": f"models/{name}",
        "displayName": name,
        "inputTokenLimit": context_tokens,
        "outputTokenLimit": context_tokens,
        "supportedGenerationMethods": ["generateContent", "countTokens", "createCachedContent"],
    }
