"""Turns a client's call into the one that we send. Whatever goes wrong here, the original still goes out."""

import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from reprefix import formats
from reprefix.chat.request import Document, Request
from reprefix.errors import ReprefixError
from reprefix.formats.documents import dig
from reprefix.formats.segments import TTLS
from reprefix.placement.placer import Placement, Placer
from reprefix.placement.repair import Repairer
from reprefix.providers import Chain
from reprefix.proxy.abridging import Abridged, Abridger
from reprefix.proxy.exchange import Exchange
from reprefix.proxy.pauses import Pauses
from reprefix.proxy.upstream import Call
from reprefix.web.limits import MAX_PUNCTUATION, decode_document

_BODY_SIGNATURES = ("content-digest", "content-md5", "digest", "x-amz-content-sha256", "x-amz-date")

# A cache field, or the complaints that a gateway makes about one or about a string turned into blocks.
_OF_OUR_PATCH = re.compile(
    r"cach|breakpoint|\bttl\b|extra (input|field)|additional propert"
    r"|un(known|recogni[sz]ed|expected|supported) (request )?(field|param|arg|key|propert|name)"
    r"|(be|expected|valid) (a |type )?str",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Draft:
    """A request, after any repairs, before its markers."""

    abridged: Abridged
    chain: Chain
    repairs: Sequence[str]


@dataclass(frozen=True, slots=True)
class Patch:
    call: Call
    request: Request
    placement: Placement
    changes: dict[str, Any]
    cold_writes: Sequence[int]

    def explains(self, refusal: str) -> bool:
        """Whether this patch may be why the upstream answered 400 with that text."""
        return "repairs" in self.changes or (bool(self.changes) and bool(_OF_OUR_PATCH.search(refusal)))


class Patcher:
    def __init__(self, repair: bool, portable: bool, abridge: bool) -> None:
        self.placer = Placer()
        self.pauses = Pauses()
        self.abridger = Abridger() if abridge else None
        self._repairer = Repairer() if repair else None
        self._portable = portable

    def read(self, exchange: Exchange, api: formats.Format, body: bytes, path: str) -> Request:
        """The request in a body, perhaps abridged. One nested too deeply for us raises InvalidInputError."""
        if len(body) > MAX_PUNCTUATION:  # a smaller body cannot take much memory
            return api.parse(decode_document(body), path)
        if self.abridger is None:
            return api.parse(formats.decode(body), path)
        exchange.abridged = self.abridger.read(api, body, path, exchange.call.tenant)
        return exchange.abridged.request

    def draft(self, exchange: Exchange) -> Draft | None:
        call, rules = exchange.call, exchange.rules
        if not call.request or not rules or any(name in call.headers for name in _BODY_SIGNATURES):
            return None
        if self.pauses.holds(call, exchange.started_at):
            exchange.notes["paused"] = True
            return None
        with failing_open(exchange):
            abridged, repairs = exchange.abridged or Abridged(call.request), list[str]()
            if self._repairer:
                request, repairs = self._repairer.repair(call.request, rules, call.tenant)
                abridged = Abridged(request)
            chain = abridged.widened(
                Chain.of(abridged.request, rules, (call.tenant,), portable=self._portable)
            )
            if self.abridger:
                self.abridger.remember(abridged, chain)
            return Draft(abridged, chain, repairs)
        return None

    def patch(self, exchange: Exchange, draft: Draft, now: float) -> Patch | None:
        call, abridged = exchange.call, draft.abridged
        request = abridged.request
        with failing_open(exchange):
            placement = self.placer.place(request, draft.chain, call.tenant, now)
            abridged.show(placement.added)
            if changes := _changes(draft, placement):
                body = abridged.whole(_patched(abridged, placement))
                call = replace(call, body=formats.encode(body), request=request)
            exchange.expects_hit = placement.hit >= 0 and bool(placement.added)
            return Patch(call, request, placement, changes, self.placer.cold_writes(placement, now))
        return None


def _changes(draft: Draft, placement: Placement) -> dict[str, Any]:
    """As the log gives them."""
    changes = {
        "markers": {draft.abridged.path(at): placement.added[at].name for at in sorted(placement.added)},
        "mode": dig(placement.fields, "prompt_cache_options", "mode"),
        "prompt_cache_key": placement.fields.get("prompt_cache_key"),
        "repairs": draft.repairs,
    }
    return {name: change for name, change in changes.items() if change}


def _patched(abridged: Abridged, placement: Placement) -> Document:
    """Raises InvalidInputError if the provider would refuse its markers."""
    request = abridged.request
    api = formats.FORMATS[request.format]
    lifetimes = TTLS[api.marker_style] if api.marker_style else {}
    added = {abridged.index(at): lifetimes[lifetime.name] for at, lifetime in placement.added.items()}
    body = checked = formats.mark(request, added) | placement.fields
    # Only the marked messages are read again, since the rest cannot matter.
    if isinstance(request.body.get(field := "input" if api.name == "responses" else "messages"), list):
        positions = {*added, *(marker.segment for marker in request.markers)}
        marked = {index for at in positions if (index := request.segments[at].message) is not None}
        checked = body | {field: [body[field][index] for index in sorted(marked)]}
    formats.check_markers(api.parse(checked))
    return body


@contextmanager
def failing_open(exchange: Exchange) -> Iterator[None]:
    """A request that we cannot follow is the upstream's to judge. Our own fault is logged."""
    try:
        yield
    except ReprefixError:
        exchange.notes["unreadable"] = True
    except Exception as error:
        exchange.notes["fault"] = True
        # The message could quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger(__name__).error("%s; the request was unaffected\n%s", type(error).__name__, where)
