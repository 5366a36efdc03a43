import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprefix.chat.generation import Reasoning, Text, ToolCall, ToolChoice, ToolResult
from reprefix.chat.reply import CallBegan, Delta, Scored
from reprefix.chat.sampling import Sampling
from reprefix.templates.reading import ReplyReader
from tests.templates.models import CITY, SMOL, TIME, VISION, WEATHER, asking, real, say

TOOLS = (WEATHER, TIME)
ARGUMENTS = json.dumps({"city": 'a "}" \\ {'})
TAGGED = f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
GENERIC = f"<tool_call>\nget_weather\n{ARGUMENTS}\n</tool_call>"
SECOND = '\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
CALLED = [("get_weather", ARGUMENTS)]
REPLIES = [
    ("generic", "It is <b>sunny</b> <tool\n", [("text", "It is <b>sunny</b> <tool\n")]),
    ("generic", GENERIC, CALLED),
    ("generic", f"Let me see.\n{GENERIC}", [("text", "Let me see."), *CALLED]),
    ("tagged", f"One moment.\n{TAGGED}{SECOND}", [("text", "One moment."), *CALLED, ("time", "{}")]),
    ("thinking", f"<think>\nI ask.\n</think>\n\n{TAGGED}", [("reasoning", "I ask."), *CALLED]),
    ("thinking", "<think>\n\n</think>\n\nHi", [("text", "Hi")]),
    ("thinking", "<this> is no thought", [("text", "<this> is no thought")]),
    ("always thinking", "Hm.\n\nYes.\n</think>\n\nHi", [("reasoning", "Hm.\n\nYes."), ("text", "Hi")]),
    ("bare", f'{{"name": "get_weather", "parameters": {ARGUMENTS}}}', CALLED),
    ("bare", 'Write {"name": "x"}', [("text", 'Write {"name": "x"}')]),
    ("bare", '{"n', [("text", '{"n')]),
    (
        "listed",
        f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {ARGUMENTS}}}, '
        '{"name": "time", "arguments": {}}]',
        [*CALLED, ("time", "{}")],
    ),
]


def read(outline, pieces):
    """The reply's blocks, each as its kind or its tool's name, and its text."""
    reader, blocks = ReplyReader(outline), []
    for event in [*(event for piece in pieces for event in reader.read(piece)), *reader.finish()]:
        if isinstance(event, CallBegan):
            blocks.append((event.name, ""))
        elif event.kind == "arguments" or (blocks and blocks[-1][0] == event.kind):
            blocks[-1] = (blocks[-1][0], blocks[-1][1] + event.text)
        else:
            blocks.append((event.kind, event.text))
    return blocks


@pytest.mark.parametrize(("name", "reply", "blocks"), REPLIES)
def test_a_reply_is_allowed_and_read_however_it_is_cut(family, name, reply, blocks):
    rendered = family(name).template.render(asking(tools=TOOLS))
    assert family(name).allows(rendered, reply)
    for size in (1, 2, 3, 7, len(reply)):
        assert read(rendered.outline, [reply[at : at + size] for at in range(0, len(reply), size)]) == blocks


@pytest.mark.parametrize(("name", "reply", "blocks"), [case for case in REPLIES if case[2][-1][0] != "text"])
def test_a_call_comes_back_in_history_as_the_model_wrote_it(family, name, reply, blocks):
    kinds = {"text": Text, "reasoning": Reasoning}
    parts = [kinds[kind](text) if kind in kinds else ToolCall("1", kind, text) for kind, text in blocks]
    first = asking(tools=TOOLS)
    turns = (*first.turns, say("assistant", *parts), say("tool", ToolResult("1", (Text("Sunny"),))))
    model = family(name)
    assert model.text(replace(first, turns=turns)).startswith(model.text(first) + reply + "<|im_end|>")


@pytest.mark.parametrize("name", ["tagged", "thinking"])
@pytest.mark.parametrize(
    ("choice", "reply"),
    [
        (ToolChoice(), TAGGED.replace("get_weather", "get_water")),
        (ToolChoice(), TAGGED.replace('"city"', '"town"')),
        (ToolChoice(), "<tool_call> is how I call"),
        (ToolChoice("none"), TAGGED),
        (ToolChoice("required"), "No call"),
        (ToolChoice("required", ("time",)), TAGGED),
        (ToolChoice(parallel=False), TAGGED + SECOND),
    ],
)
def test_the_grammar_forbids(family, name, choice, reply):
    rendered = family(name).template.render(asking(tools=TOOLS, tool_choice=choice))
    assert not family(name).allows(rendered, reply)


