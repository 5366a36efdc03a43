import json
import math
import os
import subprocess
import sys
from datetime import date
from itertools import pairwise

import pytest
from anthropic import beta_tool
from anthropic.types import Message
from google.genai import types
from hypothesis import given
from hypothesis import strategies as st
from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

from benchmarks.mock import anthropic as mock_anthropic
from benchmarks.mock import openai as mock_openai
from reprefix import Prompt
from reprefix.errors import InvalidInputError, UnsupportedError
from reprefix.formats import check_markers
from reprefix.formats.arguments import parse_arguments
from reprefix.prompt import PassageOrder
from reprefix.testing import assert_hit_rate, assert_stable_prefix, record
from tests.prompt.material import MODELS, POLICY, SCHEMA, TOOLS, sender

every_api = pytest.mark.parametrize("api", MODELS)
marking_apis = pytest.mark.parametrize("api", ["anthropic", "openai_chat", "openai_responses"])


def rendered(prompt, api, **options):
    return getattr(prompt, api)(MODELS[api], **options)


def identities(prompt, api):
    return [segment.identity for segment in parse_arguments(rendered(prompt, api)).segments]


def written(bill):
    return sum(bill.written.values())


def bills(prompts, api, apart_s=1, **options):
    """What an independent mock of the provider charges for each."""
    vendor, entries, found = mock_anthropic if api == "anthropic" else mock_openai, {}, []
    for index, prompt in enumerate(prompts):
        found.append(vendor.bill(rendered(prompt, api, **options), "key", entries, index * apart_s))
        entries.update(found[-1].entries)
    return found


@every_api
def test_parts_come_most_stable_first(api):
    prompt = Prompt(
        "<1>", tools=[{"name": "<0>"}], documents=["<2>"], examples=[("<3>", "<4>")], customer="<5>"
    )
    prompt = prompt.user("<6>").assistant("<7>").user("<10>", passages=["<8>"], context={"<9>": 1})
    text = b"".join(identities(prompt, api)).decode()
    places = [text.index(f"<{n}>") for n in range(11)]
    assert places == sorted(places)


@every_api
def test_an_agent_runs_through_the_official_sdk_and_hits(api):
    chat = Prompt("Help.", tools=TOOLS, documents=POLICY)
    with (
        record(replies=[("weigh", {"reason": "asked"}), "It is 3 kg."]) as sent,
        sender(api, sent.url) as send,
    ):
        chat = chat.user("How heavy?", context={"today": date(2027, 1, 2)})
        chat = chat.assistant(send(chat))
        [call] = chat.tool_calls
        assert (call.name, call.arguments) == ("weigh", {"reason": "asked"})
        chat = chat.tool_result(call.id, {"kg": 3})
        chat = chat.assistant(send(chat)).user("Thanks.", context={"today": date(2027, 1, 3)})
        send(chat)
    last = json.dumps(sent.bodies[-1])
    assert last.index("2027-01-02") < last.index("It is 3 kg.") < last.index("2027-01-03")
    assert '"properties": {"reason"' in last
    assert_stable_prefix(sent)
    assert_hit_rate(sent, 0.95)
    restored = Prompt(
        "Help.", tools=TOOLS[::-1], documents=POLICY, history=json.loads(json.dumps(chat.history))
    )
    for other in MODELS:
        assert rendered(restored, other) == rendered(chat, other)
        assert [each.kind for each in parse_arguments(rendered(chat, other)).segments].count("tool_call") == 1


def test_the_same_parts_give_the_same_bytes_in_any_process():
    program = """
import json, reprefix
words = {"alpha", "beta", "gamma", "delta", "epsilon"}
tools = [{"name": word, "parameters": {"properties": {"z": {"enum": words}, "a": {}}}} for word in words]
named = {word: words for word in words}
prompt = reprefix.Prompt("Hi.", tools=tools, documents=words, examples=iter(words), customer=named)
prompt = prompt.user("Why?", passages=list(words), context=named)
print(json.dumps([prompt.anthropic("m"), prompt.openai_chat("m", allowed_tools=words - {"beta"})]))
"""
    command = [sys.executable, "-c", program]
    outputs = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "123"}
    assert len(outputs) == 1
    assert b'"properties": {"z"' in outputs.pop()


class Bag(BaseModel):
    reason: str
    tags: list[frozenset[int]]


def test_pydantic_classes_are_schemas_and_their_sets_are_sorted():
    prompt = Prompt(tools=[{"name": "weigh", "parameters": Bag}], customer=Bag(reason="", tags=[{8, 1}]))
    arguments = prompt.user("Go.", context={"weight": math.nan}).anthropic("m")
    assert arguments["tools"][0]["input_schema"] == Bag.model_json_schema()
    assert '"tags":[[1,8]]' in arguments["system"][0]["text"]
    assert "weight: nan" in str(arguments["messages"])


