"""The path of one call: patch, wait, send, relay, book."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from aiohttp import ClientResponse, web

from reprefix import formats
from reprefix.chat.usage import Receipt
from reprefix.dispatch.holdback import DEFAULT_WAIT_S, HoldBack
from reprefix.logs.record import Log
from reprefix.placement.budget import Budget, DailyBudget
from reprefix.providers import Rulebook, Rules
from reprefix.proxy.accounts import Accounts
from reprefix.proxy.exchange import Exchange
from reprefix.proxy.keepwarm import KeepWarm
from reprefix.proxy.patching import Patch, Patcher, failing_open
from reprefix.proxy.reading import Reading, readable_codings
from reprefix.proxy.relay import UPSTREAM_ERRORS, read_refusal, relay
from reprefix.proxy.sockets import tunnel
from reprefix.proxy.upstream import Call, Origin, Upstream, Vendors, end_to_end, failure_of
from reprefix.web.gate import credentials
from reprefix.web.limits import read_body
from reprefix.web.statuses import RefusedError


@dataclass(frozen=True, kw_only=True)
class Options:
    hold_back_s: float = DEFAULT_WAIT_S
    repair: bool = False
    keep_warm_usd_per_day: float = 0.0
    rules_file: Path | None = None
    provider: str | None = None  # whose rules apply, whatever the model is called
    upstream_host: str = ""  # picks the rules where the model's name does not
    shares_state: bool = False  # name prefixes as other processes do, which is slower


class Proxy:
    def __init__(
        self,
        upstream: Upstream,
        options: Options,
        log: Log | None = None,
        budget: Budget | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._upstream, self._options, self._clock = upstream, options, clock
        self._rulebook = Rulebook(options.rules_file)
        self.rules_for("")  # an unknown provider is refused now, not on the first request
        self._hold_back = HoldBack(options.hold_back_s)
        # Repairs, pings and a fleet's routing read whole prompts.
        reads_all = (
            options.repair or options.keep_warm_usd_per_day or not isinstance(upstream, Origin | Vendors)
        )
        self._patcher = Patcher(options.repair, options.shares_state, abridge=not reads_all)
        self.placer = self._patcher.placer
        self.accounts = Accounts(log)
        self.keep_warm: KeepWarm | None = None
        if options.keep_warm_usd_per_day > 0:
            budget = budget or DailyBudget(options.keep_warm_usd_per_day)
            self.keep_warm = KeepWarm(upstream, self.placer.cache, budget, self.accounts, clock)

    def rules_for(self, model: str) -> Rules | None:
        if self._options.provider:
            return self._rulebook.named(self._options.provider, model)
        return self._rulebook.find(model, self._options.upstream_host)

    async def forward(self, client: web.BaseRequest, tenant: str) -> web.StreamResponse:
        """Raises RefusedError if the call is past a limit, or if no reply to it begins."""
        exchange = await self._receive(client, tenant)
        try:
            if (response := await self._send_patched(client, exchange)) is not None:
                return response
            async with self._upstream.open(exchange.call) as reply:
                if "refused" in exchange.notes and reply.ok:
                    self._patcher.pauses.refused(exchange.call, self._clock())
                return await self._relay(client, reply, exchange)
        except UPSTREAM_ERRORS as error:
            failure = failure_of(error)
            exchange.status = failure.status
            raise failure from None
        finally:
            if exchange.is_metered:
                with failing_open(exchange):
                    self._close(exchange, self._clock())

    async def tunnel(self, client: web.BaseRequest) -> web.StreamResponse:
        origin = self._upstream
        if isinstance(origin, Vendors):
            origin = origin.origin(client.rel_url.raw_path_qs, client.headers)
        # Over a socket, prompts would pass unmarked and uncounted. At 426, Codex turns to HTTP.
        if formats.detect(client.path) or not isinstance(origin, Origin):
            raise RefusedError(426, "this path is not forwarded as a WebSocket; use HTTP")
        return await tunnel(client, origin)

    def _close(self, exchange: Exchange, now: float) -> None:
        receipt = exchange.reading.receipt if exchange.reading else Receipt()
        if exchange.expects_hit and receipt.usage:
            self._patcher.pauses.expected_hit(exchange.call, receipt.usage, now)
        self.accounts.book(exchange, receipt, now)

    async def _receive(self, client: web.BaseRequest, tenant: str) -> Exchange:
        target, headers = client.rel_url.raw_path_qs, end_to_end(client.headers)
        call = Call(
            client.method, target, headers, client.content.iter_any() if client.body_exists else b"", tenant
        )
        exchange = Exchange(call, self._clock(), target, credentials(client))
        if client.method != "POST" or (api := formats.detect(client.path)) is None:
            return exchange
        body, request = await read_body(client), None
        headers.popall("content-length", None)
        if "accept-encoding" in headers:
            headers["Accept-Encoding"] = readable_codings(headers["accept-encoding"])
        with failing_open(exchange):
            request = self._patcher.read(exchange, api, body, client.path)
            exchange.rules = self.rules_for(request.model)
        exchange.call, exchange.is_metered = replace(call, body=body, request=request), True
        return exchange

    async def _send_patched(self, client: web.BaseRequest, exchange: Exchange) -> web.StreamResponse | None:
        """None if the original is to go instead: there is no patch, or the upstream refused it unbilled."""
        if (draft := self._patcher.draft(exchange)) is None:
            return None
        if waited_s := await self._hold_back.wait(draft.chain.finest[0]):
            exchange.notes["held_s"] = round(waited_s, 4)
        sent_at = self._clock()
        if (patch := self._patcher.patch(exchange, draft, sent_at)) is None:
            return None
        exchange.notes |= patch.changes
        with ExitStack() as lead:
            release = lead.enter_context(self._hold_back.lead(patch.cold_writes))
            unanswered = lead.enter_context(ExitStack())
            unanswered.callback(self.placer.abandon, patch.placement)

            def written() -> None:
                unanswered.pop_all()
                with failing_open(exchange):
                    self._confirm(exchange, patch, sent_at)
                release()

            async with self._upstream.open(patch.call) as reply:
                if reply.status < 300:
                    return await self._relay(client, reply, exchange, written)
                lead.close()
                refusal = await read_refusal(reply) if reply.status in (400, 422) else b""
                (reading := Reading(reply.headers, keep=True)).feed(refusal)
                if not (refusal and patch.explains(reading.text)):
                    return await self._relay(client, reply, exchange, taken=refusal)
        exchange.notes["refused"] = {name: exchange.notes.pop(name) for name in patch.changes}
        return None

    def _confirm(self, exchange: Exchange, patch: Patch, sent_at: float) -> None:
        self.placer.confirm(patch.placement, sent_at)
        if self.keep_warm:
            origin = replace(exchange, call=replace(exchange.call, body=b"", request=None), reading=None)
            self.keep_warm.schedule.watch(patch.request, patch.placement, origin, sent_at)

    async def _relay(
        self,
        client: web.BaseRequest,
        reply: ClientResponse,
        exchange: Exchange,
        begun: Callable[[], None] = lambda: None,
        taken: bytes = b"",
    ) -> web.StreamResponse:
        def on_first_byte() -> None:
            exchange.ttft_s = self._clock() - exchange.started_at
            begun()

        exchange.begin(reply, keep=self.accounts.log is not None)
        return await relay(client, reply, exchange, on_first_byte, taken)
