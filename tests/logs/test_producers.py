import base64
import json
import os

import pytest

from reprefix.chat.usage import Verdict
from tests.formats.bodies import body
from tests.logs import records
from tests.logs.records import (
    REPLY,
    SAMPLES,
    START,
    USAGE,
    bedrock,
    claude,
    codex,
    codex_count,
    exchange,
    har_entry,
    observation,
    span,
    write,
)

KINDS = ["tool", "text", "text", "tool_call", "tool_result"]


@pytest.fixture
def read(tmp_path):
    return lambda *given: records.read(write(tmp_path / "log.jsonl", *given))


def counts(entry):
    return entry.usage.fresh, entry.usage.read, entry.usage.all_written, entry.usage.output


@pytest.mark.parametrize("file", sorted(SAMPLES.iterdir()), ids=lambda file: file.name)
def test_what_the_producers_own_packages_wrote(file):
    [entry, *_], tally = records.read(file)
    assert (entry.usage.prompt, entry.usage.read, entry.usage.output) == (130_213, 128_955, 7)
    assert entry.usage.all_written == (1253 if "claude" in entry.model else 0)
    assert [segment.kind for segment in entry.request.segments] == KINDS
    assert entry.markers_lost == (entry.producer != "litellm")
    assert entry.start and not tally.problems


@pytest.mark.parametrize(
    ("record", "producer"),
    [
        (exchange(), "exchange"),
        (exchange(reprefix=2, unknown_field=1), "reprefix"),
        (exchange(url="https://gateway/ask"), "exchange"),
        (har_entry(), "har"),
        (har_entry(text=base64.b64encode(json.dumps(REPLY).encode()).decode(), encoding="base64"), "har"),
        (bedrock(), "bedrock"),
        ({"events": [{"message": json.dumps(bedrock())}]}, "bedrock"),
        (
            bedrock(operation="InvokeModel", input={}, output={"outputBodyJson": [{"message": REPLY}]}),
            "bedrock",
        ),
        (
            observation({"input": 5, "input_cache_read": 128_955, "input_cache_creation": 1253, "output": 7}),
            "langfuse",
        ),
        (records.PI, "pi"),
        (USAGE | {"timestamp": START}, "usage"),
        (REPLY | {"created": START}, "usage"),
    ],
)
def test_one_call_reads_the_same_from_every_producer(read, record, producer):
    [entry], _ = read(record)
    assert (entry.producer, counts(entry), entry.start) == (producer, (5, 128_955, 1253, 7), START)


def test_bare_bodies_prompts_and_batches(read):
    given = [body("gemini"), {"prompt": "a"}, {"custom_id": "1", "params": body("anthropic")}]
    given += [
        {"custom_id": "1", "url": "/v1/responses", "body": body("responses")},
        {"custom_id": "1", "result": {}},
    ]
    entries, tally = read(*given)
    assert [(entry.request.format, entry.batch, entry.usage) for entry in entries] == [
        ("gemini", False, None),
        ("completions", False, None),
        ("anthropic", True, None),
        ("responses", True, None),
    ]
    assert tally.skipped.total() == 1


def test_calls_that_computed_nothing_are_skipped_and_counted(read):
    entries, tally = read(
        exchange(status=429, response={"error": {"message": "slow down"}}),
        exchange(url="/v1/messages/count_tokens", response={"input_tokens": 9}),
        {"log": {"entries": [har_entry("https://example.com/style.css", "GET")]}},
        bedrock(errorCode="ThrottlingException"),
    )
    assert (entries, tally.skipped) == ([], {"failed call": 2, "not a model call": 2})


def test_a_host_keeps_its_deployment_and_drops_its_credentials(read):
    url = "https://me:SECRET@Mine.example/openai/deployments/east/chat/completions?key=SECRET"
    [entry], _ = read(exchange(url=url, request=body("chat")))
    assert entry.host == "mine.example/openai/deployments/east"


