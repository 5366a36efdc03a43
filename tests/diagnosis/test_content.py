"""Each kind of change in content, in every format and under every provider's rules."""

import json

import pytest

from reprefix.diagnosis import diagnose
from tests.diagnosis.prompts import APIS, Prompt, prose, request, tool

BASE = Prompt()
POLICY = BASE.system[0]
PASSAGES = [prose(f"passage {n}", 1500) for n in range(12)]
DOCUMENT = prose("document", 14_000)
AGENT = BASE.then(
    ("call", {"origin": "JFK", "date": "05-20"}),
    ("result", prose("flights", 2500)),
    ("assistant", prose("offer", 900)),
    ("user", prose("choice", 900)),
).next_turn(900)
LONG = BASE.next_turn(900).next_turn(900).next_turn(900).next_turn(900)


def separate(*systems):
    """A new conversation under each system prompt."""
    return [BASE.asking(n).but(system=(s,) if isinstance(s, str) else s) for n, s in enumerate(systems)]


def growing(*changes):
    """One conversation, with a change at each turn."""
    prompts = [BASE]
    for _ in changes[1:]:
        prompts.append(prompts[-1].next_turn())
    return [prompt.but(**change) for prompt, change in zip(prompts, changes, strict=True)]


def systems(*texts):
    return growing(*({"system": (text,)} for text in texts))


def edited(prompt, index, content):
    turns = list(prompt.turns)
    turns[index] = (turns[index][0], content)
    return prompt.but(turns=tuple(turns))


def inside(text):
    return POLICY.replace("\n", f"\n{text}\n", 1)


