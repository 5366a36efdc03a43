"""The routes, and what every request goes through."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from reprefix.chat.request import FormatName
from reprefix.formats.serving import APIS
from reprefix.logs.record import Log
from reprefix.server.caching import Caching
from reprefix.server.exchange import Exchange, Handler
from reprefix.server.generating import Generating
from reprefix.server.metrics import Metrics
from reprefix.server.models import describe, describe_for_gemini
from reprefix.server.relay import Relay
from reprefix.server.service import Service
from reprefix.web.gate import Gate, credentials
from reprefix.web.metrics import metrics_response
from reprefix.web.statuses import RefusedError

_GEMINI = "/{version:v1|v1beta|v1alpha}"


def build_app(service: Service, relay: Relay, gate: Gate, log: Log | None) -> web.Application:
    metrics = Metrics(service.worker.stats)
    generating, caching = Generating(service, relay, metrics), Caching(service, relay)
    door = _Door(service, gate, metrics, log)
    routes: list[tuple[str, str, FormatName | None, Handler]] = [
        ("POST", "/v1/chat/completions", "chat", generating.generate),
        ("POST", "/v1/completions", "completions", generating.generate),
        ("POST", "/v1/responses", "responses", generating.generate),
        ("POST", "/v1/responses/input_tokens", "responses", generating.count),
        ("GET", "/v1/responses/{id}", "responses", generating.get_response),
        ("DELETE", "/v1/responses/{id}", "responses", generating.delete_response),
        ("POST", "/v1/messages", "anthropic", generating.generate),
        ("POST", "/v1/messages/count_tokens", "anthropic", generating.count),
        ("POST", _GEMINI + "/models/{model:.+}:generateContent", "gemini", generating.generate),
        ("POST", _GEMINI + "/models/{model:.+}:streamGenerateContent", "gemini", generating.generate),
        ("POST", _GEMINI + "/models/{model:.+}:countTokens", "gemini", generating.count),
        ("POST", _GEMINI + "/cachedContents", "gemini", caching.create),
        ("GET", _GEMINI + "/cachedContents", "gemini", caching.list),
        ("GET", _GEMINI + "/cachedContents/{id}", "gemini", caching.get),
        ("PATCH", _GEMINI + "/cachedContents/{id}", "gemini", caching.update),
        ("DELETE", _GEMINI + "/cachedContents/{id}", "gemini", caching.delete),
        ("GET", _GEMINI + "/models", None, door.models),
        ("GET", _GEMINI + "/models/{model:.+}", None, door.models),
        ("*", "/{path:.*}", None, _no_such_route),
    ]
    app = web.Application()
    app.add_routes([web.get("/health", door.health), web.get("/metrics", door.metrics)])
    app.add_routes(
        web.route(method, path, door.guarding(api, handler)) for method, path, api, handler in routes
    )
    return app


class _Door:
    def __init__(self, service: Service, gate: Gate, metrics: Metrics, log: Log | None) -> None:
        self._service = service
        self._gate = gate
        self._metrics = metrics
        self._log = log
        self._opened = service.clock()

    def guarding(
        self, api: FormatName | None, handler: Handler
    ) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        """Admit the caller, spell any error as its API does, and count and log the exchange."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            log = self._log if api else None
            exchange = Exchange(
                request, APIS[api or _likely_api(request)], self._service.clock(), is_logged=bool(log)
            )
            try:
                with suppress(ConnectionError):
                    await self._handle(exchange, handler)
            finally:
                self._metrics.count_request(exchange.api.name, exchange.status)
                if log and exchange.tenant:
                    log.write(exchange.record(), credentials(request))
            return exchange.response

        return guarded

    async def _handle(self, exchange: Exchange, handler: Handler) -> None:
        try:
            exchange.tenant = self._gate.admit(exchange.request)
            await handler(exchange)
        except ConnectionError:
            raise
        except Exception as error:
            await exchange.refuse(error)

    async def health(self, request: web.Request) -> web.Response:
        alive = self._service.worker.alive
        return web.json_response({"status": "ok" if alive else "stopped"}, status=200 if alive else 503)

    async def metrics(self, request: web.Request) -> web.StreamResponse:
        try:
            self._gate.admit_monitor(request)
        except RefusedError as error:
            return web.Response(status=error.status, text=str(error))
        return metrics_response(self._metrics.registry)

    async def models(self, exchange: Exchange) -> None:
        models, context = self._service.models, self._service.worker.context_tokens
        one, is_gemini = exchange.request.match_info.get("model"), exchange.api.name == "gemini"
        names = [models.find(one)] if one else models.names
        entries = [
            describe_for_gemini(name, context) if is_gemini else describe(name, context, self._opened)
            for name in names
        ]
        listing = {
            "object": "list",
            "data": entries,
            "has_more": False,
            "first_id": names[0],
            "last_id": names[-1],
        }
        await exchange.answer(entries[0] if one else {"models": entries} if is_gemini else listing)


async def _no_such_route(exchange: Exchange) -> None:
    request = exchange.request
    hint = "" if request.path.startswith("/v1") else "; an OpenAI client's base URL ends in /v1"
    raise RefusedError(404, f"{request.method} {request.rel_url.raw_path[:200]} is not served here{hint}")


def _likely_api(request: web.Request) -> FormatName:
    if request.path.startswith(("/v1beta/", "/v1alpha/")) or "x-goog-api-key" in request.headers:
        return "gemini"
    return "anthropic" if "anthropic-version" in request.headers else "chat"