def test_our_proxy_s_log_gives_the_request_as_it_was_forwarded(read):
    keyed = exchange(
        url="/v1/chat/completions", request=body("chat"), proxy={"prompt_cache_key": "k", "mode": "explicit"}
    )
    [second, first], _ = read(records.PROXIED, keyed)
    assert [(marker.segment, marker.ttl_s) for marker in first.request.markers] == [(1, 3600)]
    assert (first.start, first.ttft_s) == (START + 1, 0.5)
    assert second.request.settings["prompt_cache_key"] == "k"
    assert second.request.settings["prompt_cache_options"] == {"mode": "explicit"}


def test_the_life_of_a_named_cache(read):
    url = "https://host/v1beta/cachedContents/1"
    entries, _ = read(
        records.NAMED_CACHE,
        exchange(url=f"{url}?updateMask=ttl", method="PATCH", request={"ttl": "60s"}, response={}),
        exchange(
            url="/v1beta/models/m:generateContent", request=body("gemini", cachedContent="cachedContents/1")
        ),
        exchange(url=url, method="DELETE", request=None, response={}),
    )
    assert [(entry.operation, entry.cache_ttl_s) for entry in entries] == [
        ("create_cache", 3600),
        ("update_cache", 60),
        ("generate", None),
        ("delete_cache", None),
    ]
    assert {entry.cache_name for entry in entries} == {"cachedContents/1"}
    assert entries[0].usage.written == 5000


def test_litellm_s_traps(read):
    payload = json.loads((SAMPLES / "litellm-payloads.jsonl").read_text())
    redacted = payload | {
        "messages": [{"role": "user", "content": "redacted-by-litellm"}],
        "model_id": "east",
    }
    [entry], tally = read(payload | {"cache_hit": True}, payload | {"status": "failure"}, redacted)
    assert (entry.fidelity, entry.usage.written_long, entry.ttft_s, tally.skipped.total()) == (
        "usage",
        1000,
        None,
        2,
    )
    assert entry.host.endswith("/east")
    entries, tally = records.read(SAMPLES / "litellm-spend.jsonl", SAMPLES / "litellm-payloads.jsonl")
    assert ([entry.fidelity for entry in entries], tally.truncated, tally.merged) == (
        ["normalized", "truncated"],
        1,
        1,
    )


@pytest.mark.parametrize("logged_input", [130_213, 5, 0], ids=["never", "once", "twice"])
def test_langfuse_s_total_settles_how_often_the_cache_was_subtracted(read, logged_input):
    cache = {"cache_read_input_tokens": 128_955, "cache_creation_input_tokens": 1253}
    [entry], _ = read(observation({"input": logged_input, **cache, "output": 7, "total": 130_220}))
    assert (entry.usage.fresh, entry.usage.prompt) == (5, 130_213)
    assert (entry.template, entry.ttft_s) == ("agent v3", 0.25)


def test_a_call_is_counted_once_among_its_spans(read):
    identified = {"gen_ai.response.id": "r", "gen_ai.usage.cache_read_input_tokens": 90}
    prompt = {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "hi"}
    [entry], tally = read(
        span(**{"gen_ai.operation.name": "invoke_agent"}), span(**identified), span(**identified, **prompt)
    )
    assert (entry.usage.fresh, entry.usage.read, entry.request.segments[0].text, tally.merged) == (
        9,
        90,
        "hi",
        1,
    )


def test_a_prompt_cut_inside_its_json_is_counted_as_truncated(read):
    cut = json.dumps(body("chat")["messages"])[:60]
    entries, tally = read(span(**{"gen_ai.input.messages": cut}), observation({"input": 9}, input=cut))
    assert [(entry.request, entry.usage.prompt) for entry in entries] == [(None, 9)] * 2
    assert tally.truncated == 2


