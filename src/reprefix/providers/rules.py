"""How one model's prompt cache behaves, from dated data that a user can amend."""

import math
import re
import tomllib
from datetime import date
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from reprefix.errors import InvalidInputError

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Amount = Annotated[float, msgspec.Meta(ge=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Table = dict[str, Any]
_SECONDS = attrgetter("seconds")


class Lifetime(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # as the API spells it, such as "5m"
    seconds: _Positive
    write: _Amount = 1.0  # times the input price


class ListPrice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    input: _Amount
    output: _Amount


class Rules(msgspec.Struct, frozen=True, eq=False, kw_only=True, forbid_unknown_fields=True):
    """docs/providers.md explains each field."""

    provider: str
    matching: Literal["breakpoints", "message-ends", "prefix"]
    minimum_tokens: _Count
    lifetimes: Annotated[tuple[Lifetime, ...], msgspec.Meta(min_length=1)]  # the default first
    read: _Amount  # times the input price
    marker_formats: tuple[str, ...] = ()
    max_markers: _Count = 0
    lookback: _Count = 0
    block_tokens: Annotated[int, msgspec.Meta(ge=1)] = 1
    best_effort: bool = False
    caches_replies: bool = False
    shares_in_flight: bool = False
    keeps_thinking: bool = True
    binds_thinking: bool = False
    settings: dict[str, Literal["tools", "system", "messages"]] = {}  # what each setting voids, from where
    defaults: _Table = {}  # values that equal leaving the setting out
    capacity_tokens: _Positive = math.inf
    key: Literal["ignored", "routes", "partitions"] = "ignored"
    overflow_per_minute: _Positive = math.inf
    unsettled_tokens: _Count = 0
    explicit_caches: bool = False
    storage_usd_per_million_hour: _Amount = 0.0
    characters_per_token: _Positive = 4.0
    usd_per_million: ListPrice | None = None  # replaces the published prices
    checked: date | None = None
    source: str = ""

    @property
    def default(self) -> Lifetime:
        return self.lifetimes[0]

    @property
    def longest(self) -> Lifetime:
        return max(self.lifetimes, key=_SECONDS)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    provider: dict[str, _Table] = {}
    model: list[_Table] = []


class Rulebook:
    """The built-in rules, amended by a user's file of the same shape. Make one and keep it."""

    def __init__(self, overrides: Path | None = None) -> None:
        self._providers: dict[str, _Table] = {}
        self._layers: list[tuple[str | None, _Table]] = []  # amendments, each for one provider or for any
        self._add(Path(__file__).with_name("rules.toml"))
        if overrides:
            self._add(overrides)
            self._validate(overrides)
        self._resolve = lru_cache(maxsize=1024)(self._resolve_anew)

    def find(self, model: str, host: str = "") -> Rules | None:
        """The rules for a model, which its name decides, or else its host. None if neither is known."""
        return self._resolve(None, model, host)

    def named(self, provider: str, model: str = "") -> Rules:
        """A provider's rules, whatever the model is called."""
        if provider not in self._providers:
            raise InvalidInputError(f"no rules named {provider!r}; there are {', '.join(self._providers)}")
        rules = self._resolve(provider, model, "")
        assert rules
        return rules

    def _resolve_anew(self, provider: str | None, model: str, host: str) -> Rules | None:
        provider = provider or self._choose("models", model) or self._choose("hosts", host)
        if provider is None:
            return None
        layers = [
            fields
            for owner, fields in self._layers
            if owner == provider
            or (
                owner is None
                and _matches(fields["models"], model)
                and _matches(fields.get("hosts", ""), host)
            )
        ]
        return _merged(provider, layers)

    def _choose(self, field: str, value: str) -> str | None:
        for name, fields in reversed(self._providers.items()):
            if field in fields and _matches(fields[field], value):
                return name
        return None

    def _add(self, path: Path) -> None:
        try:
            file = msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), _File)
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"cannot read the rules in {path}: {error}") from error
        for name, fields in file.provider.items():
            self._providers[name] = self._providers.get(name, {}) | fields
            self._layers.append((name, fields))
        self._layers += [(None, fields) for fields in file.model]

    def _validate(self, path: Path) -> None:
        try:
            for owner, fields in self._layers:
                if owner is None and "models" not in fields:
                    raise ValueError("each [[model]] needs a `models` pattern")
                _matches(fields.get("models", ""), ""), _matches(fields.get("hosts", ""), "")
                _merged(owner or "", [self._providers[owner or "self-hosted"], fields])
        except (ValueError, TypeError, re.error) as error:
            raise InvalidInputError(f"the rules in {path} are not valid: {error}") from error


def _matches(pattern: str, name: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None


def _merged(provider: str, layers: list[_Table]) -> Rules:
    fields = {
        key: value for layer in layers for key, value in layer.items() if key not in ("models", "hosts")
    }
    return msgspec.convert(fields | {"provider": provider}, Rules)
