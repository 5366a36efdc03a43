"""Requests of each marked API, with awkward blocks and the client's own markers."""

from hypothesis import strategies as st

from benchmarks.traffic import CLAUDE, GPT, text
from tests.proxy.support import prose

TEXTS = st.sampled_from(["", " ", "é😀\n", "Yes.", *(prose(1200, seed) for seed in range(3))])
OFTEN_NOTHING = [{}] * 6
CLAUDE_MARKERS = st.sampled_from(
    [*OFTEN_NOTHING, *({"cache_control": {"type": "ephemeral", **ttl}} for ttl in ({}, {"ttl": "1h"}))]
)
GPT_MARKERS = st.sampled_from([*OFTEN_NOTHING, {"prompt_cache_breakpoint": {"mode": "explicit"}}])
GPT_OPTIONS = st.sampled_from(
    [
        {},
        {},
        {"prompt_cache_key": "mine"},
        *({"prompt_cache_options": {"mode": m}} for m in ("explicit", "implicit")),
    ]
)


def merged(*parts):
    return st.tuples(*parts).map(lambda dicts: {key: value for each in dicts for key, value in each.items()})


def content(blocks):
    return TEXTS | st.lists(blocks, min_size=1, max_size=4)


def message(roles, contents):
    return st.fixed_dictionaries({"role": st.sampled_from(roles), "content": contents})


CLAUDE_TEXT = merged(TEXTS.map(text), CLAUDE_MARKERS)
CLAUDE_BLOCK = st.one_of(
    CLAUDE_TEXT,
    st.just({"type": "thinking", "thinking": prose(900), "signature": "c2ln"}),
    st.just({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
    st.just({"type": "new_kind", "z": 1.5, "a": [2**70, None]}),
    merged(st.just({"type": "tool_use", "id": "t", "name": "n", "input": {"z": 1, "a": 2}}), CLAUDE_MARKERS),
    content(CLAUDE_TEXT).map(lambda found: {"type": "tool_result", "tool_use_id": "t", "content": found}),
)
CLAUDE_TOOL = merged(
    st.just({"name": "n", "description": prose(1100), "input_schema": {"properties": {"z": {}, "a": {}}}}),
    st.sampled_from([{}, {"defer_loading": True}]),
    CLAUDE_MARKERS,
)
CHAT_PART = merged(TEXTS.map(text), GPT_MARKERS)
INPUT_PART = merged(TEXTS.map(lambda each: {"type": "input_text", "text": each}), GPT_MARKERS)
ITEM = st.one_of(
    message(["user", "developer"], content(INPUT_PART)),
    message(["assistant"], content(TEXTS.map(lambda each: {"type": "output_text", "text": each}))),
    st.just({"type": "reasoning", "encrypted_content": "c2ln"}),
    content(INPUT_PART).map(lambda found: {"type": "function_call_output", "call_id": "c", "output": found}),
)
CLAUDE_HEAD = st.fixed_dictionaries(
    {"model": st.sampled_from([CLAUDE, "claude-sonnet-4-5"])},
    optional={"system": content(CLAUDE_TEXT), "tools": st.lists(CLAUDE_TOOL, max_size=2), "novel": TEXTS},
)
GPT_HEAD = merged(st.just({"model": GPT}), GPT_OPTIONS) | st.just({"model": "gpt-5.4"})
SHAPES = {
    "anthropic": (
        merged(CLAUDE_HEAD, CLAUDE_MARKERS),
        "messages",
        message(["user", "assistant"], content(CLAUDE_BLOCK)),
    ),
    "chat": (GPT_HEAD, "messages", message(["system", "user", "assistant", "tool"], content(CHAT_PART))),
    "responses": (
        merged(GPT_HEAD, st.fixed_dictionaries({}, optional={"instructions": TEXTS})),
        "input",
        ITEM,
    ),
}
