"""The strict reading that a server does."""

import base64

import pytest

from reprefix.chat.generation import Image, Reasoning, Text, Tool, ToolCall, ToolChoice, Turn
from reprefix.errors import InvalidInputError, UnsupportedError
from reprefix.formats.serving import APIS, caches
from tests.formats.bodies import ARGUMENTS, FUNCTION, QUESTION, SCHEMA, SYSTEM, URLS, body, text, user

CONVERSATIONS = ["anthropic", "chat", "responses", "gemini"]
PICTURE = b"\xfb\xff\xfe picture"
BASE64 = base64.b64encode(PICTURE).decode()
NAMED = {"type": "function", "function": {"name": "weather"}}
FORCED = ToolChoice("required", ("weather",), parallel=False)


def read(name, **fields):
    return APIS[name].read(body(name, **fields), URLS[name])


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_every_api_gives_the_same_generation(name):
    generation = read(name)
    assert generation.turns[:3] == (
        Turn("system", (Text(SYSTEM),)),
        Turn("user", (Text(QUESTION),)),
        Turn("assistant", (ToolCall("c1", "weather", ARGUMENTS),)),
    )
    [last] = generation.turns[3:]
    assert (last.role, last.parts[0].id, last.parts[0].content) == ("tool", "c1", (Text("{}"),))
    assert generation.tools == (Tool("weather", FUNCTION["description"], SCHEMA),)
    assert (generation.model, generation.sampling.max_tokens) == ("m", 50)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("anthropic", {"messages": user({"type": "image", "source": {"type": "base64", "data": BASE64}})}),
        (
            "chat",
            {
                "messages": user(
                    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}
                )
            },
        ),
        (
            "responses",
            {"input": user({"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"})},
        ),
        (
            "gemini",
            {
                "contents": {
                    "parts": {"inline_data": {"mime_type": "image/png", "data": BASE64.replace("+", "-")}}
                }
            },
        ),
    ],
)
def test_images_are_decoded(name, fields):
    assert read(name, **fields).turns[-1].parts == (Image(PICTURE),)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        (
            "anthropic",
            {"tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}},
            FORCED,
        ),
        ("anthropic", {"tool_choice": {"type": "any"}}, ToolChoice("required")),
        ("chat", {"tool_choice": NAMED}, FORCED),
        ("chat", {"tool_choice": "none", "parallel_tool_calls": False}, ToolChoice("none", parallel=False)),
        (
            "chat",
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}},
            ToolChoice("auto", ("weather",)),
        ),
        ("responses", {"tool_choice": {"type": "function", "name": "weather"}}, FORCED),
        (
            "gemini",
            {"toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["weather"]}}},
            ToolChoice("required", ("weather",)),
        ),
    ],
)
def test_tool_choice(name, fields, expected):
    assert read(name, **fields).tool_choice == expected


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("anthropic", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
        ),
        ("responses", {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}}),
        (
            "gemini",
            {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}},
        ),
    ],
)
def test_a_response_schema(name, fields):
    assert read(name, **fields).schema == SCHEMA


def test_gemini_s_own_schemas_become_json_schemas():
    own = {
        "type": "OBJECT",
        "properties": {
            "max_items": {"type": "ARRAY", "items": {"type": "INTEGER"}, "max_items": "2"},
            "note": {"type": "STRING", "nullable": True},
        },
        "property_ordering": ["note", "max_items"],
    }
    config = {"response_mime_type": "application/json", "response_schema": own}
    assert list(read("gemini", generationConfig=config).schema["properties"].items()) == [
        ("note", {"anyOf": [{"type": "string"}, {"type": "null"}]}),
        ("max_items", {"type": "array", "items": {"type": "integer"}, "maxItems": 2}),
    ]


def test_markers_fall_on_their_parts():
    given = body("anthropic", system=[text("x-anthropic-billing-header: 1"), text("a", "1h"), text("b")])
    given["tools"][0]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
    generation = APIS["anthropic"].read(given | {"cache_control": {"type": "ephemeral"}})
    assert generation.tools[0].ttl_s == 3600
    assert generation.turns[0].parts == (Text("a", 3600), Text("b"))
    assert [turn.parts[0].ttl_s for turn in generation.turns[1:]] == [None, None, 300]


def test_openai_writes_at_its_latest_four_breakpoints():
    parts = [text("a", prompt_cache_breakpoint={"mode": "explicit"})] * 5
    assert [part.ttl_s for part in read("chat", messages=user(*parts)).turns[0].parts] == [None, *[1800] * 4]


@pytest.mark.parametrize(
    ("fields", "ttl_s", "max_tokens"),
    [
        ({}, None, 50),
        ({"prompt_cache_retention": "24h"}, 86400, 50),
        ({"prompt_cache_options": {"ttl": "12h"}}, 43200, 50),
        ({"prompt_cache_options": {"mode": "explicit"}}, None, 50),
        ({"prompt_cache_options": {"prewarm": True}}, 1800, 0),
    ],
)
def test_openai_s_cache_options(fields, ttl_s, max_tokens):
    generation = read("responses", prompt_cache_key="k", cache_salt="s", **fields)
    assert (generation.ttl_s, generation.sampling.max_tokens) == (ttl_s, max_tokens)
    assert (generation.cache_key, generation.salt) == ("k", "s")


