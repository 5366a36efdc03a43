"""What a proxy knows of its fleet and of placement, and how other proxies come to know it too."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, msgpack

from reprefix.dispatch.routing import Router, Trail
from reprefix.dispatch.shared import Feed
from reprefix.placement.pings import Schedule
from reprefix.placement.placer import MAX_ENTRIES, Placer
from reprefix.providers import Chain, Markers, Rules
from reprefix.providers.outline import Links, Outline
from reprefix.providers.recent import Recent

MAX_OWNED = 200_000


class _Routed(Struct, tag=True, array_like=True):
    replica: str
    trail: Trail
    at: float
    lifetime_s: float


class _Owned(Struct, tag=True, array_like=True):
    replica: str
    states: list[bytes]


class Knowledge:
    """Which replica holds which prefixes, and which stored responses and caches."""

    def __init__(self, replicas: Sequence[str]) -> None:
        self.router = Router(replicas)
        self._replicas = replicas
        self._owners: Recent[str] = Recent(MAX_OWNED)
        self._feed: Feed | None = None

    def share(self, feed: Feed) -> None:
        self._feed = feed
        decoder = msgpack.Decoder(_Routed | _Owned)
        feed.subscribe("fleet", lambda message: self._apply(decoder.decode(message)))

    def route(self, trail: Trail, open_requests: Mapping[str, int], now: float, lifetime_s: float) -> str:
        replica = self.router.choose(trail, open_requests, now)
        self._learn(_Routed(replica, trail, now, lifetime_s))
        return replica

    def owner_of(self, state: bytes) -> str | None:
        return self._owners.get(state)

    def own(self, replica: str, states: Iterable[bytes]) -> None:
        if states := list(states):
            self._learn(_Owned(replica, states))

    def _learn(self, event: _Routed | _Owned) -> None:
        self._apply(event)
        if self._feed:
            self._feed.publish("fleet", msgpack.encode(event))

    def _apply(self, event: _Routed | _Owned) -> None:
        if event.replica not in self._replicas:
            return
        if isinstance(event, _Owned):
            self._owners.store(event.states, event.replica)
        else:
            self.router.record(event.replica, event.trail, event.at, event.lifetime_s)


class _Placed(Struct, array_like=True):
    outline: Any
    rules: bytes
    scope: Any
    markers: dict[int, float]
    sent_at: float


def share_placement(placer: Placer, feed: Feed, pings: Schedule[Any] | None = None) -> None:
    """Each proxy's placer then sees the requests of all. Their chains must be portable.

    Of the proxies that have sent a prefix, only the last keeps it warm.
    """
    encoder = msgpack.Encoder(enc_hook=array.tolist)
    last_sent: Recent[float] = Recent(MAX_ENTRIES)

    def publish(chain: Chain, markers: Markers, sent_at: float) -> None:
        if chain.rules.provider == "self-hosted":
            return  # nothing is placed for an engine
        last_sent.store(chain.names, sent_at)
        placed = _Placed(chain.outline, encoder.encode(chain.rules), chain.scope, dict(markers), sent_at)
        feed.publish("placement", encoder.encode(placed))

    def replay(message: bytes) -> None:
        placed = msgpack.decode(message, type=_Placed)
        chain = Chain(_outline(**placed.outline), _rules(placed.rules), placed.scope)
        placer.replay(chain, placed.markers, placed.sent_at)
        if pings:
            for name in chain.names:
                if (last_sent.get(name) or 0) < placed.sent_at:
                    pings.drop(name)

    placer.listeners.append(publish)
    feed.subscribe("placement", replay)


@lru_cache(maxsize=256)
def _rules(encoded: bytes) -> Rules:
    return msgpack.decode(encoded, type=Rules)


def _outline(segments: dict[str, Any], blocks: dict[str, Any] | None, **fields: Any) -> Outline:
    def links(ids: list[int], sizes: list[int], starts: list[int]) -> Links:
        return Links(array("q", ids), array("I", sizes), tuple(starts))

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    others = {name: frozen(value) for name, value in fields.items()}
    return Outline(segments=links(**segments), blocks=links(**blocks) if blocks else None, **others)