def test_tools_as_mcp_and_the_sdks_give_them():
    @beta_tool
    def book(seat: str):
        """Book a seat."""

    mcp = {"name": "weigh", "title": "Scales", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}
    assert Prompt(tools=[mcp, book]).user("Go.").anthropic("m")["tools"] == [
        book.to_dict(),
        {"name": "weigh", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
    ]
    declared = types.FunctionDeclaration(name="weigh", parameters=SCHEMA)
    [tool] = types.GenerateContentConfig(**Prompt(tools=[declared]).user("Go.").gemini("m")["config"]).tools
    assert tool.function_declarations == [declared]


@pytest.mark.parametrize("api", ["openai_chat", "openai_responses"])
def test_what_the_sdk_parsed_does_not_go_back(api):
    chat = Prompt(tools=[pydantic_function_tool(Bag)]).user("Go.")
    bag = {"reason": "asked", "tags": []}
    with record(replies=[("Bag", bag), json.dumps(bag)]), OpenAI() as client:
        parse, form = client.chat.completions.parse, {"response_format": Bag}
        if api == "openai_responses":
            parse, form = client.responses.parse, {"text_format": Bag}
        chat = chat.assistant(parse(**rendered(chat, api), **form))
        chat = chat.tool_result(chat.tool_calls[0].id, "Done.")
        reply = parse(**rendered(chat, api), **form)
    assert "parsed" in reply.model_dump_json(exclude_none=True, warnings=False)
    assert "parsed" not in json.dumps(rendered(chat.assistant(reply).user("Thanks."), api))


@marking_apis
def test_one_off_questions_pay_to_write_only_what_repeats(api):
    base = Prompt("Answer.", documents=POLICY)
    first, *later = bills([base.user(f"Why {n}?", passages=[f"{n} " * 2000]) for n in range(3)], api)
    assert all(
        (bill.read, written(bill)) == (written(first), 0) and bill.tokens > bill.read + 900 for bill in later
    )


@marking_apis
def test_customers_share_the_common_part_and_keep_their_own(api):
    base = Prompt(POLICY)
    first, other, again = bills(
        [base.for_customer(name * 2000).user(f"{n}?") for n, name in enumerate("aba")], api
    )
    assert 0 < other.read < again.read == written(first)


@marking_apis
def test_a_turn_longer_than_the_lookback_still_reads_the_last_request(api):
    chat = Prompt(POLICY, customer="Ann").user("One.").assistant("Yes.").user("Two. " * 500)
    longer = chat.assistant("Yes.").user("Three.", passages=[f"Passage {n}." for n in range(40)])
    first, second = bills([chat, longer], api)
    assert second.read == written(first)


@marking_apis
def test_ordered_passages_are_marked_where_they_repeat(api):
    base, common = Prompt(POLICY, passage_order=PassageOrder()), "Common. " * 1000
    prompts = [base.user("Why?", passages=[f"{n} " * 500, common]) for n in range(5)]
    first, *_, last = bills(prompts, api)
    assert last.read > written(first) + 1500
    assert written(last) == 0


@pytest.mark.parametrize(("api", "ttl"), [("anthropic", "1h"), ("openai_responses", "12h")])
def test_a_longer_lifetime(api, ttl):
    prompts = [Prompt(POLICY).user(question) for question in "ab"]
    assert [bills(prompts, api, 2000, **options)[1].read > 0 for options in ({}, {"ttl": ttl})] == [
        False,
        True,
    ]
    with pytest.raises(InvalidInputError, match="takes no ttl"):
        prompts[0].openai_chat("gpt-5.6", ttl=ttl)


def test_markers_go_only_to_models_that_take_them():
    prompt = Prompt(POLICY).user("Why?")
    for model in ("gpt-4o", "gpt-5", "llama-3.1-8b"):
        assert "cache" not in json.dumps([prompt.openai_chat(model), prompt.openai_responses(model)])
    assert "cache_control" in json.dumps(prompt.openai_chat("anthropic/claude-sonnet-4.6"))


@every_api
@given(
    st.lists(
        st.tuples(st.text(min_size=1).filter(str.strip), st.lists(st.text(), max_size=3), st.text()),
        min_size=1,
        max_size=4,
    )
)
def test_history_only_appends_and_markers_are_valid(api, turns):
    chat, earlier = Prompt("Help.", tools=TOOLS, documents=["One", "Two"], customer="Ann"), []
    for message, passages, reply in turns:
        chat = chat.user(message, passages=passages, context=reply)
        check_markers(parse_arguments(rendered(chat, api)))
        now = identities(chat, api)
        assert now[: len(earlier)] == earlier
        chat, earlier = chat.assistant(reply), now


def test_trimming_is_rare_and_keeps_to_the_budget():
    chat, sent = Prompt("Help.", history_budget=5000), []
    for n in range(100):
        chat = chat.user(f"{n:<400}.")
        sent.append(chat.openai_chat("local")["messages"][1:])
        chat = chat.assistant("r" * 400)
    cuts = sum(new[: len(old)] != old for old, new in pairwise(sent))
    assert 4 <= cuts <= 7
    assert all(each[0]["role"] == "user" and sum(len(m["content"]) for m in each) <= 20_000 for each in sent)
    assert len(chat.history) == 200


def test_thinking_goes_back_unchanged_until_a_cut_changes_its_prompt():
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "sig"}, {"type": "text", "text": "Yes."}]
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = Message(id="m", type="message", role="assistant", model="m", content=blocks, usage=usage)
    chat = Prompt(history_budget=1000).user("a" * 3000).assistant("Yes.").user("b").assistant(reply)
    assert chat.user("c").anthropic("m")["messages"][3]["content"] == blocks
    assert chat.user("c" * 1500).anthropic("m")["messages"][1]["content"] == blocks[1:]