def test_what_the_model_said_in_one_go_is_one_turn():
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Well"}]},
    ]
    chunks = [{"text": "h", "thought": True}, {"text": "m", "thought": True}, {"text": "We"}, {"text": "ll"}]
    expected = Turn("assistant", (Reasoning("hm"), Text("Well")))
    assert read("responses", input=items).turns == (expected,)
    assert read("gemini", contents=[{"role": "model", "parts": [each]} for each in chunks]).turns[1:] == (
        expected,
    )


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("anthropic", {}, (False, None)),
        ("anthropic", {"thinking": {"type": "adaptive"}}, (None, None)),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 9}}, (True, 9)),
        ("chat", {"reasoning_effort": "none"}, (False, None)),
        ("chat", {"chat_template_kwargs": {"enable_thinking": True}}, (True, None)),
        ("gemini", {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}, (False, None)),
        ("gemini", {"generationConfig": {"thinkingConfig": {"thinkingBudget": -1}}}, (None, None)),
    ],
)
def test_thinking(name, fields, expected):
    generation = read(name, **fields)
    assert (generation.thinking, generation.thinking_tokens) == expected


def test_sampling_takes_the_extras_of_self_hosted_servers():
    given = {"top_k": 4, "min_p": 0.1, "repetition_penalty": 1.1, "ignore_eos": True, "n": 2, "seed": 3}
    sampling = read("chat", **given, stop="x", logit_bias={"7": -100}, logprobs=True, top_logprobs=2).sampling
    assert {name: getattr(sampling, name) for name in given} == given
    assert (sampling.stop, sampling.logit_bias, sampling.logprobs) == (("x",), {7: -100}, 2)


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ("a",)), (["a", "b"], ("a", "b")), ([1, 2], ((1, 2),)), ([[1], [2]], ((1,), (2,)))],
)
def test_a_completion_takes_texts_or_token_ids(prompt, prompts):
    assert read("completions", prompt=prompt).prompts == prompts


@pytest.mark.parametrize(
    ("name", "fields", "path"),
    [
        ("anthropic", {"max_tokens": None}, "max_tokens"),
        ("anthropic", {"max_tokens": 0, "stream": True}, "max_tokens"),
        ("anthropic", {"messages": []}, "messages"),
        ("anthropic", {"messages": user({"type": "tool_use"})}, "messages[0].content[0].type"),
        ("anthropic", {"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ("chat", {"temperature": "hot"}, "temperature"),
        ("chat", {"max_completion_tokens": -1}, "max_completion_tokens"),
        ("chat", {"seed": 10**400}, "seed"),
        ("chat", {"n": True}, "n"),
        ("chat", {"tools": None, "tool_choice": "required"}, "tool_choice"),
        ("chat", {"prompt_cache_options": {"ttl": "12h"}}, "prompt_cache_options.ttl"),
        ("completions", {"prompt": ["a", 1]}, "prompt"),
        ("responses", {"input": None}, "input"),
        ("gemini", {"generationConfig": {"top_p": 7}}, "generationConfig.top_p"),
        ("gemini", {"cachedContent": "cachedContents/1"}, "cachedContent"),
    ],
)
def test_a_malformed_field_is_named(name, fields, path):
    with pytest.raises(InvalidInputError) as caught:
        read(name, **fields)
    assert (type(caught.value), caught.value.path) == (InvalidInputError, path)
    assert str(caught.value).startswith(path)


@pytest.mark.parametrize(
    ("name", "fields", "path"),
    [
        ("anthropic", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ("anthropic", {"mcp_servers": [{}]}, "mcp_servers"),
        ("chat", {"modalities": ["audio"]}, "modalities"),
        (
            "chat",
            {"messages": user({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}})},
            "messages[0].content[0].image_url.url",
        ),
        ("completions", {"suffix": "end"}, "suffix"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        ("gemini", {"tools": [{"googleSearch": {}}]}, "tools[0].googleSearch"),
        ("gemini", {"generationConfig": {"speechConfig": {}}}, "generationConfig.speechConfig"),
    ],
)
def test_a_feature_that_we_cannot_honour_is_refused_by_name(name, fields, path):
    with pytest.raises(UnsupportedError) as caught:
        read(name, **fields)
    assert caught.value.path == path


def test_a_count_needs_no_limit_and_may_be_wrapped():
    assert APIS["anthropic"].read_count(body("anthropic", max_tokens=None)).turns == read("anthropic").turns
    wrapped = {"generateContentRequest": body("gemini")}
    assert APIS["gemini"].read_count(wrapped, "/v1beta/models/m:countTokens") == read("gemini")


@pytest.mark.parametrize(
    ("fields", "expires"),
    [({}, 3610), ({"ttl": "1.5s"}, 11.5), ({"expire_time": "1970-01-01T01:01:00+01:00"}, 60)],
)
def test_a_named_cache_s_expiry(fields, expires):
    cache = caches.read_cache(
        {"model": "models/m", "contents": [{"parts": [{"text": "a"}]}], **fields}, now=10
    )
    assert (cache.expires, cache.generation.model) == (expires, "m")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"ttl": "5m"},
        {"ttl": "0s"},
        {"ttl": "999999999999s"},
        {"expireTime": "2030-01-01T00:00:00"},
        {"ttl": "1s", "expireTime": "2030-01-01T00:00:00Z"},
        {"ttl": "1s", "contents": []},
    ],
)
def test_an_update_takes_one_valid_expiry_and_nothing_else(fields):
    with pytest.raises(InvalidInputError):
        caches.read_expiry(fields, now=10)
