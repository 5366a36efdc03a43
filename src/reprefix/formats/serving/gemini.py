"""Gemini's requests. It takes each field's name in camelCase or snake_case."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Literal

from reprefix.chat.generation import (
    Generation,
    Image,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
    ToolResult,
)
from reprefix.chat.request import Document
from reprefix.chat.sampling import Sampling
from reprefix.formats.documents import encode, invalid
from reprefix.formats.parsers import camel
from reprefix.formats.registry import FORMATS
from reprefix.formats.serving.common import checked_choice, into_turns, read_sampling, read_tool
from reprefix.formats.serving.fields import Fields

_ROLES: dict[str, Role] = {"user": "user", "model": "assistant", "function": "user", "tool": "user"}
_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "MODE_UNSPECIFIED": "auto",
    "AUTO": "auto",
    "VALIDATED": "auto",
    "ANY": "required",
    "NONE": "none",
}
_SAMPLING = {
    "max_tokens": "maxOutputTokens",
    "n": "candidateCount",
    "stop": "stopSequences",
    **{name: camel(name) for name in ("top_p", "top_k", "min_p", "ignore_eos")},
    **{name: camel(name) for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")},
}
_SCHEMA_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def read(body: Document, url: str) -> Generation:
    fields, request = Fields(body, either_case=True), FORMATS["gemini"].parse(body, url)
    cached = fields.get("cachedContent", str)
    if cached and any(fields.any(name) for name in ("systemInstruction", "tools", "toolConfig")):
        raise fields.invalid("cachedContent", "can not be used with systemInstruction, tools or toolConfig")
    if not fields.any("contents"):
        raise fields.invalid("contents", "is required")
    config = fields.child("generationConfig")
    thinking = config.child("thinkingConfig")
    budget, level = thinking.get("thinkingBudget", int), thinking.get("thinkingLevel", str)
    thinking.get("includeThoughts", bool)
    if budget is not None and budget < 0:  # the model decides
        budget = None
    generation = replace(
        read_prompt(fields, request.model),
        schema=_response_schema(config),
        sampling=_sampling(config),
        thinking=None if budget is None else budget > 0,
        thinking_tokens=budget or None,
        effort=level and level.lower(),
        stream=request.stream,
        salt=fields.get("cacheSalt", str) or "",
        cached_content=cached,
    )
    for setting in fields.children("safetySettings"):
        setting.only("threshold", "OFF", "BLOCK_NONE", "HARM_BLOCK_THRESHOLD_UNSPECIFIED")
    config.only("responseModalities", [], ["TEXT"], ["text"])
    thinking.finish()
    config.finish()
    fields.finish("model", "labels", "serviceTier", "store")
    return generation


def read_count(body: Document, url: str) -> Generation:
    return read(Fields(body, either_case=True).get("generateContentRequest", dict) or body, url)


def read_prompt(fields: Fields, model: str) -> Generation:
    """The fields that a request and a named cache have in common."""
    parts = list(_parts(fields.child("systemInstruction"), "system"))
    for content in fields.children("contents"):
        role = _ROLES[content.word("role", _ROLES, "user")]
        if not content.any("parts"):
            raise content.invalid("parts", "must not be empty")
        parts += _parts(content, role)
    tools = tuple(_tools(fields))
    config = fields.child("toolConfig")
    calling = config.child("functionCallingConfig")
    config.finish("includeServerSideToolInvocations")
    mode = _MODES.get((calling.get("mode", str) or "AUTO").upper()) or _MODES[calling.word("mode", _MODES)]
    choice = ToolChoice(mode, calling.strings("allowedFunctionNames") or None)
    checked = checked_choice(choice, tools, calling.at)
    return Generation(model=model, turns=tuple(into_turns(_joined(parts))), tools=tools, tool_choice=checked)


def _joined(parts: list[tuple[Role, Part]]) -> Iterator[tuple[Role, Part]]:
    """A client that streamed a reply keeps each chunk as a content of its own."""
    for (role, kind), run in groupby(parts, lambda pair: (pair[0], type(pair[1]))):
        if role == "assistant" and issubclass(kind, Text | Reasoning):
            yield role, kind("".join(part.text for _, part in run if isinstance(part, Text | Reasoning)))
        else:
            yield from run


def _parts(content: Fields, role: Role) -> Iterator[tuple[Role, Part]]:
    return ((role, part) for fields in content.children("parts") if (part := _part(fields, role)))


def _part(part: Fields, role: Role) -> Part | None:
    text = part.get("text", str)
    if part.get("thought", bool) and text is not None:
        return Reasoning(text) if role == "assistant" else Text(text)
    if text is not None:
        return Text(text) if text else None
    if "functionCall" in part:
        if role != "assistant":
            raise part.invalid("functionCall", "belongs in a content of role model")
        call = part.child("functionCall")
        arguments = encode(call.get("args", dict) or {}).decode()
        return ToolCall(call.get("id", str) or "", call.need("name", str), arguments)
    if "functionResponse" in part:
        result = part.child("functionResponse")
        images = [_image(each) for each in result.children("parts")]
        content: tuple[Text | Image, ...] = (
            Text(encode(result.get("response", dict) or {}).decode()),
            *images,
        )
        return ToolResult(result.get("id", str) or "", content, result.need("name", str))
    if "inlineData" in part:
        return _image(part)
    part.finish("thoughtSignature")
    return None


def _image(part: Fields) -> Image:
    blob = part.child("inlineData")
    part.only("fileData")
    if not (kind := blob.need("mimeType", str)).startswith("image/"):
        raise blob.unsupported("mimeType", f"data of type {kind}")
    return Image(blob.binary("data"))


def _tools(fields: Fields) -> Iterator[Tool]:
    for tool in fields.children("tools"):
        for function in tool.children("functionDeclarations"):
            given = function.get("parametersJsonSchema", dict)
            yield read_tool(function, given or _json_schema(function.child("parameters")))
        tool.finish()


def _json_schema(schema: Fields) -> Document:
    """Gemini's own schemas are OpenAPI's, with types in capitals and counts as strings."""
    result = {camel(name): value for name, value in schema.raw.items() if value is not None}
    if kind := schema.get("type", str):
        result["type"] = kind.lower()
    for name in ("properties", "defs"):
        if name in schema:
            members = Fields(schema.any(name), schema.where(name))
            order = [key for key in schema.strings("propertyOrdering") if key in members]
            result[name] = {
                key: _json_schema(Fields(members.raw[key], members.where(key), either_case=True))
                for key in (*order, *members.raw)
            }
    for name in ("items", "additionalProperties"):
        if isinstance(schema.any(name), dict):
            result[name] = _json_schema(schema.child(name))
    if "anyOf" in schema:
        result["anyOf"] = [_json_schema(each) for each in schema.children("anyOf")]
    if ref := schema.get("ref", str):
        result["$ref"] = ref.replace("#/defs/", "#/$defs/")
    if "defs" in result:
        result["$defs"] = result.pop("defs")
    for name in _SCHEMA_COUNTS:
        if isinstance(number := result.get(name), str) and number.isdecimal() and len(number) < 20:
            result[name] = int(number)
    dropped = ("ref", "nullable", "propertyOrdering", "example", "format" if "enum" in result else "")
    result = {name: value for name, value in result.items() if name not in dropped}
    return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable", bool) else result


def _response_schema(config: Fields) -> Document | None:
    config.only("responseMimeType", "text/plain", "application/json")
    schema = config.get("responseJsonSchema", dict) or _json_schema(config.child("responseSchema"))
    if config.any("responseMimeType") == "application/json":
        return schema or {"type": ["object", "array"]}
    if schema:
        raise invalid(config.where("responseMimeType"), "must be application/json to go with a schema")
    return None


def _sampling(config: Fields) -> Sampling:
    alternatives = config.get("logprobs", int) or 0
    return read_sampling(
        config,
        _SAMPLING,
        stop=config.strings("stopSequences"),
        n=config.get("candidateCount", int),
        logprobs=alternatives if config.get("responseLogprobs", bool) else None,
    )
