"""Turns a client's call into the one that we send. Whatever goes wrong here, the original still goes out."""

import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from reprefix import formats
from reprefix.chat.request import Request
from reprefix.errors import ReprefixError
from reprefix.placement.placer import Placement, Placer
from reprefix.placement.repair import Repairer
from reprefix.providers import Chain
from reprefix.proxy.exchange import Exchange
from reprefix.proxy.pauses import Pauses
from reprefix.proxy.upstream import Call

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

    request: Request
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
    def __init__(self, repair: bool, portable: bool) -> None:
        self.placer = Placer()
        self.pauses = Pauses()
        self._repairer = Repairer() if repair else None
        self._portable = portable

    def draft(self, exchange: Exchange) -> Draft | None:
        call, rules = exchange.call, exchange.rules
        if not call.request or not rules or any(name in call.headers for name in _BODY_SIGNATURES):
            return None
        if self.pauses.holds(call, exchange.started_at):
            exchange.notes["paused"] = True
            return None
        with failing_open(exchange):
            request, repairs = call.request, list[str]()
            if self._repairer:
                request, repairs = self._repairer.repair(request, rules, call.tenant)
            return Draft(request, Chain.of(request, rules, (call.tenant,), portable=self._portable), repairs)
        return None

    def patch(self, exchange: Exchange, draft: Draft, now: float) -> Patch | None:
        call, request = exchange.call, draft.request
        with failing_open(exchange):
            placement = self.placer.place(request, draft.chain, call.tenant, now)
            changes = placement.changes | ({"repairs": draft.repairs} if draft.repairs else {})
            if changes:
                _check_markers(request, placement)
                call = replace(call, body=formats.encode(placement.body), request=request)
            exchange.expects_hit = placement.hit >= 0 and "markers" in changes
            return Patch(call, request, placement, changes, self.placer.cold_writes(placement, now))
        return None


def _check_markers(request: Request, placement: Placement) -> None:
    """Validate the patched document. Only its marked messages are read again: the rest cannot matter."""
    body, field = placement.body, "input" if request.format == "responses" else "messages"
    if isinstance(request.body.get(field), list):
        positions = {*placement.markers, *(marker.segment for marker in request.markers)}
        marked = {index for at in positions if (index := request.segments[at].message) is not None}
        body = body | {field: [body[field][index] for index in sorted(marked)]}
    formats.check_markers(formats.FORMATS[request.format].parse(body))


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