def reversed_keys(value):
    return {key: reversed_keys(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


def described(text):
    return (BASE.tools[0] | {"description": BASE.tools[0]["description"] + text}, *BASE.tools[1:])


CASES = {
    "volatile_text": {
        "clock": systems(f"Now: 09:00:01\n{POLICY}", f"Now: 09:00:11\n{POLICY}"),
        "date after a steady day": systems(
            *(inside(f"Today is {day}.") for day in ["2026-05-01"] * 2 + ["2026-05-02"])
        ),
        "date in words": systems(*(f"Today is March {day}, 2026. {POLICY}" for day in (3, 3, 4))),
        "uuid": separate(*(f"Request 5f0c{n}a7e-93b{n}-4c2d-8e1f-0a9b8c7d6e5{n}\n{POLICY}" for n in (1, 2))),
        "counter": systems(*(f"turn {n}\n{POLICY}" for n in range(3))),
        "name": separate(f"You help Ada Byron.\n{POLICY}", f"You help Bo.\n{POLICY}"),
        "own block": separate(("It is 9:41.", POLICY), ("It is 9:42.", POLICY)),
        "both ends": separate(*(f"At 9:4{n}. {POLICY} Trace {n}2345678." for n in (1, 2))),
        "passages first": separate(*(f"Context:\n{passage}\n{POLICY}" for passage in PASSAGES[:2])),
        "passage blocks first": separate(*((passage, POLICY) for passage in PASSAGES[:3])),
        "question before the document": [
            BASE.but(turns=(("user", (prose(n, 150), DOCUMENT)),), system=(), tools=()) for n in range(2)
        ],
    },
    "whitespace": {
        "crlf": systems(POLICY, POLICY.replace("\n", "\r\n")),
        "leading newline": separate(POLICY, "\n" + POLICY),
        "indent": separate(POLICY, POLICY.replace("\n", "\n    ")),
        "json separators": [
            edited(AGENT, 2, json.dumps({"a": PASSAGES[0], "b": 1})),
            edited(AGENT, 2, json.dumps({"a": PASSAGES[0], "b": 1}, indent=2)).next_turn(),
        ],
    },
    "key_order": {
        "every schema": [
            BASE,
            BASE.asking(1).but(tools=tuple(t | {"schema": reversed_keys(t["schema"])} for t in BASE.tools)),
        ],
        "arguments": [AGENT, edited(AGENT, 1, {"date": "05-20", "origin": "JFK"}).next_turn()],
        "json in the prompt": systems(
            *(f"Profile: {json.dumps(p)}\n{POLICY}" for p in ({"a": 1, "b": 2}, {"b": 2, "a": 1}))
        ),
    },
    "tools_reordered": {
        "same conversation": growing({}, {"tools": BASE.tools[::-1]}),
        "last two": [BASE, BASE.asking(1).but(tools=(*BASE.tools[:2], *BASE.tools[:1:-1]))],
    },
    "tools_changed": {
        "added": growing({}, {"tools": (*BASE.tools, tool("refund"))}),
        "added first": [BASE, BASE.asking(1).but(tools=(tool("refund"), *BASE.tools))],
        "dropped": [BASE, BASE.asking(1).but(tools=BASE.tools[:-1])],
        "all dropped": growing({}, {"tools": ()}),
        "edited": growing({}, {"tools": described(" Be brief.")}),
    },
    "content_reordered": {
        "in one text": separate(*("\n".join([*order, POLICY]) for order in (PASSAGES[:4], PASSAGES[3::-1]))),
        "numbered": separate(
            *(
                "\n".join([*(f"[{n}] {p}" for n, p in enumerate(order)), POLICY])
                for order in (PASSAGES[:3], PASSAGES[2::-1])
            )
        ),
        "blocks": separate((*PASSAGES[:3], POLICY), (*PASSAGES[2::-1], POLICY)),
        "in the question": [
            BASE.but(turns=(("user", (*order, prose(n, 100))),))
            for n, order in enumerate((PASSAGES[:6], PASSAGES[5::-1]))
        ],
    },
    "content_changed": {
        "a rule added": systems(
            POLICY, POLICY, inside("Never offer a refund for a delay that is under two hours.")
        ),
        "a number": systems(*(inside(f"Refund within {days} days.") for days in (30, 30, 60))),
        "a paragraph": systems(inside(PASSAGES[0]), inside(PASSAGES[1])),
        "one of three variants": separate(*(inside(PASSAGES[n]) for n in (0, 0, 1, 1, 2))),
    },
    "history_rewritten": {
        "window": [LONG, LONG.but(turns=LONG.turns[2:]).next_turn()],
        "middle dropped": [LONG, LONG.but(turns=LONG.turns[:1] + LONG.turns[3:]).next_turn()],
        "result cleared": [AGENT, edited(AGENT, 2, "[cleared]").next_turn()],
        "summarized": [LONG, LONG.but(turns=(("user", prose("summary", 500)), *LONG.turns[-4:])).next_turn()],
    },
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("cause", "name"), [(cause, name) for cause in CASES for name in CASES[cause]])
def test_cause(api, cause, name):
    *_, last = diagnose(request(api, prompt) for prompt in CASES[cause][name])
    assert last.miss and last.miss.cause == cause
    assert 0 < last.miss.lost_tokens <= last.prompt_tokens - last.predicted.read


HEALTHY = {
    "a conversation": growing({}, {}, {}, {}),
    "questions on one prompt": [BASE.asking(n) for n in range(4)],
    "an agent": [AGENT.but(turns=AGENT.turns[:end]) for end in (1, 3, 5, 7)],
    "a retry": [AGENT, AGENT],
    "another answer to one question": [
        BASE,
        BASE.next_turn(),
        BASE.then(("assistant", prose(1, 900)), ("user", "Yes")),
    ],
    "retrieval behind the prompt": [
        BASE.but(turns=(("user", (*PASSAGES[n : n + 3], "Why?")),)) for n in (0, 3, 6, 9)
    ],
    "unrelated applications": [BASE, Prompt((DOCUMENT,), (tool("other"),)).asking(1), BASE.asking(2)],
    "a sub-agent with some of the tools": [BASE, Prompt((DOCUMENT,), BASE.tools[:3]).asking(1)],
    "interleaved conversations": [BASE, BASE.asking(1), BASE.next_turn(), BASE.asking(1).next_turn()],
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(api, name):
    assert [
        each.miss for each in diagnose(request(api, prompt) for prompt in HEALTHY[name]) if each.miss
    ] == []


@pytest.mark.parametrize(
    ("api", "path"),
    [
        ("anthropic", "system[0].text"),
        ("bedrock", "system[0].text"),
        ("gpt-4o", "messages[0].content"),
        ("gpt-5.6", "input[0].content[0].text"),
        ("gemini", "systemInstruction.parts[0].text"),
    ],
)
def test_place_and_excerpts(api, path):
    miss = diagnose(request(api, prompt) for prompt in CASES["volatile_text"]["clock"])[1].miss
    assert (miss.path, miss.offset, miss.earlier) == (path, len("Now: 09:00:"), 0)
    assert miss.before.startswith("Now: 09:00:01\n") and miss.after.startswith("Now: 09:00:11\n")


def test_the_path_leads_into_a_schema():
    was = BASE.tools[3]
    schema = was["schema"] | {"properties": reversed_keys(was["schema"]["properties"])}
    prompts = growing({}, {"tools": (*BASE.tools[:3], was | {"schema": schema})})
    miss = diagnose(request("anthropic", prompt) for prompt in prompts)[1].miss
    assert (miss.cause, miss.path, miss.offset) == ("key_order", "tools[3].input_schema.properties", None)


@pytest.mark.parametrize("api", ["anthropic", "gpt-4o"])
def test_the_right_request_is_found_among_many_templates(api):
    prompts = [
        Prompt((f"Now 10:{minute}:{n:02}. {prose(f'template {n}', 6000)}",), ()).asking((minute, n))
        for minute in (10, 11)
        for n in range(30)
    ]
    found = diagnose(request(api, prompt) for prompt in prompts)
    assert not any(each.miss for each in found[:30])
    assert [(each.miss.cause, each.miss.earlier) for each in found[30:]] == [
        ("volatile_text", n) for n in range(30)
    ]


def test_a_varying_tail_matters_only_where_whole_blocks_are_matched():
    prompts = separate(f"{POLICY}\nNow: 9:41", f"{POLICY}\nNow: 9:42")
    assert diagnose(request("gpt-4o", prompt) for prompt in prompts)[1].miss is None
    miss = diagnose(request("anthropic", prompt) for prompt in prompts)[1].miss
    assert miss.cause == "volatile_text" and "Split this block" in miss.fix


def test_a_document_and_a_question_in_one_block_need_a_marker_between_them():
    prompts = [BASE.but(turns=(("user", f"{DOCUMENT}\n{prose(n, 100)}"),)) for n in range(2)]
    miss = diagnose(request("anthropic", prompt) for prompt in prompts)[1].miss
    assert (miss.cause, miss.path) == ("breakpoint_misplaced", "messages[0].content[0].text")
    assert miss.offset == pytest.approx(len(DOCUMENT), abs=10)
