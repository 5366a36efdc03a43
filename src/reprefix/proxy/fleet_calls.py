"""What a fleet needs to know of a call: its prefixes, the stored state that it names, and its salt."""

import math
import re
from dataclasses import dataclass, replace

from reprefix import formats
from reprefix.dispatch.routing import Trail
from reprefix.formats.documents import dig
from reprefix.placement.prewarm import is_prewarm
from reprefix.prefix import digest
from reprefix.providers import Rules
from reprefix.proxy.upstream import Call
from reprefix.web.gate import ANONYMOUS
from reprefix.web.limits import decode_document

_ID_IN_PATH = re.compile(r"/(?:responses|conversations|cachedContents)/(?!input_tokens$|compact$)([^/]+)")
_STATE_SETTINGS = ("previous_response_id", "conversation", "cachedContent")
_CREATING_PATHS = ("/responses", "/conversations", "/cachedContents")
_SALTED_PATHS = ("/completions", "/responses", "/v1/messages")
_STATELESS_PATHS = re.compile(
    r"(completions?|responses|messages|embed\w*|rerank|score|classify|pooling|generate\w*|tokens|tokenize"
    r"|/(audio|images)/\w+)$",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Errand:
    call: Call
    is_hosted: bool  # a provider bills for it
    trail: Trail
    lifetime_s: float
    state: bytes | None  # names what one replica alone holds

    @classmethod
    def of(cls, call: Call, rules: Rules | None) -> "Errand":
        request, state = call.request, _state_named(call)
        hosted = rules is not None and rules.provider != "self-hosted"
        if request is None:
            return cls(call, hosted, Trail(), 0.0, state)
        salt = formats.encode(request.settings.get("cache_salt"))
        root = digest(tenant=call.tenant, model=request.model, salt=salt, state=state or b"")
        lifetime_s = _lifetime_s(call, rules) if rules and hosted else math.inf
        return cls(call, hosted, Trail.of(root, request.segments), lifetime_s, state)

    @property
    def is_ping(self) -> bool:
        """It renews an entry at a provider, and anywhere else would pay to write one."""
        return self.is_hosted and self.call.request is not None and is_prewarm(self.call.request)

    @property
    def may_go_anywhere(self) -> bool:
        """Of the other calls, such as those on files and batches, one may need what another has stored."""
        is_computed = self.call.method == "POST" and _STATELESS_PATHS.search(_path(self.call)) is not None
        return is_computed or self.call.request is not None

    @property
    def is_buffered(self) -> bool:
        return isinstance(self.call.body, bytes)

    @property
    def is_repeatable(self) -> bool:
        """Whether it may go out again after a replica has taken it and said nothing."""
        is_known = self.call.request is not None or self.call.method in ("GET", "HEAD")
        return self.is_buffered and is_known and not self.is_hosted

    @property
    def creates_state(self) -> bool:
        return self.call.method == "POST" and _path(self.call).endswith(_CREATING_PATHS)

    @property
    def takes_salt(self) -> bool:
        """An engine may accept a body that we cannot read, so this goes by the path."""
        call = self.call
        if self.is_hosted or not isinstance(call.body, bytes) or not _path(call).endswith(_SALTED_PATHS):
            return False
        return call.tenant != ANONYMOUS or _has_own_salt(call)

    def states_held(self, created_id: str | None) -> list[bytes]:
        """What a replica is known to hold once it has answered this call."""
        return list(filter(None, (self.state, _state(self.call, created_id))))


def salted(call: Call) -> Call:
    """The client's own salt is kept inside its tenant's, so that no choice of it reaches another's cache."""
    assert isinstance(call.body, bytes)
    if _has_own_salt(call):
        body = decode_document(call.body)
        salt = digest(tenant=call.tenant, salt=formats.encode(body["cache_salt"])).hex()
        return replace(call, body=formats.encode(body | {"cache_salt": salt}))
    members = call.body.rstrip()
    if not members.endswith(b"}") or (members := members[:-1].rstrip()).endswith(b"{"):
        return call
    salt = digest(tenant=call.tenant, salt=formats.encode(None)).hex()
    return replace(call, body=b'%b,"cache_salt":"%b"}' % (members, salt.encode()))


def _has_own_salt(call: Call) -> bool:
    return call.request is not None and "cache_salt" in call.request.settings


def _lifetime_s(call: Call, rules: Rules) -> float:
    """From the bytes that are sent, where our own markers are too. In a text, the quotes would be escaped."""
    assert isinstance(call.body, bytes)
    asked = (each for each in rules.lifetimes[1:] if f'"{each.name}"'.encode() in call.body)
    return max(each.seconds for each in (rules.default, *asked))


def _state_named(call: Call) -> bytes | None:
    if found := _ID_IN_PATH.search(_path(call)):
        return _state(call, found[1])
    named = (
        next(filter(None, map(call.request.settings.get, _STATE_SETTINGS)), None) if call.request else None
    )
    return _state(call, dig(named, "id") or named)


def _state(call: Call, identifier: object) -> bytes | None:
    if not isinstance(identifier, str):
        return None
    return digest(tenant=call.tenant, id=identifier.rpartition("/")[2])[:16]


def _path(call: Call) -> str:
    return call.target.partition("?")[0].rstrip("/")
