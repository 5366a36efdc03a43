import pytest

from reprefix.errors import InvalidInputError
from reprefix.formats import FORMATS, check_markers, mark
from reprefix.formats.segments import TTLS
from tests.formats.bodies import body, identities, parse, text, user

STYLES = {
    "anthropic": "cache_control",
    "chat": "prompt_cache_breakpoint",
    "responses": "prompt_cache_breakpoint",
    "converse": "cachePoint",
}
AUTOMATIC = {"type": "ephemeral"}


@pytest.mark.parametrize("name", STYLES)
def test_marking_changes_neither_the_prompt_nor_the_original(name):
    request, ttl_s = parse(name), min(TTLS[STYLES[name]].values())
    marked = parse(name, mark(request, {1: ttl_s, 2: ttl_s, 4: ttl_s}))
    check_markers(marked)
    assert [(marker.segment, marker.ttl_s, marker.style) for marker in marked.markers] == [
        (index, ttl_s, STYLES[name]) for index in (1, 2, 4)
    ]
    assert identities(marked) == identities(request)
    assert request.body == body(name)


def test_markers_are_spelled_as_each_api_spells_them():
    assert mark(parse("anthropic", system="s"), {1: 3600})["system"] == [text("s", "1h")]
    assert mark(parse("converse", system=[{"text": "s"}]), {1: 300})["system"] == [
        {"text": "s"},
        {"cachePoint": {"type": "default"}},
    ]
    long_by_default = parse("responses", input="q", prompt_cache_options={"ttl": "12h"})
    part = {"type": "input_text", "text": "q", "prompt_cache_breakpoint": {"mode": "explicit", "ttl": "30m"}}
    assert mark(long_by_default, {1: 1800})["input"] == user(part)
    claude = mark(parse("chat", messages=user(text("q"))), {1: 300}, "cache_control")
    assert claude["messages"] == user(text("q", cache_control=AUTOMATIC))


@pytest.mark.parametrize(
    ("request_", "index"),
    [
        (parse("anthropic", messages=user(text(" "))), 2),
        (parse("anthropic", messages=user({"type": "thinking", "thinking": "t"})), 2),
        (parse("chat"), 0),
        (parse("responses", instructions="be brief"), 1),
        (parse("responses", input=[{"role": "assistant", "content": "a"}]), 1),
        (parse("gemini"), 1),
    ],
)
def test_some_places_take_no_marker(request_, index):
    with pytest.raises(InvalidInputError, match="takes no cache marker"):
        mark(request_, {index: 300})


def test_the_top_level_marker_falls_on_the_last_block_that_takes_one():
    request = parse("anthropic", messages=user(text("q"), text("")), cache_control=AUTOMATIC)
    assert [(marker.segment, marker.automatic) for marker in request.markers] == [(2, True)]


def test_a_marker_inside_a_result_counts_and_comes_before_the_result_s_own():
    result = {"type": "tool_result", "content": [text("a", "1h"), text("b")], "cache_control": AUTOMATIC}
    request = parse("anthropic", messages=user(result))
    check_markers(request)
    assert [(marker.segment, marker.ttl_s) for marker in request.markers] == [(2, 3600), (2, 300)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": user(*[text("a", "5m")] * 5)}, "A maximum of 4 blocks .* Found 5"),
        ({"messages": user(*[text("a", "5m")] * 4, text("b")), "cache_control": AUTOMATIC}, "Found 5"),
        (
            {"messages": user(text("a", "5m"), text("b", "1h"))},
            "messages.0.content.1.cache_control.ttl: a ttl='1h' cache_control block must not come after",
        ),
        ({"messages": user(text("a", "1h")), "cache_control": AUTOMATIC}, "must equal the ttl"),
        ({"messages": user(text("a", "2h"))}, "Input should be '5m' or '1h'"),
        ({"messages": user(text("a", cache_control={"type": "forever"}))}, "Input should be 'ephemeral'"),
        ({"messages": user(text("", "5m"))}, "empty text"),
        ({"messages": user({"type": "thinking", "cache_control": AUTOMATIC})}, "not permitted"),
        ({"tools": [{"name": "t", "defer_loading": True, "cache_control": AUTOMATIC}]}, "Tool 't' cannot"),
    ],
)
def test_the_provider_s_refusals_are_ours(fields, message):
    with pytest.raises(InvalidInputError, match=message):
        check_markers(parse("anthropic", **fields))


def test_openai_takes_any_number_of_breakpoints_in_any_order():
    parts = [
        {"type": "input_text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit", "ttl": ttl}}
        for ttl in ("30m", "12h") * 3
    ]
    request = parse("responses", input=user(*parts))
    check_markers(request)
    assert [marker.ttl_s for marker in request.markers] == [1800, 43200] * 3


def test_a_responses_message_of_role_tool_is_marked_as_any_message():
    request = FORMATS["responses"].parse({"input": [{"role": "tool", "content": "Rain"}]})
    assert mark(request, {0: 1800})["input"][0]["content"][0]["prompt_cache_breakpoint"]