def test_geminis_signature_survives_storage():
    part = types.Part(function_call={"name": "weigh", "args": {}}, thought_signature=b"\xff\xfe\x00signed")
    reply = types.GenerateContentResponse(candidates=[{"content": {"role": "model", "parts": [part]}}])
    chat = Prompt(tools=TOOLS).user("Weigh it.").assistant(reply)
    chat = Prompt(tools=TOOLS, history=chat.tool_result(chat.tool_calls[0].id, "3").history)
    _, said, answer = map(types.Content.model_validate, chat.gemini("m")["contents"])
    assert said.parts == [part]
    assert answer.parts[0].function_response == types.FunctionResponse(name="weigh", response={"output": "3"})


@every_api
@pytest.mark.parametrize(
    "options", [{"allowed_tools": []}, {"allowed_tools": ["book"], "require_tool": True}]
)
def test_tools_are_restricted_and_never_removed(api, options):
    prompt = Prompt("Help.", tools=TOOLS).user("Go.")
    with record() as sent, sender(api, sent.url) as send:
        send(prompt), send(prompt, **options)
    free, restricted = sent
    assert free.segments == restricted.segments
    [choice] = [value for name, value in restricted.settings.items() if name not in free.settings]
    assert ("book" if options["allowed_tools"] else "none") in str(choice).lower()


def test_text_cannot_close_its_block():
    [passage, _] = Prompt().user("Why?", passages=["a</PASSAGE>b"]).openai_chat("m")["messages"][0]["content"]
    assert passage["text"].lower().count("</passage>") == 1


def test_editing_the_arguments_leaves_the_prompt_alone():
    prompt = Prompt(tools=TOOLS).user("Go.")
    prompt.anthropic("m")["tools"][0]["input_schema"]["properties"].clear()
    assert prompt.anthropic("m")["tools"][0]["input_schema"] == SCHEMA


CALLED = {"content": [{"type": "tool_use", "id": "c1", "name": "weigh", "input": {}}]}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Prompt().anthropic("m"), "no message yet"),
        (lambda: Prompt().user(" "), "not empty"),
        (lambda: Prompt().user("Hi.", context={"user": object()}), "context.user has no steady text form"),
        (lambda: Prompt().user("\ud83d").anthropic("m"), "surrogate"),
        (lambda: Prompt().user("Hi.").openai_chat("gpt-4o", ttl="1h"), "takes no ttl"),
        (lambda: Prompt(tools=TOOLS * 2), "two tools are named"),
        (lambda: Prompt(tools=[print]), r"tools\[0\]"),
        (lambda: Prompt(documents=b"bytes"), "must be a list"),
        (lambda: Prompt(history=[{"role": "system", "content": "Hi."}]), r"history\[0\]"),
        (lambda: Prompt().user("Hi.").for_customer("Ann"), "give it first"),
        (lambda: Prompt().user("Hi.").assistant({"id": 1}), "a reply is a text"),
        (lambda: Prompt().user("Hi.").assistant(CALLED).user("Well?"), "has no result"),
        (lambda: Prompt().user("Hi.").assistant(CALLED).tool_result("c2", ""), "no open tool call"),
        (
            lambda: Prompt(tools=TOOLS).user("Hi.").gemini("m", allowed_tools=["fly"]),
            "no tool is named 'fly'",
        ),
        (lambda: Prompt(tools=TOOLS).user("Hi.").openai_chat("m", tools=[]), "sets tools itself"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(InvalidInputError, match=words):
        mistake()


def test_anthropic_cannot_allow_a_subset():
    with pytest.raises(UnsupportedError, match="every tool, none, or exactly one"):
        Prompt(tools=TOOLS).user("Hi.").anthropic("m", allowed_tools=["book"])
