import pytest

from reprefix.errors import InvalidInputError
from reprefix.formats import FORMATS, decode, detect, get
from tests.formats.bodies import QUESTION, SYSTEM, URLS, body, identities, parse, text, user

CONVERSATIONS = ["anthropic", "chat", "responses", "gemini", "converse"]


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_every_format_gives_the_same_outline(name):
    request = parse(name)
    assert [(segment.section, segment.kind) for segment in request.segments] == [
        ("tools", "tool"),
        ("system", "text"),
        ("messages", "text"),
        ("messages", "tool_call"),
        ("messages", "tool_result"),
    ]
    assert [segment.text for segment in request.segments[1:3]] == [SYSTEM, QUESTION]
    assert [segment.role for segment in request.segments[2:4]] == ["user", "assistant"]
    assert all(get(request.body, segment.location) == segment.value for segment in request.segments)
    assert (request.model, request.body) == ("m", body(name))
    assert not request.settings.keys() & {"tools", "system", "messages", "input", "contents"}


def test_paths_lead_into_the_original():
    paths = [segment.path for segment in parse("chat").segments]
    assert paths[0] == "tools[0]"
    assert paths[-2:] == ["messages[2].tool_calls[0]", "messages[3].content"]
    assert [segment.message for segment in parse("anthropic").segments] == [None, None, 0, 1, 2]


def test_a_string_is_one_text_block_at_any_depth():
    blocks = body("anthropic", system=[{"text": SYSTEM, "type": "text", "citations": None}])
    blocks["messages"][2]["content"][0]["content"] = [text("{}", "5m")]
    assert identities(parse("anthropic", blocks)) == identities(parse("anthropic"))


def test_key_order_role_and_message_bounds_are_part_of_the_identity():
    def of(name, **fields):
        return identities(parse(name, **fields))

    assert of("anthropic", tools=[{"a": 1, "b": 2}]) != of("anthropic", tools=[{"b": 2, "a": 1}])
    assert of("chat", messages=user(text("a"))) != of(
        "chat", messages=[{"role": "assistant", "content": "a"}]
    )
    together, apart = user(text("a"), text("b")), user(text("a")) + user(text("b"))
    assert of("chat", messages=together) != of("chat", messages=apart)
    assert of("anthropic", messages=together) == of("anthropic", messages=apart)  # Anthropic joins them


def test_what_the_provider_leaves_out_of_the_prefix_is_no_segment():
    given = body("anthropic", system=[text("x-anthropic-billing-header: cch=1f3;"), text(SYSTEM)])
    given["tools"].append({"name": "later", "input_schema": {}, "defer_loading": True})
    request = parse("anthropic", given)
    assert identities(request) == identities(parse("anthropic"))
    assert request.segments[1].path == "system[1]"


def test_bookkeeping_on_a_responses_item_does_not_change_it():
    given = body("responses")
    given["input"][2] |= {"id": "fc_1", "status": "completed"}
    assert identities(parse("responses", given)) == identities(parse("responses"))


def test_an_unknown_block_is_opaque_and_takes_no_marker():
    segment = parse("anthropic", messages=user({"type": "hologram", "depth": 3})).segments[-1]
    assert (segment.kind, segment.markable, segment.text) == ("opaque", False, None)


def test_gemini_takes_snake_case():
    given = body("gemini", cached_content="cachedContents/1")
    given["system_instruction"] = given.pop("systemInstruction")
    given["tools"] = {"function_declarations": given["tools"][0]["functionDeclarations"]}
    request = parse("gemini", given)
    assert identities(request) == identities(parse("gemini"))
    assert request.settings["cachedContent"] == "cachedContents/1"


@pytest.mark.parametrize("name", URLS)
def test_a_format_is_known_by_its_url_or_its_shape(name):
    assert detect(f"https://host{URLS[name]}?key=1") is detect("", body(name)) is FORMATS[name]


@pytest.mark.parametrize(
    ("url", "name", "model", "stream"),
    [
        (
            "/model/us.anthropic.claude-v1%3A0/invoke-with-response-stream",
            "anthropic",
            "us.anthropic.claude-v1:0",
            True,
        ),
        ("/v1/projects/p/publishers/anthropic/models/claude@1:rawPredict", "anthropic", "claude@1", False),
        ("/model/amazon.nova/invoke", "converse", "amazon.nova", False),
        ("/v1beta/models/gemini-3:streamGenerateContent?alt=sse", "gemini", "gemini-3", True),
        ("/openai/deployments/mine/chat/completions?api-version=1", "chat", "mine", False),
    ],
)
def test_a_url_names_the_model_and_the_stream(url, name, model, stream):
    given = body(name, model=None)
    request = detect(url, given).parse(given, url)
    assert (request.format, request.model, request.stream) == (name, model, stream)


@pytest.mark.parametrize("url", ["/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/models"])
def test_a_path_that_computes_nothing_has_no_format(url):
    assert detect(url, body("anthropic")) is None


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"messages": user("hi")}, "messages[0].content[0]"),
        ({"tools": [3]}, "tools[0]"),
    ],
)
def test_a_wrong_shape_is_named(fields, path):
    with pytest.raises(InvalidInputError) as caught:
        parse("anthropic", **fields)
    assert caught.value.path == path


@pytest.mark.parametrize(
    "raw",
    [b"[]", b'{"a":', b'{"a":"\\ud83d"}', b'{"a":"\xff"}', b'{"a":1e999}', b'{"a":' + b"[" * 100_000],
    ids=["list", "cut", "lone surrogate", "not utf-8", "huge number", "deep"],
)
def test_bad_json_is_our_error(raw):
    with pytest.raises(InvalidInputError):
        decode(raw)


@pytest.mark.parametrize("block", [text("\ud83d"), {"type": "image", "source": object()}])
def test_a_body_that_json_cannot_hold_is_our_error(block):
    with pytest.raises(InvalidInputError, match="not plain JSON"):
        parse("anthropic", messages=user(block))


def test_a_model_in_a_url_may_have_an_owner():
    request = FORMATS["gemini"].parse({"contents": []}, "/v1beta/models/owner/name:generateContent?key=a")
    assert request.model == "owner/name"
