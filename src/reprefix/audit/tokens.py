"""A self-hosted engine's view of a prompt: blocks of real tokens, from the model's own chat template."""

import dataclasses
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from reprefix.chat.generation import Text, Turn
from reprefix.chat.request import Request
from reprefix.errors import InvalidInputError
from reprefix.formats.serving import APIS
from reprefix.providers import Rules
from reprefix.providers.outline import Links, Outline
from reprefix.templates.template import Template

load_template = cache(Template)  # one for each worker process


def tokenized(outline: Outline, request: Request, rules: Rules, folder: Path) -> Outline:
    """A request that the template cannot render keeps its estimates."""
    try:
        tokens = _tokens(request, load_template(folder))
    except InvalidInputError:
        return outline
    step = rules.block_tokens
    blocks = [tuple(tokens[at : at + step]) for at in range(0, len(tokens), step)]
    links = Links(array("q", map(hash, blocks)), array("I", map(len, blocks)))
    return replace(outline, blocks=links, tokens=len(tokens)) if blocks else outline


def _tokens(request: Request, template: Template) -> Sequence[int]:
    if request.format == "completions":
        prompt = request.segments[0].value
        return template.encode(prompt) if isinstance(prompt, str) else [t for t in prompt if type(t) is int]
    if request.format not in APIS:
        return ()
    body = {**request.body, "model": request.model or "model"}
    generation = APIS[request.format].read(body, "/v1beta/models/model:generateContent")
    opening = [Turn("system", (Text(generation.instructions),))] if generation.instructions else []
    return template.render(dataclasses.replace(generation, turns=(*opening, *generation.turns))).tokens
