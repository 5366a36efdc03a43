"""What needs a server of its own: small budgets, keys, warming, a folder, adapters and images."""

import json
import shutil
import signal
import subprocess
import sys

import anthropic
import openai
import pytest
import requests
from click.testing import CliRunner
from google.genai import errors

from reprefix.cli import main
from reprefix.errors import InvalidInputError
from reprefix.web.running import listen
from tests.server.running import MODEL, QUESTION, RULES, chat, new_key, running

SMALL = 24 * 2**20  # about 1,000 tokens


def test_leases_outlast_a_flood(key):
    def read(system):
        body = {"model": MODEL, "system": system, "messages": chat()["messages"][1:], "max_tokens": 0}
        return server.post("/v1/messages", body, key).json()["usage"]["cache_read_input_tokens"]

    with running(cache_memory=SMALL) as server, server.gemini(key) as gemini:
        read([{"type": "text", "text": f"Marked. {RULES}", "cache_control": {"type": "ephemeral"}}])
        read(f"Unmarked. {RULES}")
        name = gemini.caches.create(model=MODEL, config={"contents": f"Named. {RULES}"}).name
        with pytest.raises(errors.ClientError, match="does not fit"):
            gemini.caches.create(model=MODEL, config={"contents": RULES * 10})
        assert [cache.name for cache in gemini.caches.list()] == [name]
        for _ in range(3):
            server.reused(RULES * 12, new_key())
        assert read(f"Unmarked. {RULES}") < 20 < 40 < read(f"Marked. {RULES}")
        config = {"cached_content": name, "max_output_tokens": 1}
        reply = gemini.models.generate_content(model=MODEL, contents=QUESTION, config=config)
        assert reply.usage_metadata.cached_content_token_count > 40
        assert "cache memory" in server.post("/v1/chat/completions", chat(RULES * 40)).text


@pytest.fixture
def warm_file(tmp_path):
    system_only = {"model": "claude-haiku", "system": f"Be kind. {RULES}", "messages": chat()["messages"][1:]}
    path = tmp_path / "warm.jsonl"
    path.write_text(f"{json.dumps(chat())}\r\n\r\n{json.dumps(system_only)}\r\n", encoding="utf-8-sig")
    return path


def test_warming_serves_every_caller_of_a_keyless_server_and_no_more(warm_file):
    with running(warm=warm_file) as server:
        first, second = new_key(), new_key()
        assert server.reused(f"Be kind. {RULES}", question="Hello") > 40
        warmed = server.reused(RULES, first, question=RULES)
        assert server.reused(RULES, second, question=RULES) == warmed > 40
        assert server.reused(RULES, second, question=RULES) > warmed + 30


def test_keys_are_checked_and_each_is_warmed(warm_file):
    with running(keys=("first", "second"), warm=warm_file) as server:
        assert server.reused(RULES, "first") == server.reused(RULES, "second") > 40
        assert server.post("/v1/chat/completions", chat()).status_code == 401
        assert requests.get(f"{server.url}/health", timeout=10).ok
        with server.openai("third") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with server.anthropic("third") as client, pytest.raises(anthropic.AuthenticationError):
            client.messages.create(model=MODEL, messages=[], max_tokens=1)
        with server.gemini("third") as client, pytest.raises(errors.ClientError, match="UNAUTHENTICATED"):
            client.caches.list()


def test_warming_that_does_not_fit_stops_the_start(tmp_path):
    (path := tmp_path / "warm.jsonl").write_text(json.dumps(chat(RULES * 10)))
    with (
        pytest.raises(InvalidInputError, match=r"warm.jsonl:1.*does not fit"),
        running(cache_memory=SMALL, warm=path),
    ):
        pass


def test_a_full_queue_is_each_apis_own_overload():
    with running(max_waiting=0) as server:
        assert server.post("/v1/chat/completions", chat()).status_code == 503
        response = server.post("/v1/messages", chat() | {"messages": chat()["messages"][1:]})
        assert (response.status_code, response.json()["error"]["type"]) == (529, "overloaded_error")


def test_a_named_cache_survives_a_restart(tmp_path, key):
    with running(cache_dir=tmp_path) as server, server.gemini(key) as client:
        cache = client.caches.create(model=MODEL, config={"contents": RULES})
    with running(cache_dir=tmp_path) as server, server.gemini(key) as client:
        assert list(client.caches.list()) == [cache]
        config = {"cached_content": cache.name, "max_output_tokens": 1}
        usage = client.models.generate_content(model=MODEL, contents=QUESTION, config=config).usage_metadata
        assert usage.prompt_token_count > cache.usage_metadata.total_token_count


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--api-key", " "], "is empty"),
        (["--cache-memory", "lots"], "not a size"),
        (["--cache-dir-quota", "1GB"], "needs --cache-dir"),
        (["--lora", "nameless"], "NAME=PATH"),
        (["--log", "missing/log.jsonl"], "cannot write the log"),
        (["--warm", "missing.jsonl"], "missing.jsonl"),
        (["--warm", "bad.jsonl"], "bad.jsonl:1"),
        (["--port", "BUSY"], "is in use"),
    ],
)
def test_bad_options_fail_before_the_model_loads(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text(json.dumps(chat(temperature=9)))
    with listen("127.0.0.1", 0) as busy:
        options = [option.replace("BUSY", str(busy.getsockname()[1])) for option in options]
        result = CliRunner().invoke(main, ["serve", "--port", "0", *options])
    assert (result.exit_code != 0, cause in result.output, "Loading" in result.output) == (True, True, False)


@pytest.mark.skipif(not shutil.which("curl"), reason="the printed request is for curl")
def test_the_printed_request_works_and_a_signal_ends_streams_with_an_error():
    command = [sys.executable, "-m", "reprefix", "serve", MODEL, "--port", "0", "--cache-memory", "256MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            welcome = [process.stdout.readline() for _ in range(4)]
            pasted = subprocess.run("".join(welcome[2:]), shell=True, capture_output=True, check=True)
            assert json.loads(pasted.stdout)["choices"][0]["message"]["content"]
            body = chat(stream=True, max_tokens=8000, ignore_eos=True)
            url = f"{welcome[0].split()[2]}/v1/chat/completions"
            with requests.post(url, json=body, stream=True, timeout=60) as response:
                process.send_signal(signal.SIGTERM)
                assert "has stopped" in response.text.strip().splitlines()[-1]
            assert process.wait() == 0
        finally:
            process.kill()


def test_the_demo_hits_misses_and_hits_again():
    result = CliRunner().invoke(main, ["demo", MODEL])
    rows = [line.replace(",", "").split() for line in result.stdout.splitlines() if line.endswith(" ms")]
    assert [int(row[-3]) > 0.9 * int(row[-4]) for row in rows] == [False, True, False, True]
