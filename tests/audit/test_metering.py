"""Counts and dollars, from the command's JSON."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reprefix.audit.analysis import audit
from tests.audit.exchanges import START, Traffic, exchange, usage_object
from tests.diagnosis.prompts import Prompt, prose

BASE = Prompt()
SONNET = "claude-sonnet-4-5"


def reply(fresh, read, written, output=0, model=SONNET):
    return {"model": model} | usage_object("anthropic", fresh + read + written, read, written, output)


def transcript(second, id, message, **fields):
    stamp = START + second
    return {
        "type": "assistant",
        "sessionId": "s",
        "timestamp": stamp,
        "message": message | {"id": id},
    } | fields


def test_three_usages(log, report):
    usages = [reply(120, 0, 6000), reply(140, 6000, 0), reply(95, 6000, 0)]
    assert round(report(log(each["usage"] for each in usages))["summary"]["hit_rate"], 3) == 0.654


def test_a_stream_repeats_its_usage(log, report):
    usage = reply(5, 1000, 0)["usage"]
    events = [
        {"type": "message_start", "message": {"usage": usage}},
        {"type": "message_delta", "usage": usage},
    ]
    sse = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    assert report(log([exchange("anthropic", BASE, 0, sse=sse)]))["summary"]["read_tokens"] == 1000


def test_written_tokens_are_priced_once(log, report):
    summary = report(log([reply(3, 0, 12_304, 550, "claude-3-7-sonnet-20250219")]))["summary"]
    assert round(summary["spent_usd"], 4) == 0.0544
    assert summary["saved_usd"] == pytest.approx(-12_304 * 0.25 * 3e-6)


@pytest.mark.parametrize(
    "usage",
    [
        reply(5, 128_955, 1253),
        usage_object("gpt-5.6", 130_213, 128_955, 1253),
        {"prompt_tokens": 130_213, "cache_read_input_tokens": 128_955, "cache_creation_input_tokens": 1253},
    ],
)
def test_the_cache_is_in_the_total_once(log, report, usage):
    assert report(log([usage]))["requests"][0]["prompt_tokens"] == 130_213


def test_the_lines_of_one_reply_are_one_call(log, report):
    summary = report(log(transcript(0, "a", reply(3, 0, 0, output)) for output in (9, 9, 159)))["summary"]
    assert (summary["requests"], summary["output_tokens"]) == (1, 159)


def test_a_fork_does_not_count_its_parent_again(log, report):
    def line(second, kind, **payload):
        return {"timestamp": START + second, "type": kind, "payload": payload}

    def count(second, last, total):
        info = {"last_token_usage": {"input_tokens": last}, "total_token_usage": {"input_tokens": total}}
        return line(second, "event_msg", type="token_count", info=info)

    parent = log([line(0, "session_meta", id="p"), count(5, 100, 100)], "parent.jsonl")
    opening = [line(60, "session_meta", id="c", forked_from_id="p"), line(60, "session_meta", id="p")]
    child = log([*opening, count(60, 100, 100), count(70, 50, 150)], "child.jsonl")
    assert report(parent, child)["summary"]["prompt_tokens"] == 150


def test_missing_reads_are_not_zero(log, report, run):
    path = log([exchange("gpt-4o", BASE, 0, (4000, None))])
    found = report(path)
    assert found["summary"]["hit_rate"] is found["requests"][0]["read_tokens"] is None
    assert "Hit rate not reported" in run(path).stdout


def test_an_unknown_model_gets_no_dollars(log, report, run):
    path = log(exchange("self-hosted", BASE, at, (4000, 0)) for at in (0, 9))
    summary = report(path)["summary"]
    assert (summary["spent_usd"], summary["avoidable_usd"], summary["lost_tokens"]) == (None, None, 3984)
    assert "$" not in run(path).stdout


def test_the_prediction_never_uses_logged_reads(log, report):
    def predicted(read, written):
        records = [exchange(api, BASE, at, (4000, read, written)) for at in (0, 9) for api in apis]
        return [row["predicted_read_tokens"] for row in report(log(records))["requests"]]

    apis = ("anthropic", "gpt-4o", "gpt-5.6", "gemini", "deepseek")
    assert predicted(0, 0) == predicted(3000, 1000)


def test_a_hit_on_an_entry_from_before_the_log_is_no_surprise(log, report):
    assert report(log(exchange("anthropic", BASE, at, (4000, 4000, 0)) for at in (0, 900)))["findings"] == []


def conversation(turns, system=lambda turn: BASE.system, tools=lambda turn: BASE.tools, marked=BASE.marked):
    traffic, prompt = Traffic(), BASE.but(marked=marked)
    for turn in range(turns):
        traffic.send(prompt.but(system=system(turn), tools=tools(turn)), 20 * turn)
        prompt = prompt.next_turn(2000)
    return traffic.records


@pytest.mark.parametrize(
    "fault",
    [
        {"system": lambda turn: (f"It is 9:{turn:02}. {BASE.system[0]}",)},
        {"tools": lambda turn: BASE.tools[turn % 4 :] + BASE.tools[: turn % 4]},
        {"marked": ()},
    ],
    ids=["clock", "tool order", "no marker"],
)
def test_avoidable_is_what_the_fix_saves(log, report, fault):
    faulty, fixed = report(log(conversation(12, **fault))), report(log(conversation(12)))
    saving = faulty["summary"]["spent_usd"] - fixed["summary"]["spent_usd"]
    assert faulty["summary"]["avoidable_usd"] == pytest.approx(saving, rel=0.1)
    assert fixed["findings"] == []


def test_writes_that_nothing_reads_cost_their_premium(log, report):
    traffic = Traffic()
    for number in range(8):
        traffic.send(BASE.but(turns=(("user", prose(number, 20_000)),)), 10 * number)
    found = report(log(traffic.records))
    [finding], [template] = found["findings"], found["templates"]
    assert finding["cause"] == "unread_writes" and not any(row["cause"] for row in found["requests"])
    assert finding["avoidable_usd"] == pytest.approx(template["unread_written_tokens"] * 0.25 * 3e-6)


def test_an_explicit_cache_pays_for_its_creation_and_rent(log, report):
    name, root = "cachedContents/a", "https://generativelanguage.googleapis.com/v1beta"
    made = {"name": name, "expireTime": "2026-12-01T11:00:00Z", "usageMetadata": {"totalTokenCount": 100_000}}
    body = {"model": "models/gemini-2.5-flash", "ttl": "7200s", "contents": [{"parts": [{"text": "long"}]}]}
    creation = {"time": START, "url": f"{root}/cachedContents", "request": body, "response": made}
    use = exchange("gemini", Prompt((), (), settings={"cachedContent": name}), 5, (100_000, 100_000))
    found = report(log([creation, use]))
    assert found["summary"]["storage_usd"] == pytest.approx(0.2)
    assert found["summary"]["spent_usd"] == pytest.approx(0.2 + 0.03 + 0.003)
    assert found["requests"][0]["predicted_read_tokens"] == 100_000


@pytest.mark.parametrize(
    ("second", "changes", "cause", "undiagnosed"),
    [
        (400, {}, "expired", 0),
        (20, {"model": "claude-opus-4-5"}, "model_changed", 0),
        (20, {"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}, "tools_changed", 0),
        (20, {}, None, 50_000),
    ],
)
def test_counts_and_times_prove_only_so_much(log, report, second, changes, cause, undiagnosed):
    lines = [transcript(0, "a", reply(3, 0, 50_000)), transcript(second, "b", reply(3, 0, 51_000) | changes)]
    found = report(log(lines))
    assert [row["cause"] for row in found["requests"]] == [None, cause]
    assert found["summary"]["undiagnosed_tokens"] == undiagnosed
    assert (found["summary"]["undiagnosed_usd"] or 0) == pytest.approx(undiagnosed * 1.15 * 3e-6)


_CALLS = st.tuples(
    st.sampled_from(["anthropic", "gpt-4o", "gpt-5.6"]),
    st.sampled_from([BASE, BASE.next_turn(), BASE.asking(1), BASE.but(tools=BASE.tools[::-1])]),
    st.sampled_from(["", "9:41 ", "9:42 "]),
    st.sampled_from([(), ("last",), ("system", "last")]),
    st.sampled_from([0.1, 10, 400, 5000]),
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_CALLS, min_size=1, max_size=12))
def test_no_dollar_is_counted_twice(log, calls):
    traffic, now = Traffic(), 0
    for api, prompt, clock, marked, pause_s in calls:
        traffic.send(prompt.but(system=(clock + prompt.system[0],), marked=marked), now := now + pause_s, api)
    found = audit([log(traffic.records)])
    for parts in (found.findings, found.templates, found.timeline, found.requests):
        assert sum(part.avoidable_usd or 0 for part in parts) == pytest.approx(found.summary.avoidable_usd)
    for row in found.requests:
        assert 0 <= (row.avoidable_usd or 0) <= row.cost_usd
        assert row.lost_tokens <= row.prompt_tokens - row.read_tokens
