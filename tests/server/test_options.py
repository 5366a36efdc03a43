"""What needs a server of its own: small budgets, keys, warming and a cache folder."""

import json

import anthropic
import openai
import pytest
import requests
from google.genai import errors

from reprefix.errors import InvalidInputError
from tests.server.running import QUESTION, RULES, chat, new_key, running

SMALL = 2**20  # 2,048 of the tiny model's tokens
ASKING = chat()["messages"][1:]
SHORT = {"max_output_tokens": 1}


def marked(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def messages_usage(server, system, key):
    body = {"model": "tiny", "system": system, "messages": ASKING, "max_tokens": 0}
    return server.post("/v1/messages", body, key).json()["usage"]


def test_leases_outlast_a_flood(tiny, key):
    def read(system):
        return messages_usage(server, system, key)["cache_read_input_tokens"]

    with running(tiny, cache_memory=SMALL) as server, server.gemini(key) as gemini:
        read(marked(f"Marked. {RULES}"))
        read(f"Unmarked. {RULES}")
        name = gemini.caches.create(model="tiny", config={"contents": f"Named. {RULES}"}).name
        for _ in range(3):
            server.reused(RULES * 7, new_key())
        assert read(f"Unmarked. {RULES}") < 20 < len(RULES) < read(f"Marked. {RULES}")
        config = SHORT | {"cached_content": name}
        reply = gemini.models.generate_content(model="tiny", contents=QUESTION, config=config)
        assert reply.usage_metadata.cached_content_token_count > len(RULES)


def test_what_exceeds_a_budget_is_refused_or_not_reported_as_written(tiny, key):
    with running(tiny, cache_memory=SMALL) as server, server.gemini(key) as gemini:
        with pytest.raises(errors.ClientError, match="does not fit"):
            gemini.caches.create(model="tiny", config={"contents": RULES * 5})
        assert list(gemini.caches.list()) == []
        assert messages_usage(server, marked(RULES * 5), key)["cache_creation_input_tokens"] == 0
        error = server.post("/v1/chat/completions", chat(RULES * 12, model="tiny")).json()["error"]
        assert (error["code"], "cache memory" in error["message"]) == ("context_length_exceeded", True)


@pytest.fixture
def warm_file(tmp_path):
    requests = [
        {"messages": chat()["messages"][:1]},
        {"model": "claude-haiku", "system": f"Be kind. {RULES}", "messages": ASKING},
        {
            "contents": [{"parts": [{"text": QUESTION}]}],
            "systemInstruction": {"parts": [{"text": RULES[5:]}]},
        },
        {"model": "gpt-6", "instructions": RULES[9:], "input": QUESTION, "prompt_cache_key": "a"},
    ]
    path = tmp_path / "warm.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, requests)), encoding="utf-8-sig")
    return path


def test_warming_serves_every_caller_of_a_keyless_server_and_no_more(tiny, warm_file):
    with running(tiny, warm=warm_file) as server:
        for system in (f"Be kind. {RULES}", RULES[5:], RULES[9:]):
            assert server.reused(system, question="Hello", prompt_cache_key="a") > len(system)
        first, second = new_key(), new_key()
        warmed = server.reused(RULES, first, question=RULES)
        assert server.reused(RULES, second, question=RULES) == warmed > len(RULES)
        assert server.reused(RULES, second, question=RULES) > warmed + len(RULES)


def test_keys_are_checked_and_each_is_warmed(tiny, warm_file):
    with running(tiny, keys=("first", "second"), warm=warm_file) as server:
        assert server.reused(RULES, "first") == server.reused(RULES, "second") > len(RULES)
        assert server.post("/v1/chat/completions", chat()).status_code == 401
        assert requests.get(f"{server.url}/health", timeout=10).ok
        with server.openai("third") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with server.anthropic("third") as client, pytest.raises(anthropic.AuthenticationError):
            client.messages.create(model="tiny", messages=[], max_tokens=1)
        with server.gemini("third") as client, pytest.raises(errors.ClientError, match="UNAUTHENTICATED"):
            client.caches.list()


def test_a_log_warms_the_next_start(tiny, tmp_path):
    with running(tiny, log=tmp_path / "log.jsonl") as server, server.gemini("a") as gemini:
        server.reused(RULES)
        server.post("/v1/chat/completions", chat(model="tiny", temperature=9))
        server.post("/v1/chat/completions", data=b"{")
        gemini.models.count_tokens(model="tiny", contents=QUESTION)
        name = gemini.caches.create(model="tiny", config={"system_instruction": RULES[5:]}).name
        gemini.models.generate_content(
            model="tiny", contents=QUESTION, config=SHORT | {"cached_content": name}
        )
        gemini.caches.delete(name=name)
    with running(tiny, warm=tmp_path / "log.jsonl") as server:
        assert server.reused(RULES) > len(RULES + QUESTION)
        assert server.reused(RULES[5:]) > len(RULES[5:])


def test_warming_that_does_not_fit_stops_the_start(tiny, tmp_path):
    (path := tmp_path / "warm.jsonl").write_text(json.dumps(chat(RULES * 5)))
    with (
        pytest.raises(InvalidInputError, match=r"warm.jsonl:1.*does not fit"),
        running(tiny, cache_memory=SMALL, warm=path),
    ):
        pass


def test_a_full_queue_is_each_apis_own_overload(tiny):
    with running(tiny, max_waiting=0) as server:
        response = server.post("/v1/chat/completions", chat(model="tiny"))
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        response = server.post("/v1/messages", chat(model="tiny", messages=ASKING))
        assert (response.status_code, response.json()["error"]["type"]) == (529, "overloaded_error")


def test_named_caches_and_leases_survive_a_restart(tiny, tmp_path, key):
    with running(tiny, cache_dir=tmp_path) as server, server.gemini(key) as client:
        cache = client.caches.create(model="tiny", config={"contents": RULES})
        written = messages_usage(server, marked(RULES), key)["cache_creation_input_tokens"]
        leased = server.metric("reprefix_pages_leased")
    with running(tiny, cache_dir=tmp_path) as server, server.gemini(key) as client:
        assert server.metric("reprefix_pages_leased") == leased > 0
        assert list(client.caches.list()) == [cache]
        config = SHORT | {"cached_content": cache.name}
        usage = client.models.generate_content(model="tiny", contents=QUESTION, config=config).usage_metadata
        assert usage.cached_content_token_count == cache.usage_metadata.total_token_count
        assert server.reused(RULES, key) >= written > len(RULES)
        assert server.reused(RULES, new_key()) == 0
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