def test_a_marker_that_is_plain_text_binds_too(family):
    model = family("generic")
    assert not model.allows(model.template.render(asking(tools=TOOLS)), "Well <tool_call> is how I call")
    assert not model.allows(
        model.template.render(asking(tools=TOOLS, tool_choice=ToolChoice("none"))), GENERIC
    )


def test_an_answer_in_json_may_spell_a_call(family):
    rendered = family("generic").template.render(asking(tools=TOOLS, schema=CITY))
    answer = '{"city": "<tool_call>"}'
    assert [family("generic").allows(rendered, reply) for reply in (answer, GENERIC, "Hi")] == [
        True,
        True,
        False,
    ]
    assert read(rendered.outline, answer) == [("text", answer)]
    assert read(rendered.outline, GENERIC) == CALLED


def test_thinking_has_a_switch_and_a_budget(family):
    model = family("thinking")
    assert model.template.render(asking(thinking=False)).outline.thought is None
    matcher = model.matcher(model.template.render(asking(thinking=True, thinking_tokens=3)))
    [more], [closing] = model.template.encode(" and"), model.template.encode("</think>")
    matcher.consume_tokens(model.template.encode("<think>"))
    for _ in range(3):
        assert matcher.compute_logit_bias()[more]
        matcher.consume_token(more)
    assert np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist() == [closing]


def test_reasoning_tokens_are_counted_and_not_scored(family):
    reader = ReplyReader(family("thinking").template.render(asking()).outline)
    scores = (Scored(1, b"", 0.0),)
    events = [
        event for piece in ("<think>", "a", "b", "</think>", "c") for event in reader.read(piece, scores)
    ]
    assert reader.reasoning_tokens == 3
    assert [event.kind for event in events if isinstance(event, Delta) and event.scores] == ["text"]


def test_the_space_that_history_adds_is_left_out_of_a_reply():
    assert read(real(VISION).template.render(asking()).outline, [" A", " cat"]) == [("text", "A cat")]


def test_a_plain_request_needs_no_grammar():
    assert real(SMOL).template.render(asking()).grammar is None


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "\n", "{", "}", '"', "\\", "<", TAGGED]))
)
def test_any_text_can_be_read(family, pieces):
    outline = family("thinking").template.render(asking(tools=TOOLS)).outline
    assert read(outline, pieces) == read(outline, "".join(pieces))


ITEM = {
    "properties": {"n": {"type": "number"}, "s": {"type": "string"}},
    "required": ["n", "s"],
    "type": "object",
}


@pytest.mark.parametrize(
    "schema",
    [
        ITEM,
        {"type": "object"},
        {"type": "array"},
        {"type": "array", "items": {"$ref": "#/$defs/item"}, "$defs": {"item": ITEM}, "minItems": 2},
        {"type": "object", "additionalProperties": {"type": "integer", "exclusiveMinimum": 5}},
        {"anyOf": [{"type": "string", "minLength": 100}, {"type": "number", "minimum": 0, "maximum": 1}]},
    ],
)
def test_a_small_model_that_never_wants_to_stop_still_writes_valid_json(schema):
    model, dice = real(SMOL), random.Random(0)
    rendered = model.template.render(asking(schema=schema, sampling=Sampling(max_tokens=40)))
    matcher, tokens = model.matcher(rendered), []
    stubborn = model.template.encode("0,1a")
    while not matcher.is_stopped():
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        tokens.append(dice.choice([token for token in stubborn if token in allowed] or allowed))
        matcher.consume_token(tokens[-1])
        assert len(tokens) < 600
    jsonschema.validate(json.loads(model.template.decode(tokens).removesuffix("<|im_end|>")), schema)


def test_a_larger_model_is_held_to_nothing_but_the_schema(family):
    rendered = family("tagged").template.render(asking(schema=CITY, sampling=Sampling(max_tokens=40)))
    assert family("tagged").allows(rendered, json.dumps({"city": "long " * 300}))


def test_merged_schemas_keep_both_sides(family):
    rendered = family("tagged").template.render(asking(schema={"allOf": [CITY, ITEM]}))
    assert family("tagged").allows(rendered, '{"city": "a", "n": 1, "s": "b"}')


def test_only_a_strict_tool_fails_for_a_keyword_that_cannot_be_enforced(family):
    tool = replace(WEATHER, parameters={"properties": {"all": {"type": "array", "uniqueItems": True}}})
    model = family("tagged")
    model.matcher(model.template.render(asking(tools=(tool,))))
    with pytest.raises(AssertionError, match="uniqueItems"):
        model.matcher(model.template.render(asking(tools=(replace(tool, strict=True),))))


def test_narrowing_leaves_a_narrow_range_its_numbers():
    rendered = real(SMOL).template.render(
        asking(schema={"type": "number", "minimum": 0.1234567, "maximum": 0.1234569})
    )
    assert real(SMOL).allows(rendered, "0.1234568")
