"""What OpenAI's three APIs share."""

from collections.abc import Iterator
from typing import Any, Literal, TypedDict

from reprefix.chat.generation import Image, Text, Tool, ToolChoice
from reprefix.chat.reply import Scored
from reprefix.chat.request import Document
from reprefix.formats.segments import TTLS
from reprefix.formats.serving.common import ANY_OBJECT, Marks, checked_choice, read_tool
from reprefix.formats.serving.fields import Fields
from reprefix.formats.serving.replies import logprob, token_text

HARMLESS = ("user", "safety_identifier", "metadata", "service_tier", "cache_control", "stream_options")

_MODES: tuple[Literal["auto", "none", "required"], ...] = ("auto", "none", "required")
_RETENTIONS = {"in_memory": None, "in-memory": None, "24h": 86400}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class CacheOptions(TypedDict):
    salt: str
    cache_key: str
    ttl_s: int | None


def read_cache_options(fields: Fields, ttls: tuple[str, ...], *others: str) -> CacheOptions:
    """Implicit mode keeps the whole prompt. A request that states no option gets a lease on nothing."""
    options = fields.child("prompt_cache_options")
    implicit = options.word("mode", ("implicit", "explicit"), "implicit") == "implicit"
    ttl_s = TTLS["prompt_cache_breakpoint"][options.word("ttl", ttls, "30m")]
    retention = _RETENTIONS[fields.word("prompt_cache_retention", _RETENTIONS, "in_memory")]
    options.finish(*others)
    return {
        "salt": fields.get("cache_salt", str) or "",
        "cache_key": fields.get("prompt_cache_key", str) or "",
        "ttl_s": retention or (ttl_s if implicit and options.raw else None),
    }


def read_content(fields: Fields, name: str, marks: Marks) -> Iterator[Text | Image]:
    if isinstance(text := fields.any(name), str):
        yield Text(text, marks.get(fields.where(name)))
        return
    for part in fields.children(name):
        kind, ttl_s = part.need("type", str), marks.get(part.at)
        if kind in ("text", "input_text", "output_text", "refusal"):
            yield Text(part.need("refusal" if kind == "refusal" else "text", str), ttl_s)
        elif kind in ("image_url", "input_image"):
            part.only("file_id")
            nested = isinstance(part.any("image_url"), dict)
            yield Image(
                _image(part.child("image_url"), "url") if nested else _image(part, "image_url"), ttl_s
            )
        else:
            raise part.unsupported("type", f"a part of type {kind}")


def _image(fields: Fields, name: str) -> bytes:
    header, _, data = fields.need(name, str).partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise fields.unsupported(name, "fetching an image (send it as a base64 data: URL)")
    return fields.binary(name, data)


def _function(fields: Fields) -> Fields:
    """Chat nests a function's fields, and Responses does not."""
    if (kind := fields.need("type", str)) != "function":
        raise fields.unsupported("type", f"a tool of type {kind}")
    return fields.child("function") if "function" in fields else fields


def read_tools(fields: Fields, marks: Marks) -> tuple[tuple[Tool, ...], ToolChoice]:
    functions = [(_function(tool), marks.get(tool.at)) for tool in fields.children("tools")]
    tools = tuple(read_tool(each, each.get("parameters", dict), ttl_s) for each, ttl_s in functions)
    parallel = fields.get("parallel_tool_calls", bool) is not False
    if not isinstance(fields.any("tool_choice"), dict):
        choice = ToolChoice(fields.word("tool_choice", _MODES, "auto"), None, parallel)
    elif (chosen := fields.child("tool_choice")).any("type") == "allowed_tools":
        allowed = chosen.child("allowed_tools") if "allowed_tools" in chosen else chosen
        names = tuple(_function(tool).need("name", str) for tool in allowed.children("tools"))
        choice = ToolChoice(allowed.word("mode", _MODES), names, parallel)
    else:
        choice = ToolChoice("required", (_function(chosen).need("name", str),), False)
    return tools, checked_choice(choice, tools, ("tool_choice",))


def read_schema(form: Fields) -> Document | None:
    kind = form.word("type", ("text", "json_object", "json_schema"), "text")
    if kind != "json_schema":
        return None if kind == "text" else ANY_OBJECT
    return (form.child("json_schema") if "json_schema" in form else form).need("schema", dict)


def thinks(effort: str | None) -> bool | None:
    """Any effort but none is a hint, which a model that cannot reason is free to pass over."""
    return False if effort == "none" else None


def spell_score(score: Scored, alternatives: bool = True) -> Document:
    spelled: dict[str, Any] = {
        "token": token_text(score),
        "logprob": logprob(score),
        "bytes": list(score.piece),
    }
    if alternatives:
        spelled["top_logprobs"] = [spell_score(other, alternatives=False) for other in score.alternatives]
    return spelled


def error(status: int, message: str, path: str | None = None, code: str | None = None) -> Document:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {"message": message, "type": kind, "param": path, "code": code or _ERROR_CODES.get(status)}
    }
