"""The endpoints that take a prompt, and those about stored responses."""

import asyncio

from reprefix.chat.generation import Generation
from reprefix.chat.reply import Began
from reprefix.chat.request import Document
from reprefix.errors import UnsupportedError
from reprefix.formats import decode, encode
from reprefix.formats.serving import Reply
from reprefix.server.exchange import Exchange
from reprefix.server.history import Stored
from reprefix.server.metrics import Metrics
from reprefix.server.relay import Relay
from reprefix.server.runs import Run
from reprefix.server.service import Service


class Generating:
    def __init__(self, service: Service, relay: Relay, metrics: Metrics) -> None:
        self._service = service
        self._relay = relay
        self._metrics = metrics

    async def generate(self, exchange: Exchange) -> None:
        service, url = self._service, exchange.request.path_qs

        def submit(body: Document) -> Generation:
            generation = service.recall(exchange.api.read(body, url), exchange.tenant)
            run.start(
                service.order(generation, exchange.tenant), service.worker.submit, eager=generation.stream
            )
            return generation

        with Run(self._relay) as run:
            generation = await exchange.read(submit)
            reply = exchange.api.reply(generation, exchange.body, url, exchange.arrived)
            # The status line waits for the prompt, so that a failure up to there is a plain error.
            chunk = await self._advance(exchange, run, reply)
            if generation.stream:
                await exchange.begin_stream(reply)
            while not run.is_over:
                await exchange.send(chunk)
                chunk = await self._advance(exchange, run, reply)
        if generation.tools:
            await asyncio.to_thread(
                service.prepare_next_turn, generation, exchange.tenant, reply.turn, run.tokens
            )
        if generation.store:
            stored = Stored((*generation.turns, reply.turn), encode(reply.document()))
            service.history.add(exchange.tenant, reply.id, stored)
        if generation.stream:
            await exchange.end_stream(chunk + reply.close())
        else:
            await exchange.answer(reply.document())

    async def count(self, exchange: Exchange) -> None:
        service = self._service

        def measure(body: Document) -> int:
            generation = service.recall(
                exchange.api.read_count(body, exchange.request.path_qs), exchange.tenant
            )
            return service.worker.prompt_length(service.order(generation, exchange.tenant).jobs[0])

        await exchange.answer(exchange.api.count_reply(await exchange.read(measure)))

    async def get_response(self, exchange: Exchange) -> None:
        if exchange.request.query.get("stream") == "true":
            raise UnsupportedError(
                "stream: replaying a stored response is not supported by this server", "stream"
            )
        stored = self._service.history.get(exchange.tenant, exchange.request.match_info["id"])
        await exchange.answer(decode(stored.response))

    async def delete_response(self, exchange: Exchange) -> None:
        self._service.history.remove(exchange.tenant, name := exchange.request.match_info["id"])
        await exchange.answer({"id": name, "object": "response", "deleted": True})

    async def _advance(self, exchange: Exchange, run: Run, reply: Reply) -> bytes:
        events = await run.events()
        for event in events:
            if isinstance(event, Began):
                exchange.ttft_s = exchange.ttft_s or exchange.elapsed_s
                self._metrics.count_prompt(event.usage, exchange.elapsed_s)
        return b"".join(map(reply.add, events))
