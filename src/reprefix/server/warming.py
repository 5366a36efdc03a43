"""`--warm FILE`: prompts that are computed at start and kept for good."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reprefix.chat.generation import Generation
from reprefix.errors import InvalidInputError, ReprefixError
from reprefix.formats.serving import APIS
from reprefix.formats.serving.fields import Fields
from reprefix.formats.serving.gemini import read_prompt
from reprefix.logs.entry import Entry
from reprefix.logs.reading import Logs
from reprefix.server.relay import Relay
from reprefix.server.runs import Run
from reprefix.server.service import Service

Warming = tuple[str, Generation]
"""A request, after its place in the file."""


def read_warm_file(path: Path) -> list[Warming]:
    with Logs([path]) as logs:
        entries = logs.collect(lambda entry: entry)
    if logs.tally.problems:
        raise InvalidInputError(f"--warm: {logs.tally.problems[0]}")
    if not (warmings := [_read(entry) for entry in entries if _stands_alone(entry)]):
        raise InvalidInputError(f"--warm: {path} holds no requests")
    return warmings


def _stands_alone(entry: Entry) -> bool:
    """A log also has calls about what an earlier server had stored."""
    continues = entry.request and entry.request.settings.get("previous_response_id")
    return entry.operation == "create_cache" or not (entry.cache_name or continues)


def _read(entry: Entry) -> Warming:
    place, request = f"--warm: {entry.origin.file}:{entry.origin.line}", entry.request
    if request is None or request.format not in APIS:
        raise InvalidInputError(f"{place} is not a request of an API that this server speaks")
    # Nothing is generated, and whichever model a request was written for, it warms the one that is served.
    filler = {"max_tokens": 1} if request.format == "anthropic" else {}
    named = {} if request.format == "gemini" else {"model": request.model}
    try:
        if entry.operation == "create_cache":
            generation = read_prompt(Fields(request.body, either_case=True), request.model)
        else:
            generation = APIS[request.format].read(filler | request.body | named)
    except ReprefixError as error:
        raise InvalidInputError(f"{place}: {error}") from error
    return place, replace(generation, model=request.model)


async def warm(service: Service, relay: Relay, warmings: Sequence[Warming], tenants: Sequence[str]) -> int:
    """Returns the tokens kept for each tenant, counting a shared start each time."""
    tokens = 0
    for number, (place, generation) in enumerate(warmings):
        if generation.model not in service.models:
            generation = replace(generation, model=service.models.names[0])
        for tenant in tenants:
            try:
                with Run(relay) as run:
                    order = service.order_keeping(generation, tenant, math.inf, f"warm/{number}")
                    run.start(order, service.worker.submit, eager=False)
                    tokens += await run.prompt_tokens()
            except ReprefixError as error:
                raise InvalidInputError(f"{place}: {error}") from error
    return tokens // len(tenants)
