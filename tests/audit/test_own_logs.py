"""The logs that `serve --log` and `proxy --log` write."""

import gzip
import json
from contextlib import closing

import pytest

from benchmarks.mock.rig import proxied
from reprefix.audit.analysis import audit
from reprefix.logs.reading import Logs, reread
from reprefix.logs.record import Log
from tests.audit.exchanges import exchange
from tests.diagnosis.prompts import Prompt, prose, wire
from tests.server.running import MODEL, chat, new_key, running
from tests.templates.models import made_up

SYSTEM = prose("rules", 1800)


def test_a_server_s_log_token_by_token(tmp_path, report):
    key = new_key()
    with running(log=tmp_path / "log.jsonl") as server:
        for body, sender in (
            (chat(f"It is 9:41. {SYSTEM}", stream=True), key),
            (chat(f"It is 9:41. {SYSTEM}", "And of Spain?", stream=True), key),
            (chat(f"It is 9:42. {SYSTEM}"), key),
            (chat(f"It is 9:42. {SYSTEM}"), new_key()),
        ):
            assert server.post("/v1/chat/completions", body, sender).ok
    found = report(server.log, "--tokenizer", MODEL)
    rows = found["requests"]
    assert [row["cause"] for row in rows] == [None, None, "volatile_text", None]
    assert found["summary"]["requests_tokenized"] == 4 and rows[1]["read_tokens"] > 300
    assert all(0 <= row["read_tokens"] - row["predicted_read_tokens"] < 16 for row in rows)


def test_a_template_that_renders_earlier_turns_anew_is_named(tmp_path, log, report):
    source = "{{ messages | length }}{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
    first = Prompt((SYSTEM,), ())
    path = log(exchange("self-hosted", prompt, at) for at, prompt in enumerate((first, first.next_turn())))
    assert report(path)["findings"] == []
    [finding] = report(path, "--tokenizer", made_up(tmp_path, source).folder)["findings"]
    assert finding["cause"] == "history_rewritten" and "chat template" in finding["fix"]


@pytest.mark.parametrize(("reads", "causes"), [((3500, 0, 3500), []), ((0, 0, 0), ["concurrent_write"])])
def test_a_burst_on_an_engine_is_a_fault_only_if_it_shared_nothing(log, report, reads, causes):
    records = [
        exchange("self-hosted", Prompt().asking(number), number / 100, (3600, read), ttft_s=2.0)
        for number, read in enumerate(reads)
    ]
    assert [finding["cause"] for finding in report(log(records))["findings"]] == causes


async def test_a_proxy_s_log_shows_what_the_provider_was_sent(tmp_path):
    prompt = Prompt(marked=())
    with closing(Log(tmp_path / "log.jsonl")) as log:
        async with proxied(log) as rig:
            for _ in range(8):
                await rig.post(wire("anthropic", prompt := prompt.next_turn())[1])
                await rig.wait(10)
    found = audit([tmp_path / "log.jsonl"])
    assert not any(row.cause for row in found.requests[3:]) and found.summary.hit_rate > 0.6
    assert found.summary.predicted_hit_rate == pytest.approx(found.summary.hit_rate, abs=0.02)


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_the_forecast_gets_the_client_s_own_request(tmp_path, save):
    record = exchange("anthropic", Prompt(marked=()), 0, proxy={"markers": {"system[0]": "5m"}})
    (path := tmp_path / "log").write_bytes(save(json.dumps(record).encode()))
    with Logs([path]) as logs:
        [origin] = logs.collect(lambda entry: entry.origin)
        assert [len(reread(origin, original=original).markers) for original in (False, True)] == [1, 0]
