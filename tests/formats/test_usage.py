import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprefix.chat.usage import Usage, Verdict
from reprefix.formats import Meter, meter, read_receipt, read_usage

ANTHROPIC = {
    "input_tokens": 5,
    "cache_read_input_tokens": 1000,
    "cache_creation_input_tokens": 30,
    "cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20},
    "output_tokens": 1,
}
SPLIT = Usage(fresh=5, read=1000, written=10, written_long=20, output=1)


def metered(*chunks):
    reading = Meter()
    for chunk in chunks:
        reading.feed(chunk)
    return reading.receipt


def stream(*events, newline="\n"):
    return "".join(f"event: e{newline}data: {json.dumps(each)}{newline * 2}" for each in events).encode()


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (ANTHROPIC, SPLIT),
        (
            {
                "input_tokens": 1035,
                "input_tokens_details": {
                    "cached_tokens": 1000,
                    "cache_write_tokens": 30,
                    "cache_write_tokens_details": {"ttl_30m_tokens": 10, "ttl_12h_tokens": 20},
                },
                "output_tokens": 1,
            },
            SPLIT,
        ),
        (
            {
                "inputTokens": 5,
                "cacheReadInputTokens": 1000,
                "cacheWriteInputTokens": 30,
                "cacheDetails": [{"ttl": "1h", "inputTokens": 20}, {"ttl": "5m", "inputTokens": 10}],
                "outputTokens": 1,
            },
            SPLIT,
        ),
        ({"prompt_tokens": 9, "prompt_cache_hit_tokens": 7}, Usage(fresh=2, read=7)),
        (
            {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4, "created_cache_tokens": 3}},
            Usage(fresh=2, read=4, written=3),
        ),
        (
            {
                "promptTokenCount": 9,
                "cachedContentTokenCount": 7,
                "candidatesTokenCount": 1,
                "thoughtsTokenCount": 2,
            },
            Usage(fresh=2, read=7, output=3),
        ),
        ({"prompt_token_count": 9}, Usage(fresh=9, read=0, output=0)),
        (
            {"prompt_tokens": 4, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 900},
            Usage(fresh=4, read=0, written=900),
        ),
        (
            {
                "prompt_tokens": 907,
                "prompt_tokens_details": {"cached_tokens": 900, "cache_write_tokens": 900},
            },
            Usage(fresh=7, read=0, written=900),
        ),
        (
            {
                "input_tokens": 5,
                "iterations": [{"type": "compaction", "input_tokens": 90}, {"input_tokens": 5}],
            },
            Usage(fresh=95),
        ),
    ],
    ids=[
        *("anthropic", "responses", "converse", "deepseek", "vllm", "gemini", "gemini omits zeros"),
        *("old litellm leaves writes out", "openrouter reports one span twice", "compaction is billed"),
    ],
)
def test_each_dialect_gives_disjoint_counts(usage, expected):
    assert read_usage(usage) == expected


def test_llama_cpp_reports_reuse_in_its_timings():
    reply = {"usage": {"prompt_tokens": 9}, "timings": {"prompt_n": 2, "cache_n": 7, "predicted_n": 1}}
    assert read_receipt(reply).usage == Usage(fresh=2, read=7, output=1)


def test_what_is_not_reported_is_not_zero():
    assert read_usage({"prompt_tokens": 9, "prompt_tokens_details": None}).read is None
    assert metered(stream({"choices": [], "usage": None}), b"data: [DONE]\n\n").usage is None


@pytest.mark.parametrize("tokens", [-1, 10**30, float("nan"), float("inf"), True, "many", [1]])
def test_an_impossible_count_is_not_reported(tokens):
    assert read_usage({"input_tokens": tokens}) is None


def test_the_provider_s_verdict_is_kept():
    reason = {"type": "tools_changed", "cache_missed_input_tokens": 7}
    report = {"type": "cache_miss", "reason": "tools_changed", "cache_missed_tokens": 7}
    for reply in ({"diagnostics": {"cache_miss_reason": reason}}, {"prompt_cache_diagnostics": report}):
        assert read_receipt(reply).verdict == Verdict("tools_changed", 7)


@given(st.lists(st.integers(0, 900)), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_s_counts_are_cumulative_wherever_it_is_split(cuts, newline):
    raw = stream(
        {"type": "message_start", "message": {"id": "msg_1", "model": "m", "usage": ANTHROPIC}},
        {"type": "content_block_delta", "delta": {"text": '"usage": {"input_tokens": 7} é'}},
        {
            "type": "message_delta",
            "usage": {"input_tokens": None, "cache_read_input_tokens": 1000, "output_tokens": 9},
        },
        newline=newline,
    )
    ends = [*sorted(cuts), len(raw)]
    receipt = metered(*(raw[start:end] for start, end in zip([0, *ends], ends, strict=False)))
    assert (receipt.id, receipt.model) == ("msg_1", "m")
    assert receipt.usage == Usage(fresh=5, read=1000, written=10, written_long=20, output=9)


def test_a_plain_reply_and_a_streamed_list_are_read_too():
    assert metered(b' \n{"usage":\n', json.dumps(ANTHROPIC, indent=1).encode(), b"}").usage == SPLIT
    chunks = [{"usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": n}} for n in (1, 4)]
    assert metered(json.dumps(chunks).encode()).usage == Usage(fresh=9, read=0, output=4)


@pytest.mark.parametrize("event", [{"error": {"message": "busy"}}, {"type": "error", "message": "busy"}])
def test_an_error_in_a_stream_is_noticed(event):
    assert metered(stream(event)).error == "busy"


def test_an_endless_line_is_dropped_and_the_stream_goes_on(monkeypatch):
    monkeypatch.setattr(meter, "MAX_HELD_BYTES", 1000)
    endless = stream({"usage": {"input_tokens": 1, "speed": "fast"}, "padding": "x" * 5000})
    chunks = [endless[start : start + 100] for start in range(0, len(endless), 100)]
    receipt = metered(*chunks, stream({"usage": ANTHROPIC}))
    assert (receipt.usage, receipt.speed) == (SPLIT, None)
