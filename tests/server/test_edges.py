"""Bad requests, bad clients, the log and the metrics."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from reprefix.logs.reading import Logs
from reprefix.web.limits import MAX_BODY_BYTES
from tests.server.running import MODEL, RULES, chat, eventually, new_key

SHAPES = {
    "/v1/chat/completions": {"message", "type", "param", "code"},
    "/v1/responses": {"message", "type", "param", "code"},
    "/v1/messages": {"message", "type"},
    f"/v1beta/models/{MODEL}:generateContent": {"message", "code", "status"},
    "/v1beta/cachedContents": {"message", "code", "status"},
}


def connect(server, body, length=None, key=""):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\n"
    connection.sendall(f"{head}content-length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def logged(server, label):
    return [
        line
        for line in map(json.loads, server.log.read_bytes().split(b"\n")[:-1])
        if line.get("template") == label
    ]


@pytest.mark.parametrize("path", SHAPES)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"{}", b'{"a": "\xff"}', b'{"a":' * 9999], ids=len)
def test_a_malformed_body_gets_the_apis_own_error(server, path, body):
    response = server.post(path, data=body)
    assert (response.status_code, set(response.json()["error"])) == (400, SHAPES[path])


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with connect(server, "", MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)


def test_a_wrong_path_gets_a_hint(server):
    response = server.post("/chat/completions", chat())
    assert (response.status_code, "/v1" in response.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize("headers", [{"origin": "https://other.example"}, {"host": "other.example"}])
def test_a_foreign_page_is_refused(server, headers):
    assert server.post("/v1/chat/completions", chat(), headers=headers).status_code == 403
    assert requests.get(f"{server.url}/metrics", headers=headers, timeout=10).status_code == 403


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_the_work(server, stream):
    before = server.metric("reprefix_tokens_generated_total")
    left = server.metric("reprefix_requests_total", status="499")
    with connect(server, json.dumps(chat(max_tokens=4000, ignore_eos=True, stream=stream))):
        eventually(lambda: server.metric("reprefix_requests_running") == 1)
    eventually(lambda: server.metric("reprefix_requests_running") == 0)
    assert server.metric("reprefix_tokens_generated_total") - before < 4000
    assert server.metric("reprefix_requests_total", status="499") == left + 1


def test_a_burst_computes_its_prefix_once(server, key):
    with ThreadPoolExecutor(8) as pool:
        reused = list(pool.map(lambda n: server.reused(RULES * 3, key, question=f"{n}?"), range(8)))
    assert sum(tokens > 100 for tokens in reused) == 7


def test_health_and_metrics(server, key):
    def counts():
        name = "reprefix_time_to_first_token_seconds_count"
        return (
            server.metric(name, cache="miss"),
            server.metric(name, cache="hit"),
            server.metric("reprefix_tokens_reused_total"),
        )

    assert requests.get(f"{server.url}/health", timeout=10).json() == {"status": "ok"}
    before = counts()
    reused = server.reused(RULES, key) + server.reused(RULES, key)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, reused]


def test_the_log_is_private_and_readable_by_the_audit(server, key):
    label = {"x-reprefix-template": (name := new_key()[3:])}
    server.post("/v1/chat/completions", chat(), key, headers=label)
    server.post("/v1/chat/completions", chat(stream=True), key, headers=label)
    gemini = {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 1}}
    server.post(f"/v1beta/models/{MODEL}:streamGenerateContent?alt=sse&key={key}", gemini, headers=label)
    eventually(lambda: len(logged(server, name)) == 3)
    plain, streamed, by_query = logged(server, name)
    assert (plain["reprefix"], plain["request"], plain["sse"]) == (1, chat(), None)
    assert streamed["sse"].endswith("data: [DONE]\n\n")
    assert plain["tenant"] == by_query["tenant"]
    assert key not in server.log.read_text()
    assert server.log.stat().st_mode & 0o777 == 0o600
    with Logs([server.log]) as logs:
        entries = [entry for entry in logs.collect(lambda entry: entry) if entry.template == name]
    assert [bool(entry.usage.read) for entry in entries[:2]] == [False, True]
    assert all(entry.ttft_s and entry.start and entry.tenant for entry in entries)
