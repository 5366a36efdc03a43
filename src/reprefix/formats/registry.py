"""The formats, and how to tell them apart."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from reprefix.chat.request import Document, FormatName, MarkerStyle, Request
from reprefix.errors import InvalidInputError
from reprefix.formats import parsers
from reprefix.formats.documents import dig

_MODEL_IN_URL = re.compile(r"/model/(.+)/[^/]+$|/models/(.+):\w+$|/deployments/([^/]+)/")
_STREAMING_URL = re.compile(r"(-stream|:stream\w+)$")


@dataclass(frozen=True, slots=True)
class Format:
    name: FormatName
    marker_style: MarkerStyle | None
    _split: Callable[[Document], parsers.Parsed]

    def parse(self, body: Document, url: str = "") -> Request:
        """Split a body into segments. Gemini, Vertex, Bedrock and Azure name the model in the URL."""
        try:
            split, settings = self._split(body)
        except RecursionError:
            raise InvalidInputError("the request is nested too deeply") from None
        except (TypeError, UnicodeError) as error:  # only a body built in Python can hold these
            raise InvalidInputError(f"the request is not plain JSON: {error}") from None
        path = url.partition("?")[0]
        return Request(
            format=self.name,
            model=_model(body, path),
            segments=split.segments,
            markers=split.markers,
            settings=settings,
            stream=body.get("stream") is True or _STREAMING_URL.search(path) is not None,
            body=body,
        )


FORMATS: Mapping[FormatName, Format] = {
    "anthropic": Format("anthropic", "cache_control", parsers.anthropic),
    "chat": Format("chat", "prompt_cache_breakpoint", parsers.chat),
    "responses": Format("responses", "prompt_cache_breakpoint", parsers.responses),
    "completions": Format("completions", None, parsers.completions),
    "gemini": Format("gemini", None, parsers.gemini),
    "converse": Format("converse", "cachePoint", parsers.converse),
}

_ENDINGS: Mapping[FormatName, tuple[str, ...]] = {
    "anthropic": ("/v1/messages",),
    "chat": ("/chat/completions",),
    "responses": ("/responses",),
    "completions": ("/completions",),
    "gemini": (":generateContent", ":streamGenerateContent", "/cachedContents"),
    "converse": ("/converse", "/converse-stream"),
}
_NATIVE_ENDINGS = ("/invoke", "/invoke-with-response-stream", ":rawPredict", ":streamRawPredict")
"""Bedrock and Vertex take each model's own format at these."""


def detect(url: str = "", body: Document | None = None) -> Format | None:
    """The format of a call that sends a prompt to be computed: by its URL if given, else by its body."""
    path = url.partition("?")[0].rstrip("/")
    if path and not path.endswith(_NATIVE_ENDINGS):
        return next((FORMATS[name] for name, endings in _ENDINGS.items() if path.endswith(endings)), None)
    if "count-tokens" in path:
        return None
    if "anthropic" in path:
        return FORMATS["anthropic"]
    name = _by_shape(body or {})
    return FORMATS[name] if name else None


def _model(body: Document, path: str) -> str:
    model = body.get("model") or body.get("modelId")
    if not isinstance(model, str):
        found = _MODEL_IN_URL.search(path)
        model = unquote(found[found.lastindex or 0]) if found else ""
    return model.rpartition("models/")[2]


def _by_shape(body: Document) -> FormatName | None:
    if body.keys() & {"contents", "systemInstruction", "system_instruction"}:
        return "gemini"
    if isinstance(body.get("messages"), list):
        return _by_messages(body)
    if isinstance(body.get("prompt"), str | list):
        return "completions"
    if isinstance(body.get("input"), str | list) and "embed" not in str(body.get("model")):
        return "responses" if body.keys() & {"model", "instructions", "tools"} else None
    return None


def _by_messages(body: Document) -> FormatName:
    """Three formats have `messages`. Each has fields, roles or blocks that the others lack."""
    if body.keys() & {"inferenceConfig", "toolConfig", "modelId", "schemaVersion"}:
        return "converse"
    tools = body.get("tools")
    first_tool = tools[0] if isinstance(tools, list) and tools else None
    if dig(first_tool, "function") or body.keys() & {"max_completion_tokens", "response_format"}:
        return "chat"
    if "anthropic_version" in body or dig(first_tool, "input_schema"):
        return "anthropic"
    if body.get("system"):
        return _by_blocks(body["system"]) or "anthropic"
    for index, message in enumerate(body["messages"]):
        role = dig(message, "role")
        if role in ("tool", "developer") or (role == "system" and index == 0) or dig(message, "tool_calls"):
            return "chat"
        if name := _by_blocks(dig(message, "content")):
            return name
    return "anthropic" if str(body.get("model")).startswith("claude") else "chat"


def _by_blocks(blocks: Any) -> FormatName | None:
    for block in blocks if isinstance(blocks, list) else ():
        name = dig(block, "type")
        if name is None and isinstance(block, dict):
            return "converse"
        if name in ("tool_use", "tool_result", "image", "document"):
            return "anthropic"
        if name in ("image_url", "file", "input_audio"):
            return "chat"
    return None