def test_claude_code_logs_a_line_for_each_block(read):
    verdict = {"diagnostics": {"cache_miss_reason": {"type": "system_changed"}}}
    blocks = [claude("assistant", 3, 9, verdict), claude("assistant", 4, 9), claude("assistant", 5, 159)]
    [entry], tally = read(
        claude("user", 1), *blocks, claude("assistant", 6, message={"model": "<synthetic>"})
    )
    assert (entry.usage.output, entry.start, entry.receipt.verdict) == (
        159,
        START + 1,
        Verdict("system_changed"),
    )
    assert tally.merged == 2


def test_claude_code_s_chains_compactions_and_copies(tmp_path):
    first = claude("assistant", 1)
    write(
        tmp_path / "a.jsonl",
        first,
        claude("assistant", 2, message={"id": "2"}, isSidechain=True, agentId="x"),
    )
    boundary = claude("system", 3, subtype="compact_boundary")
    write(
        tmp_path / "resumed.jsonl",
        first,
        boundary,
        claude("assistant", 4, message={"id": "3"}),
        {"type": "summary"},
    )
    entries, tally = records.read(tmp_path)
    assert [(entry.chain, entry.compacted) for entry in entries] == [
        ("s", False),
        ("s/x", False),
        ("s", True),
    ]
    assert not tally.problems


@pytest.mark.parametrize("copied_at", [10, 15], ids=["copied at once", "copied slowly"])
def test_a_codex_fork_does_not_count_its_parent_again(tmp_path, copied_at):
    parent = codex("session_meta", 0, id="a"), codex("turn_context", 0, model="gpt-5")
    asked = codex("response_item", 1, type="message", role="user")
    write(tmp_path / "parent.jsonl", *parent, asked, codex_count(2, 100, 100), codex_count(3, 100, 100))
    fork = codex("session_meta", 10, id="b", forked_from_id="a"), codex("session_meta", 10, id="a")
    write(tmp_path / "child.jsonl", *fork, codex_count(copied_at, 100, 100), codex_count(20, 50, 150))
    entries, _ = records.read(tmp_path)
    assert [(entry.chain, entry.usage.prompt, entry.start - START) for entry in entries] == [
        ("a", 100, 1),
        ("b", 50, 20),
    ]
    assert entries[0].model == "gpt-5"


@pytest.mark.parametrize("indexed", [True, False])
def test_raw_bodies_are_joined_to_their_responses(tmp_path, indexed):
    models = ["claude-opus-5", "claude-haiku-4-5"]
    for n, model in enumerate(models):
        os.utime(write(tmp_path / f"{9 - n}.request.json", body("anthropic", model=model)), (START + n,) * 2)
        reply = REPLY | {"id": f"msg_{n}", "model": f"{model}-20260101"}
        os.utime(write(tmp_path / f"req_{n}.response.json", reply), (0 if indexed else START + 5 + n,) * 2)
    if indexed:
        pairs = [
            {"request_file": f"/old/{9 - n}.request.json", "response_file": f"req_{n}.response.json"}
            for n in (0, 1)
        ]
        write(tmp_path / "index.jsonl", *pairs)
    entries, tally = records.read(tmp_path)
    assert [(entry.request.model, entry.receipt.id, entry.start) for entry in entries] == [
        (model, f"msg_{n}", START + n) for n, model in enumerate(models)
    ]
    assert not tally.problems


@pytest.mark.parametrize(
    ("folder", "calls", "failed"), [("claude-code", 140, 0), ("codex", 9, 0), ("pi", 439, 14)]
)
def test_real_transcripts(shared, folder, calls, failed):
    entries, tally = records.read(shared / "data" / "logs" / f"{folder}-transcripts")
    assert (len(entries), tally.skipped["failed call"], tally.problems) == (calls, failed, [])
    assert all(entry.model and entry.start and entry.chain for entry in entries)


def test_real_exchanges(shared):
    data = shared / "data"
    entries, tally = records.read(data / "wire", *data.glob("recordings/*/"), *data.glob("logs/requests/*-*"))
    assert len(entries) > 350
    assert tally.problems == []
